import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import (
    create_random_model,
    load_copy,
    run_python,
    run_sample,
    run_train,
    to_checkpoint,
)

from nanogqa import load, sample
from nanogqa.formats.sources import load_checkpoint
from nanogqa.inference.cpu.lookup import Drafter
from nanogqa.inference.detokenizer import IncrementalDetokenizer
from nanogqa.inference.sampler import HistogramSampler
from nanogqa.model import Sampler
from nanogqa.tokenizer import Tokenizer, create_gpt2_spec
from nanogqa.utils.console import format_rate


@pytest.mark.parametrize(
    "settings", [(0, 0), (1e-6, 0), (1e-40, 5), (1, 1), (1, 0, 1e-9), (1, 0, 1e-50)]
)
def test_degenerate_sampler_settings_are_greedy(settings):
    logits = 10 * torch.randn(64, 300)
    assert torch.equal(Sampler(*settings)(logits, torch.rand(64, 1))[:, 0], logits.argmax(-1))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.4, 0.0, 0.2, 0.3]),
        ({"top_k": 100000}, [0.1, 0.4, 0.0, 0.2, 0.3]),
        ({"top_k": 2}, [0, 4 / 7, 0, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 0, 2 / 9, 3 / 9]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 0, 3 / 7]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 0, 4 / 30, 9 / 30]),
    ],
)
def test_rows_are_sampled_independently_with_expected_frequencies(settings, expected):
    logits = torch.tensor([0.1, 0.4, 0.0, 0.2, 0.3]).log().expand(8000, -1)
    frequencies = (
        torch.bincount(Sampler(**settings)(logits, torch.rand(8000, 1))[:, 0], minlength=5) / 8000
    )
    assert frequencies.tolist() == pytest.approx(expected, abs=0.02)
    assert [frequency == 0 for frequency in frequencies] == [
        frequency == 0 for frequency in expected
    ]


@pytest.mark.parametrize("top_p", [0.05, 0.5, 0.9, 0.99])
@pytest.mark.parametrize("sampler_type", [Sampler, HistogramSampler])
def test_top_p_matches_sorting_reference(top_p, sampler_type):
    probs = (torch.randn(20, 700) * torch.linspace(0.1, 8, 20)[:, None]).softmax(-1)
    descending, ids = probs.double().sort(descending=True)
    kept = torch.zeros(20, 700, dtype=bool).scatter(
        1, ids, descending.cumsum(1) - descending < top_p
    )
    assert torch.equal(sampler_type(top_p=top_p).apply_top_p(probs) > 0, kept)


@pytest.mark.parametrize("settings", [(-1, 0, 1), (1, -1, 1), (1, 0, 0), (1, 0, 1.5)])
def test_invalid_sampler_settings_are_rejected(settings):
    with pytest.raises(ValueError, match="need temperature"):
        Sampler(*settings)


def test_padding_ids_are_never_sampled():
    model = create_random_model(vocab_size=5)
    assert len(model.wte.weight) == 64
    assert model.generate(torch.zeros(100, 1, dtype=int), 50, 5.0).unique().tolist() == [*range(5)]


@pytest.mark.parametrize(("eos", "eos_ids"), [(0, {0}), ([0, 3], {0, 3})])
def test_rows_stop_at_their_own_eos(eos, eos_ids):
    rows = create_random_model(vocab_size=5).generate([[1]] * 20, 70, 5.0, eos=eos)
    assert all(row[-1] in eos_ids and not eos_ids & set(row[:-1]) for row in rows)
    assert len(set(map(len, rows))) > 1


@pytest.mark.parametrize(
    ("stops", "expected"),
    [((), "Hi 🙂👍🏽 你好世界! END."), (("世界", "END"), "Hi 🙂👍🏽 你好"), (("i 🙂",), "H")],
)
def test_streamed_chunks_concatenate_to_full_text(stops, expected):
    tokenizer = Tokenizer(create_gpt2_spec())
    detokenizer = IncrementalDetokenizer(tokenizer, tokenizer.encode("说"), stops, [50256])
    chunks = []
    for token in tokenizer.encode("Hi 🙂👍🏽 你好世界! END.<|endoftext|> more"):
        if not detokenizer.is_finished:
            detokenizer.add(token)
            chunks.append(detokenizer.read())
    assert "".join([*chunks, detokenizer.read(final=True)]) == detokenizer.text == expected


def test_first_tokens_differ_between_samples_and_repeat_with_seed(trained):
    runs = [
        run_sample(out_dir=trained, num_samples=32, max_new_tokens=1, temperature=2) for _ in "ab"
    ]
    assert len(set(runs[0]["samples"])) > 1
    assert runs[0]["tokens"] == runs[1]["tokens"]


def test_single_sample_streams_until_stop_string(trained, capsys):
    result = run_sample(
        "--stop=.", "--stop=,", out_dir=trained, num_samples=1, start="Ann ", show=True
    )
    (text,) = result["samples"]
    assert capsys.readouterr().out == f"Ann {text}\n{'-' * 15}\n"
    assert 0 < len(text) < 100 and not {".", ","} & set(text)


def test_prompt_files_match_unbatched_prompts_in_each_format(trained):
    prompts = ["Ann", "Bob sees Cleo, and", "D"]
    Path("a.txt").write_text("\n".join(prompts))
    Path("b.txt").write_bytes("\r\n".join([*prompts, "", ""]).encode("utf-8-sig"))
    Path("c.JSONL").write_text("".join(json.dumps({"text": p}) + "\n" for p in prompts))
    settings = {"out_dir": trained, "temperature": 0, "max_new_tokens": 40, "stop": "\n"}
    unbatched = [run_sample(start=p, num_samples=1, **settings)["samples"][0] for p in prompts]
    for file in ("a.txt", "b.txt", "c.JSONL"):
        assert run_sample(prompts=file, **settings)["samples"] == unbatched
    from_argument = run_sample(start="\n".join([*prompts, "", ""]), **settings)
    assert run_sample(start="FILE:b.txt", **settings)["tokens"] == from_argument["tokens"]


def test_samples_print_as_utf8_in_ascii_locale():
    Path("zoe.txt").write_text("Zoë 看\n" * 99, "utf-8")
    Path("start.txt").write_text("ë 看", "utf-8")
    run_train(dataset="zoe.txt")
    process = run_python(
        "sample.py", "--out_dir=run", "--start=FILE:start.txt", PYTHONIOENCODING="ascii"
    )
    assert process.stdout.startswith("ë 看")


def test_default_empty_and_out_of_vocabulary_prompts():
    Path("line.txt").write_text("no newline here " * 40)
    run_train(dataset="line.txt")
    Path("line.txt").unlink()  # the tokenizer is in the checkpoint
    for args in ([], ["--start="]):
        assert len(run_sample(*args, out_dir="run", max_new_tokens=5)["samples"][0]) == 5
    with pytest.raises(ValueError, match=r"lacks 'é' \(U\+00E9\)"):
        run_sample(out_dir="run", start="né")


def test_sample_without_arguments_loads_newest_run(trained, text):
    run_train(dataset=text, out_dir="out/older", n_kv_head=1)
    shutil.copytree(trained, "out/newer", copy_function=shutil.copy)
    process = run_python("sample.py")
    assert "out/newer" in process.stderr
    assert [line.split(":")[0] for line in process.stdout.splitlines()[-3:]] == [
        "prefill",
        "decode",
        "cache",
    ]


def test_format_rate_keeps_three_significant_digits():
    formatted = [format_rate(speed) for speed in (0.2137, 1.49, 99.97, 12345.6)]
    assert formatted == ["0.214", "1.49", "100", "12,346"]


def test_scratch_model_prints_only_json_report():
    shape = ["--n_layer=2", "--n_head=4", "--n_kv_head=2", "--n_embd=32", "--vocab_size=99"]
    request_flags = [
        "--context=20",
        "--num_samples=3",
        "--max_new_tokens=5",
        "--json",
        "--device=cpu",
    ]
    result = json.loads(
        run_python("sample.py", "--init_from=scratch", *shape, *request_flags).stdout
    )
    assert result["kv_bytes_per_token"] == 2 * 4 * 2 * 2 * 8
    assert result["kv_cache_bytes"] == 3 * 25 * 256 == result["mha_kv_cache_bytes"] / 2
    assert (result["prompt_tokens"], result["n_head"], result["n_kv_head"]) == (60, 4, 2)
    assert [len(row) for row in result["tokens"]] == [5, 5, 5]
    assert result["decode_tokens_per_s"] > 0 < result["prefill_tokens_per_s"]


@pytest.mark.parametrize(
    "settings",
    [{"context": 1e6, "num_samples": 1e4}, {"n_layer": 1e6}, {"max_new_tokens": 1e12}],
)
def test_oversized_request_is_rejected_with_sizes(settings):
    with pytest.raises(MemoryError, match=r"iB of weights .* of cache .* but cpu has"):
        run_sample(init_from="scratch", **settings)


def test_oversized_batch_of_trained_run_is_rejected(trained):
    with pytest.raises(MemoryError, match="of cache"):
        run_sample(out_dir=trained, num_samples=1e10)


def test_load_with_float_and_int8_weights_matches_command(trained, capsys):
    expected = run_sample(out_dir=trained, start="Ann sees Bob,", temperature=0, max_new_tokens=5)
    for weights in (None, "int8"):
        model, tokenizer = load(trained, "cpu", weights=weights)
        (row,) = model.generate([tokenizer.encode("Ann sees Bob,")], 5, temperature=0)
        assert (
            tokenizer.decode(row)
            == "Ann sees Bob," + expected["samples"][0]
            == "Ann sees Bob, and "
        )
    assert "int8: " in capsys.readouterr().err


def test_stop_string_avoids_allocating_max_new_tokens(trained):
    with torch.profiler.profile(profile_memory=True) as profile:
        assert len(run_sample(out_dir=trained, max_new_tokens=1e9, stop="e")["samples"]) == 10
    assert max(event.cpu_memory_usage for event in profile.events()) < 1e7


def test_complete_and_stream_text_match_command(trained):
    model = load(trained, "cpu")[0]
    options = {"max_new_tokens": 60, "seed": 3, "stop": "knows"}
    (expected,) = run_sample(out_dir=trained, start="Ann ", num_samples=1, **options)["samples"]
    assert model.complete("Ann ", **options) == expected and "knows" not in expected
    assert "".join(model.stream_text("Ann ", **options)) == expected
    greedy = [model.complete(prompt, temperature=0) for prompt in ("A", "Bob sees")]
    assert model.complete(["A", "Bob sees"], temperature=0) == greedy


@pytest.mark.parametrize("block_size", [1, 8, 80])
def test_log_probs_match_loss_and_continue_past_block_size(block_size):
    model = load_copy(create_random_model(block_size=block_size))
    text = "0123456789ABC" * 3
    log_probs = model.log_probs(text)
    ids = torch.tensor([model.tokenizer.encode(text)])
    n = min(block_size, 38)
    assert len(log_probs) == 38 and model.log_probs("0") == []
    assert -sum(log_probs[:n]) / n == pytest.approx(model(ids[:, :n], ids[:, 1 : n + 1]).item())
    if block_size == 8:
        assert log_probs[8] == pytest.approx(
            model(ids[:, 4:9])[0, -1].log_softmax(-1)[ids[0, 9]].item()
        )


def test_save_round_trips_and_rejects_unsavable_models(trained):
    model = load(trained, "cpu")[0]
    model.ln_f.weight.data.neg_()
    model.save("new/model.pt")
    assert load("new/model.pt", "cpu")[0].log_probs("Ann sees") == model.log_probs("Ann sees")
    with pytest.raises(FileExistsError):
        model.save("new/model.pt")
    model.h[0].mlp = type("CustomMLP", (type(model.h[0].mlp),), {})(model.config)
    with pytest.raises(ValueError, match="mlp was replaced"):
        model.save("swapped.pt")
    with pytest.raises(ValueError, match="quantized"):
        load(trained, "cpu", weights="int8")[0].save("int8.pt")


def test_save_keeps_record_of_legacy_edits():
    source = replace(to_checkpoint(create_random_model()), edits={"MLP.forward": "1234"})
    load(source, "cpu")[0].save("model.pt")
    assert load_checkpoint("model.pt").edits == source.edits


@pytest.mark.parametrize("weights", ["float", "int8"])
def test_seed_gives_same_text_and_engine_on_18_calls(trained, weights):
    model = load(trained, "cpu", weights=weights)[0]
    results = set()
    for _ in range(18):
        text = model.complete("Ann ", max_new_tokens=200, temperature=2, seed=1)
        results.add((text, model.last_engine_name, model.get_engine()))
    assert len(results) == 1
    assert model.last_engine_name == "numba"


def test_lookup_is_off_by_default_and_keeps_float32_text(text, monkeypatch):
    run_train(dataset=text, block_size=128, max_iters=60)
    drafts = []
    draft_tokens = Drafter.draft_tokens

    def record_draft(drafter):
        drafts.append(draft_tokens(drafter))
        return drafts[-1]

    monkeypatch.setattr(Drafter, "draft_tokens", record_draft)
    settings = {"out_dir": "run", "start": "Ann sees Bob, and Bob knows Ann.\n" * 2}
    settings |= {"num_samples": 1, "max_new_tokens": 150}
    assert sample.SampleConfig().lookup is False
    for temperature in (0, 0.3):
        drafts.clear()
        expected = run_sample(temperature=temperature, **settings)["samples"]
        assert not drafts
        assert run_sample(temperature=temperature, lookup=True, **settings)["samples"] == expected
        assert any(drafts)


PEAK_MEMORY_SCRIPT = """
import re, sys, torch
from pathlib import Path
from nanogqa import GPT, GPTConfig, load
from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.tokenizer import Tokenizer, create_char_spec

config = GPTConfig(vocab_size=50000, block_size=4096, n_layer=1, n_head=1, n_embd=8)
source = Checkpoint(config, GPT(config).state_dict(), Tokenizer(create_char_spec("ab")))
model = load(source, "cpu", engine=sys.argv[1])[0]
for token_count in (1000, 4000):
    assert len(model.log_probs("a" * token_count)) == token_count - 1
    print(1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]))
"""


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's peak RSS")
@pytest.mark.parametrize("engine", ["torch", "numba"])
def test_log_probs_memory_does_not_grow_with_tokens_times_vocabulary(engine):
    short_peak, long_peak = map(int, run_python("-c", PEAK_MEMORY_SCRIPT, engine).stdout.split())
    extra_logit_bytes = 3000 * 50000 * 4
    assert long_peak - short_peak < extra_logit_bytes / 4
