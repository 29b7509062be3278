import bz2
import csv
import gzip
import http.server
import io
import json
import lzma
import os
import pickle
import runpy
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import torch
from conftest import ROOT, generate_text, load_file, run_python, run_train, train_with
from huggingface_hub.utils import filter_repo_objects
from transformers import AutoTokenizer

from nanogqa.corpus import documents, records
from nanogqa.corpus.batches import Split
from nanogqa.corpus.prepare import prepare_corpus
from nanogqa.corpus.splits import split_directory
from nanogqa.tokenizer import Tokenizer, create_gpt2_spec

EDGE_CASE_TEXT = "It's  1984…\n\n\n  naïve 你好。\n🙂\tI'LL go\u00a0on <|endoftext|>  \n"


def read_tokens(corpus, splits=("train", "val")):
    arrays = [np.fromfile(corpus.directory / f"{split}.bin", corpus.dtype) for split in splits]
    return np.concatenate(arrays).tolist()


def read_text(corpus, splits=("train", "val")):
    return corpus.tokenizer.decode(read_tokens(corpus, splits))


def read_documents(corpus, splits=("train", "val")):
    return read_text(corpus, splits).split("<|endoftext|>")


def write_file(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def test_gpt2_tokens_match_transformers_across_chunk_boundaries(monkeypatch):
    monkeypatch.setattr(documents, "TEXT_CHUNK_CHARS", 23)
    expected = AutoTokenizer.from_pretrained("openai-community/gpt2").encode(EDGE_CASE_TEXT * 20)
    assert read_tokens(prepare_corpus(write_file("a.txt", EDGE_CASE_TEXT * 20), "gpt2")) == expected
    assert 50256 in expected
    assert Tokenizer(create_gpt2_spec()).decode(expected) == EDGE_CASE_TEXT * 20


def test_single_file_holds_out_last_tenth_like_nanogpt():
    text = EDGE_CASE_TEXT * 7
    corpus = prepare_corpus(write_file("a.txt", text), "char")
    boundary = int(0.9 * len(text))
    assert corpus.tokenizer.vocab_size == len(set(text))
    assert read_text(corpus, ["train"]) == text[:boundary]
    assert read_text(corpus, ["val"]) == text[boundary:]


@pytest.mark.parametrize("tokenizer", ["char", "gpt2"])
def test_tokens_are_independent_of_format_bom_and_line_endings(tokenizer):
    texts = [generate_text(3, seed) + EDGE_CASE_TEXT for seed in range(3)]
    for i, text in enumerate(texts):
        write_file(f"plain/{i}.txt", text)
        write_file(f"windows/sub/{i}.txt", text.replace("\n", "\r\n").encode("utf-8-sig"))
    write_file("windows/.DS_Store", b"\xff\x00")
    lines = [json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in [*texts, "", None]]
    write_file("a.jsonl", "\r\n\r\n".join(lines).encode("utf-8-sig"))
    pq.write_table(pa.table({"text": [*texts, None]}), "a.parquet", row_group_size=2)
    corpora = [
        prepare_corpus(name, tokenizer) for name in ("plain", "windows", "a.jsonl", "a.parquet")
    ]
    assert len({corpus.fingerprint for corpus in corpora}) == 1
    assert read_text(corpora[0]) == "<|endoftext|>".join(texts)
    assert read_tokens(corpora[0]).count(corpora[0].tokenizer.eos) == (
        2 if tokenizer == "char" else 5
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("latin.txt", "café au lait".encode("latin-1"), r"latin.txt is not UTF-8 text \(byte 0xe9"),
        ("wide.txt", "hello".encode("utf-16"), "wide.txt is not UTF-8"),
        ("empty.txt", "", "no text in .*empty.txt"),
        ("short.txt", "x" * 100, "val split has 10 tokens, but block_size=16 needs 17"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "a.jsonl, line 2"),
        ("b.jsonl", '{"text": 7}', "b.jsonl, line 1"),
        ("d.csv", "My report,\nid,text\n1,hello", "d.csv, line 1: 'My report,' is not a header"),
        ("e.csv", "id,text\n1,a,b", "e.csv, line 2: 3 fields"),
        ("no-header.csv", "1,first\n2,second", "not a header"),
        ("unquoted.tsv", 'id\ttext\n1\t"Late.\n2\tRain."', "joined several rows"),
        ("a.tar.gz", gzip.compress(bytes(512)), "Unpack it"),
        ("f.json", '[{"text": "a"},\n{"text": ', "f.json, line 2"),
        ("g.jsonl", '{"title": "a", "body": "b"}', "--text_key from: title, body"),
        ("h.jsonl", '{"id": "7", "turns": [{"from": "me"}]}', "--text_key from: id, turns.from"),
        ("ids.jsonl", '{"doc_id": "a-1", "tokens": [5, 6]}', "no text field except doc_id"),
        ("object.jsonl", '{"text": {"en": "a"}}', "neither text nor.*from: text.en"),
        ("rows.json", '[["a-1", "Hello"]]', "record 1: the record is not an object"),
        ("i.jsonl", '{"messages": [{"role": "user", "content": "Hi"}]}', "no chat template"),
        ("j.jsonl.gz", gzip.compress(b'{"text": "a"}')[:-9], r"not a valid \.gz"),
        ("k.jsonl.zst", pa.compress(b'{"text": "a"}', "zstd", True)[:-3], r"not a valid \.zst"),
        ("c.jsonl", '{"text": "cut', "c.jsonl, line 1"),
        ("a.parquet", "PAR1 cut", "a.parquet is not a complete parquet file"),
        ("", None, "is neither a path"),
        ("missing.txt", None, "missing.txt is neither a path"),
    ],
)
def test_invalid_dataset_raises_before_training(name, content, message):
    with pytest.raises(ValueError, match=message):
        run_train(dataset=name if content is None else write_file(name, content))
    assert not Path("run").exists()


def test_token_ids_above_65535_do_not_overflow():
    text = "".join(map(chr, range(0x10000, 0x10000 + 70000)))
    corpus = prepare_corpus(write_file("big.txt", text), "char")
    assert read_tokens(corpus) == list(range(70000))
    assert Split(corpus, "val", 8).get_batch([6000], torch.device("cpu"))[1][0, -1] == 69008


def test_cache_misses_for_edited_file_with_same_size_and_mtime():
    first = prepare_corpus(write_file("a.txt", "abcd" * 10), "char")
    original_stat = os.stat("a.txt")
    write_file("a.txt", "dcba" * 10)
    os.utime("a.txt", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert read_tokens(prepare_corpus("a.txt", "char")) == [
        3 - token for token in read_tokens(first)
    ]


def test_truncated_token_file_is_refused():
    directory = prepare_corpus(write_file("a.txt", "cut me short" * 9), "char").directory
    os.truncate(directory / "train.bin", 8)
    with pytest.raises(ValueError, match="have changed"):
        prepare_corpus(str(directory), "char")


KILL_BEFORE_FSYNC = """
import os
from nanogqa.corpus import prepare
os.fsync = lambda fd: os.kill(os.getpid(), 9)
prepare.prepare_corpus("a.txt", "char")
"""


def test_concurrent_prepare_succeeds_after_sigkill():
    text = generate_text(20000, seed=5)
    write_file("a.txt", text)
    assert run_python("-c", KILL_BEFORE_FSYNC, check=False).returncode == -9
    arguments = ("-m", "nanogqa", "prepare", "--dataset=a.txt")
    with ThreadPoolExecutor(2) as executor:
        processes = list(executor.map(lambda _: run_python(*arguments), range(2)))
    assert processes[0].stdout == processes[1].stdout
    corpus = prepare_corpus(processes[0].stdout.strip(), "char")
    assert read_text(corpus) == text


def test_peak_memory_is_independent_of_corpus_size(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    peaks = []
    for copies in (100, 1000):
        write_file("a.txt", generate_text(1000) * copies)
        tracemalloc.start()
        prepare_corpus("a.txt", "char")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_nanogpt_directory_loads_without_executing_pickle_code():
    for name in ("train", "val"):
        write_file(f"old/{name}.bin", np.array([2, 0, 1] * 20, np.uint16).tobytes())
    assert prepare_corpus("old", "char").tokenizer.kind == "gpt2"
    write_file("old/meta.pkl", pickle.dumps({"vocab_size": 3, "itos": {0: "a", 1: "b", 2: "c"}}))
    assert prepare_corpus("old", "gpt2").tokenizer.decode([2, 0, 1]) == "cab"
    with pytest.raises(ValueError, match="not made with the model's tokenizer"):
        prepare_corpus("old", create_gpt2_spec())
    write_file("old/meta.pkl", pickle.dumps({"itos": {0: "a", 1: "b"}}))
    with pytest.raises(ValueError, match="ids beyond"):
        run_train(dataset="old")
    write_file("old/meta.pkl", pickle.dumps({"itos": Payload()}))
    with pytest.raises(ValueError, match="would run"):
        prepare_corpus("old", "char")
    assert not Path("ran").exists()


def write_word_tokenizer(path, vocab_size):
    vocabulary = {f"w{index}": index for index in range(vocab_size)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0")).save(path)
    return path


def write_bare_token_files(directory, ids, dtype="uint16"):
    for split in ("train", "val"):
        write_file(f"{directory}/{split}.bin", np.array(ids, dtype).tobytes())
    return directory


@pytest.mark.parametrize(("vocab_size", "dtype"), [(5, "uint16"), (70000, "uint32")])
def test_bare_token_files_are_read_with_tokenizer_option(vocab_size, dtype):
    write_bare_token_files("bare", [vocab_size - 1, 1], dtype)
    corpus = prepare_corpus("bare", write_word_tokenizer("own.json", vocab_size))
    assert read_text(corpus, ["train"]) == f"w{vocab_size - 1} w1"


def test_run_on_bare_token_files_resumes_and_fine_tunes_with_its_tokenizer():
    write_bare_token_files("bare", [4, 0, 1] * 30)
    run_train(dataset="bare", tokenizer=write_word_tokenizer("own.json", 5))
    Path("own.json").unlink()
    train_with(init_from="resume", out_dir="run", max_iters=8)
    train_with(init_from="run", out_dir="tuned", max_iters=1, device="cpu")
    assert load_file("run/ckpt.pt")["iter"] == 8
    assert load_file("tuned/ckpt.pt")["model_args"]["vocab_size"] == 5
    write_bare_token_files("other", [2, 3] * 30)
    with pytest.raises(ValueError, match="not made with the model's tokenizer"):
        train_with(init_from="run", out_dir="refused", dataset="other", device="cpu")


def test_tokenizer_option_must_match_prepared_directory():
    write_file("a.txt", "w1")
    directory = str(prepare_corpus("a.txt", write_word_tokenizer("own.json", 5)).directory)
    assert read_text(prepare_corpus(directory, "own.json")) == "w1"
    with pytest.raises(ValueError, match=r"not made with tokenizer=other\.json"):
        prepare_corpus(directory, write_word_tokenizer("other.json", 6))


@pytest.mark.parametrize("block_size", [1, 7, 64, 1000])
def test_epoch_visits_every_window_once(text, block_size):
    split = Split(prepare_corpus(str(text), "char"), "train", block_size)
    window_count = split.n_windows - 1
    first_epoch = split.get_train_offsets(3, range(window_count))
    second_epoch = split.get_train_offsets(3, range(window_count, 2 * window_count))
    for offsets in (first_epoch, second_epoch):
        assert set(np.diff(sorted(offsets))) == {block_size}
        assert max(offsets) + block_size < split.n_tokens
    assert first_epoch != second_epoch
    assert first_epoch != split.get_train_offsets(4, range(window_count))
    assert split.get_train_offsets(3, [5, window_count + 2]) == [first_epoch[5], second_epoch[2]]


def test_shakespeare_recipe_holds_out_whole_plays_and_strips_markdown():
    corpus = prepare_corpus("shakespeare", "char")
    train, val = (read_text(corpus, [name]) for name in ("train", "val"))
    assert [split.count("<|endoftext|>") + 1 for split in (train, val)] == [34, 4]
    assert "\nBERNARDO:\nWho's there?\n" in train
    assert "\nPROSPERO:\n" in val and "PROSPERO" not in train
    assert not set("*_#\\") & set(train + val)


def test_shakespeare_char_recipe_downloads_or_suggests_local_copy(tmp_path):
    download_files = runpy.run_path(str(ROOT / "data/shakespeare_char.py"))["files"]
    write_file("site/input.txt", "To be")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory="site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        base_url = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(OSError, match="local copy instead: --dataset="):
            download_files(tmp_path, f"{base_url}/gone.txt")
        assert download_files(tmp_path, f"{base_url}/input.txt")[0][0].read_text() == "To be"
        server.shutdown()


def mock_fineweb_download(monkeypatch, shard_count):
    """Like the real client without a connection, the mock returns normally whatever is on disk."""

    def download_snapshot(repo, repo_type, allow_patterns, local_dir):
        assert (repo, repo_type) == ("HuggingFaceFW/fineweb-edu", "dataset")
        strings = {key: ["x"] for key in ("id", "dump", "url", "file_path", "language")}
        numbers = {key: [3] for key in ("language_score", "token_count", "score", "int_score")}
        names = [f"sample/10BT/{index:03d}_00000.parquet" for index in range(shard_count)]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            table = pa.table({"text": [f"Shard {names.index(name)}."]} | strings | numbers)
            pq.write_table(table, write_file(local_dir / name, ""))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)


def test_fineweb_recipe_refuses_partial_download_until_all_shards_exist(monkeypatch, tmp_path):
    monkeypatch.setenv("NANOGQA_CACHE", str(tmp_path / "cache"))
    mock_fineweb_download(monkeypatch, shard_count=13)
    with pytest.raises(OSError, match=r"013_00000\.parquet is missing"):
        prepare_corpus("fineweb_edu", "char")
    mock_fineweb_download(monkeypatch, shard_count=14)
    expected = [f"Shard {index}." for index in range(14)]
    assert read_documents(prepare_corpus("fineweb_edu", "char")) == expected
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)  # No request once complete.
    assert read_documents(prepare_corpus("fineweb_edu", "char")) == expected


TEXTS = [f'{generate_text(2, seed)}A "café", then some more.' for seed in range(40)]


def format_json_lines(key="text", texts=TEXTS):
    return "".join(json.dumps({"id": i, key: text}) + "\n" for i, text in enumerate(texts)).encode()


def format_csv(delimiter, key):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows([("id", key), *enumerate(TEXTS)])
    return stream.getvalue().encode("utf-8-sig")


CONTENT_BY_FILENAME = {
    "lines.json": format_json_lines(),
    "array.JSON": json.dumps([{"text": text} for text in TEXTS], indent=1),
    "strings.json": json.dumps(TEXTS),
    "content.jsonl": format_json_lines("content"),
    "a.jsonl.gz": gzip.compress(format_json_lines()),
    "a.JSONL.XZ": lzma.compress(format_json_lines()),
    "a.json.Bz2": bz2.compress(format_json_lines()),
    "a.jsonl.zst": b"".join(
        pa.compress(x, "zstd", True) for x in format_json_lines().splitlines(True)
    ),
    "a.csv": format_csv(",", "Text"),
    "semicolons.csv": format_csv(";", "text"),
    "a.tsv.gz": gzip.compress(format_csv("\t", "story")),
}


@pytest.mark.parametrize("name", CONTENT_BY_FILENAME)
def test_each_record_format_yields_expected_documents(name, capsys):
    corpus = prepare_corpus(write_file(name, CONTENT_BY_FILENAME[name]), "char")
    assert read_text(corpus) == "<|endoftext|>".join(TEXTS)
    stderr = capsys.readouterr().err
    assert "40 documents" in stderr and f"{len(read_tokens(corpus, ['train'])):,} tokens" in stderr
    assert TEXTS[0][:20] in stderr


def test_text_key_selects_field_and_is_part_of_cache_key():
    pq.write_table(pa.table({"title": ["one", "two"], "body": ["ONE", "TWO"]}), "a.parquet")
    for key, expected in (("title", "one<|endoftext|>two"), ("body", "ONE<|endoftext|>TWO")):
        corpus = prepare_corpus("a.parquet", "char", key)
        assert read_text(corpus) == expected


def format_records(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


NESTED = [{"id": f"doc-{index}", "data": {"text": text}} for index, text in enumerate(TEXTS[:3])]
PARAGRAPHS = [{"title": "A title", "paragraphs": ["One.", "Two."]}] * 2
SECTIONS = [{"title": "A title", "sections": [{"body": "One."}, {"body": "Two."}]}] * 2
QUESTIONS = ["What is a cache?", "Why is the sky blue?", "Who wrote the play?"]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
@pytest.mark.parametrize(
    ("values", "key", "expected"),
    [
        (NESTED, "data.text", TEXTS[:3]),
        (PARAGRAPHS, "paragraphs", ["One.\n\nTwo."] * 2),
        (SECTIONS, "sections.body", ["One.\n\nTwo."] * 2),
    ],
    ids=["object", "list", "list-of-objects"],
)
def test_nested_text_field_is_listed_in_error_and_selected_by_text_key(
    values, key, expected, suffix
):
    write_file("a.jsonl", format_records(*values))
    write_file("a.json", json.dumps(values))
    pq.write_table(pa.Table.from_pylist(values), "a.parquet")
    with pytest.raises(ValueError, match=f"--text_key from: (id|title), {key}$"):
        prepare_corpus(f"a.{suffix}", "char")
    assert read_documents(prepare_corpus(f"a.{suffix}", "char", key)) == expected


@pytest.mark.parametrize(
    ("value", "key"),
    [
        ({"id": 7, "data": {"body": "Hello"}}, None),
        ({"id": 7, "paragraphs": ["Hello", None]}, None),
        ({"text": "Hello", "meta": {"source": "web"}}, None),
        ({"data.text": "Hello", "id": "a"}, "data.text"),
    ],
)
def test_unambiguous_text_field_is_read(value, key):
    corpus = prepare_corpus(write_file("a.jsonl", format_records(value, value)), "char", key)
    assert read_documents(corpus) == ["Hello"] * 2


def test_inferred_field_is_refused_if_another_appears_after_lookahead():
    values = [{"title": "Untitled", "body": None}] * 150 + [{"title": "A", "body": "The text."}]
    with pytest.raises(ValueError, match=r"line 151: several text fields.*body, title"):
        prepare_corpus(write_file("a.jsonl", format_records(*values)), "char")


@pytest.mark.parametrize("row_format", ["{}", "{},0.5", "2024-01-31,{}", "{},"])
def test_csv_without_header_is_refused(row_format):
    write_file("a.csv", "\n".join(map(row_format.format, QUESTIONS)))
    with pytest.raises(ValueError, match=r"a\.csv.*What is a cache.*header"):
        prepare_corpus("a.csv", "char")


@pytest.mark.parametrize(
    ("header", "row_format", "key"),
    [
        ("text", "{}", None),
        ("question", "{}", "question"),
        ("question,score", "{},0.5", None),
        (",question", "3,{}", None),  # pandas' index column
    ],
)
def test_csv_with_header_yields_every_row(header, row_format, key):
    write_file("a.csv", "\n".join([header, *map(row_format.format, QUESTIONS)]))
    assert read_documents(prepare_corpus("a.csv", "char", key)) == QUESTIONS


def test_cloned_dataset_keeps_its_splits_and_skips_its_readme(capsys):
    train_names = ["train-00000-of-00002", "train-00001-of-00002"]
    for name in (*train_names, "validation", "test.0"):
        write_file(f"set/data/{name}.jsonl", format_json_lines(texts=[name]))
    write_file("set/README.md", "# The card")
    corpus = prepare_corpus("set", "char")
    assert read_documents(corpus, ["train"]) == train_names
    assert read_documents(corpus, ["val"]) == ["validation"]
    assert "skipping README.md, data/test.0.jsonl" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("train", "val", "skipped"),
    [
        ("train.jsonl", "", "test.jsonl load.py CHANGELOG.md"),
        ("en/train.jsonl", "en/eval.jsonl", "en/README.md"),
        ("train/the-test.txt train/dev/notes.txt", "", "test/how-to-train.txt"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw README"),
        ("c4-train.00000-of-01024.json.gz", "c4-validation.00000-of-00008.json.gz", ""),
        ("train_sft-00000-of-00001-9f2c.parquet", "", "test_sft-00000-of-00001-ab07.parquet"),
        ("Train_Data.CSV", "Val_Data.CSV", "dataset_info.json"),
        ("train.py model.py tests/test_a.py test/b.py", "", "package.json"),
        ("model.py training/loop.py", "", ""),
        ("input.txt", "", "prepare.py readme.md"),
        ("story0.txt story1.txt training_log.csv", "", ""),
        ("story0.txt story1.txt train.csv", "", ""),
        ("cooking.jsonl unit-testing.jsonl web-dev.jsonl", "", ""),
        ("strength-training.jsonl unit-testing.jsonl web-dev.jsonl", "", ""),
        ("night-train.txt the-test.txt the-end.txt", "", ""),
        ("citation.jsonl dataset_part1.json license.csv", "", "LICENSE"),
    ],
)
def test_directory_files_are_assigned_to_splits(train, val, skipped):
    train_paths, val_paths, skipped_paths = (
        sorted(Path("set", name) for name in names.split()) for names in (train, val, skipped)
    )
    for path in train_paths + val_paths + skipped_paths:
        write_file(path, "")
    Path("set/dangling.txt").symlink_to("deleted.txt")
    assert split_directory(Path("set")) == (train_paths, val_paths)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train.txt val.txt new_books.txt", r"val\.txt, but no split is given for new_books\.txt"),
        ("train.jsonl test.jsonl books/a.txt", r"no split is given for books/a\.txt"),
        ("a.txt b.txt test.txt", r"test\.txt, but no split is given for a\.txt, b\.txt"),
        ("cooking/a.md dev/b.md", r"dev/b\.md, but no split is given for cooking/a\.md"),
        ("val.txt test.txt", "there is no train split"),
    ],
)
def test_ambiguous_layout_is_refused_by_name_and_read_whole_under_train(names, message):
    for name in names.split():
        write_file(f"set/train/{name}", "")
    with pytest.raises(ValueError, match=message):
        split_directory(Path("set/train"))
    expected = sorted(Path("set/train", name) for name in names.split())
    assert split_directory(Path("set")) == (expected, [])


def test_stories_beside_a_log_are_all_training_text():
    for index, text in enumerate(TEXTS):
        write_file(f"set/story{index:02d}.txt", text)
    write_file("set/training_log.csv", "step,note\n1,started the run\n")
    assert read_documents(prepare_corpus("set", "char")) == [*TEXTS, "started the run"]


def test_text_directory_is_read_completely_and_follows_symlinks():
    names = ["README.md", "a.txt", "b.txt", "linked/c.txt", "night-train.txt", "the-test.txt"]
    for name in names:
        write_file(name if "/" in name else f"stories/{name}", name)
    Path("stories/linked").symlink_to("../linked")
    Path("linked/loop").symlink_to("../stories")
    corpus = prepare_corpus("stories", "char")
    assert read_text(corpus) == "<|endoftext|>".join(names)


@pytest.mark.parametrize("name", ["shakespeare", "mydata"])
def test_dataset_name_resolves_to_directory_under_data(name):
    for split in ("train", "val"):
        write_file(f"data/{name}/{split}.bin", np.array([2, 0, 1], np.uint16).tobytes())
    assert read_tokens(prepare_corpus(name, "char")) == [2, 0, 1] * 2


@pytest.mark.parametrize(
    "content",
    [format_json_lines(texts=["x" * 5000]), json.dumps(["x"] * 10**6)],
    ids=["record", "array"],
)
def test_oversized_record_or_array_is_refused(content, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 4000)
    monkeypatch.setattr(records, "MAX_ARRAY_CHARS", 2**20)
    with pytest.raises(ValueError, match=r"over [\d,]+ characters"):
        prepare_corpus(write_file("big.json", content), "char")
