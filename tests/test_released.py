"""Checkpoints and prepared data that released versions wrote still sample, resume and export.

In tests/released, v1 is from commit 14c6f44 and b4ecd65 is from that commit. Each has prepared
data (`tokens`), a run trained on it (`run`) and a conversion of that run (`pooled`). `edited` was
saved by a model.py with one local variable of attention renamed, so it has the `edits` key.
expected.json holds what the release itself sampled and reached on resuming. misread.json holds
corpora that b4ecd65 read wrongly, with the fingerprint and cache directory of its tokens.
"""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from conftest import ROOT, generate_text, load_file, run_sample, run_train, train_with
from transformers import AutoModelForCausalLM

from nanogqa.commands import export
from nanogqa.corpus.legacy import find_legacy_corpus
from nanogqa.corpus.prepare import prepare_corpus
from nanogqa.formats.sources import load_checkpoint
from nanogqa.tokenizer import Tokenizer
from nanogqa.utils.files import get_cache_directory, require_version

RELEASED_DIRECTORY = ROOT / "tests/released"
RUNS = [(release, run) for release in ("v1", "b4ecd65") for run in ("run", "pooled")]
EDITED_RUN = ("b4ecd65", "edited")
MISREAD_CORPORA = json.loads((RELEASED_DIRECTORY / "b4ecd65/misread.json").read_text())
PROMPT = "Ann sees"


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NANOGQA_CACHE", str(tmp_path / "cache"))


def copy_release(release):
    """Copy the release's files into the working directory, and return its expected.json."""
    shutil.copytree(RELEASED_DIRECTORY / release, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize(("release", "run"), [*RUNS, EDITED_RUN])
def test_released_run_samples_expected_text(release, run):
    expected = copy_release(release)[run]
    result = run_sample(out_dir=run, start=PROMPT, temperature=0, max_new_tokens=30)
    assert PROMPT + result["samples"][0] == expected["greedy"]


@pytest.mark.parametrize("dataset", ["tokens", "input.txt"])
@pytest.mark.parametrize(("release", "run"), [*RUNS, EDITED_RUN])
def test_released_run_resumes_to_expected_loss(release, run, dataset):
    expected = copy_release(release)[run]
    # 14c6f44 saved the relative path `tokens`. b4ecd65 saved an absolute one, which has moved.
    overrides = {} if (release, dataset) == ("v1", "tokens") else {"dataset": dataset}
    train_with(init_from="resume", out_dir=run, max_iters=expected["resumed_to"], **overrides)
    assert load_file(f"{run}/ckpt.pt")["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-4)


@pytest.mark.parametrize(("release", "run"), RUNS)
def test_released_run_exports_model_with_expected_greedy_text(release, run):
    check_export_predicts_greedy_text(run, copy_release(release)[run])


@pytest.mark.parametrize("overrides", [{}, {"dataset": "tokens"}], ids=str)
def test_run_with_legacy_edits_exports_only_after_it_is_saved_again(overrides):
    release, run = EDITED_RUN
    expected = copy_release(release)[run]
    with pytest.raises(ValueError, match="edit"):
        export.main({"init_from": run, "out_dir": "exported"})
    train_with(init_from=run, max_iters=0, out_dir="saved", **overrides)
    check_export_predicts_greedy_text("saved", expected)


@pytest.mark.parametrize(
    "overrides",
    [{}, {"dataset": "tokens", "max_iters": 0}, {"dataset": "tokens", "max_iters": 2}],
    ids=str,
)
def test_conversion_and_resume_keep_legacy_edits_in_every_file(overrides):
    release, run = EDITED_RUN
    copy_release(release)
    expected = load_file(f"{run}/best.pt")["edits"]
    assert expected

    def check_edits():
        latest = load_file("converted/ckpt.pt")
        for checkpoint in (load_file("converted/best.pt"), latest, latest["teacher"] or latest):
            assert checkpoint["edits"] == expected

    train_with(init_from=run, n_kv_head=1, fit_iters=2, out_dir="converted", **overrides)
    check_edits()
    train_with(init_from="resume", out_dir="converted", dataset="tokens", max_iters=3)
    check_edits()


def check_export_predicts_greedy_text(run, expected):
    export.main({"init_from": run, "out_dir": "exported"})
    checkpoint = load_file(f"{run}/best.pt")
    block_size = checkpoint["model_args"]["block_size"]
    expected_ids = Tokenizer(checkpoint["tokenizer"]).encode(expected["greedy"])[: block_size + 1]
    model = AutoModelForCausalLM.from_pretrained("exported")
    predicted_ids = model(torch.tensor([expected_ids[:-1]])).logits[0].argmax(-1).tolist()
    assert predicted_ids[len(PROMPT) - 1 :] == expected_ids[len(PROMPT) :]


def test_older_format_versions_open_and_newer_ones_are_refused():
    require_version(Path("a"), 1, max_version=2)
    for version, message in ((3, "Upgrade"), (None, "no valid"), (0, "no valid")):
        with pytest.raises(ValueError, match=message):
            require_version(Path("a"), version, max_version=2)


def write_misread_corpus(name):
    """Write the corpus, and return the tokens that b4ecd65 made of it."""
    case = MISREAD_CORPORA[name]
    Path(name).mkdir()
    for filename, content in case["files"].items():
        Path(name, filename).write_text(content)
    return find_legacy_corpus(name, case["tokenizer"], None, case["fingerprint"])


def check_run_resumes(dataset, released_corpus, monkeypatch):
    """Begin a run on `released_corpus`, delete the cached tokens, and resume from `dataset`."""
    with monkeypatch.context() as patch:
        patch.setattr("nanogqa.training.data.prepare_corpus", lambda *_: released_corpus)
        run_train(dataset=dataset, block_size=2, max_iters=2)
    shutil.rmtree(get_cache_directory("tokens"))
    for max_iters in (3, 4):
        train_with(init_from="resume", out_dir="run", max_iters=max_iters)
    checkpoint = load_file("run/ckpt.pt")
    assert checkpoint["iter"] == 4
    assert checkpoint["data"] == released_corpus.fingerprint


@pytest.mark.parametrize("name", MISREAD_CORPORA)
def test_run_on_corpus_misread_by_b4ecd65_resumes_until_files_change(name, monkeypatch):
    check_run_resumes(name, write_misread_corpus(name), monkeypatch)
    for path in Path(name).iterdir():
        path.write_text(path.read_text().replace("n", "nn").replace("r", "rr"))
    with pytest.raises(ValueError, match=r"not the data|--text_key|no split|vocabulary lacks"):
        train_with(init_from="resume", out_dir="run", max_iters=5)


@pytest.mark.parametrize("name", ["nested", "paragraphs", "no-header"])
def test_tokens_cached_by_b4ecd65_are_not_reused_for_new_run(name):
    released_corpus = write_misread_corpus(name)
    cache_directory = get_cache_directory("tokens") / MISREAD_CORPORA[name]["cache_directory"]
    shutil.copytree(released_corpus.directory, cache_directory)
    for tokenizer in ("char", released_corpus.tokenizer.spec):
        with pytest.raises(ValueError, match="--text_key"):
            prepare_corpus(name, tokenizer)


def test_run_on_json_read_as_plain_text_by_14c6f44_resumes(monkeypatch):
    content = json.dumps({"text": generate_text(3)})
    Path("a.txt").write_text(content)
    Path("a.json").write_text(content)
    check_run_resumes("a.json", prepare_corpus("a.txt", "char"), monkeypatch)
    assert "{" not in prepare_corpus("a.json", "char").tokenizer.spec["chars"]


def test_run_on_partial_fineweb_download_resumes_offline(monkeypatch):
    shard = get_cache_directory("downloads") / "fineweb_edu/sample/10BT/000_00000.parquet"
    shard.parent.mkdir(parents=True)
    pq.write_table(pa.table({"text": [generate_text(3)]}), shard)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *args, **kwargs: None)
    check_run_resumes("fineweb_edu", prepare_corpus(str(shard), "char"), monkeypatch)


def test_released_rope_type_was_ignored_and_stays_linear():
    saved = load_file(RELEASED_DIRECTORY / "b4ecd65/run/best.pt")
    saved["model_args"]["rope_scaling"] = {"rope_type": "yarn", "factor": 4.0}
    torch.save(saved, "scaled.pt")
    assert load_checkpoint("scaled.pt").config.rope_scaling == {"factor": 4.0}
