"""fineweb_edu downloads and tokenizes only what a run needs. As a script: train.py, mocked."""

import shutil
from pathlib import Path

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import torch
from conftest import (
    TINY,
    assert_same_weights,
    format_flags,
    run_python,
    run_train,
    train_with,
)
from test_processes import TORCHRUN

from nanogqa import configurator, train
from nanogqa.commands import prepare
from nanogqa.corpus.loading import open_split
from nanogqa.corpus.prepare import prepare_corpus
from nanogqa.utils.files import get_cache_directory

SHARD_TOKEN_COUNT = 100  # of which 90 are for training: 10 windows of 8 tokens in each epoch
SETTINGS = {"dataset": "fineweb_edu", "tokenizer": "words.json", "block_size": 8, "n_layer": 1}
SETTINGS |= {"lr_decay_iters": 8}


def download_mock_snapshot(repo, repo_type, allow_patterns, local_dir):
    """The ids count through the shards, so an id identifies its shard and its offset."""
    for name in allow_patterns:
        shard_index = int(Path(name).name[:3])
        with open("downloads.log", "a") as log:
            print(shard_index, file=log)
        ids = range(shard_index * SHARD_TOKEN_COUNT, (shard_index + 1) * SHARD_TOKEN_COUNT)
        (local_dir / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"text": [" ".join(f"w{i}" for i in ids)]}), local_dir / name)


def read_download_log():
    return list(map(int, Path("downloads.log").read_text().split()))


@pytest.fixture(autouse=True)
def mock_hub(isolated_working_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("NANOGQA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_mock_snapshot)
    vocabulary = {f"w{index}": index for index in range(14 * SHARD_TOKEN_COUNT)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save("words.json")


def read_samples(sample_count):
    corpus = prepare_corpus("fineweb_edu", "words.json", None, sample_count * 8, block_size=8)
    split = open_split(corpus, "train", 8)
    return split.get_batch(split.get_train_offsets(3, range(sample_count)), torch.device("cpu"))


def test_longer_stream_extends_a_shorter_one_and_repeats_only_after_the_last_shard():
    previous = torch.empty(0, 8, dtype=torch.int64)
    for sample_count, shard_count in ((1, 1), (10, 1), (11, 2), (35, 4), (140, 14)):
        x, y = read_samples(sample_count)
        assert read_download_log() == list(range(shard_count))
        assert len(list(get_cache_directory("tokens").glob("*/train.bin"))) == shard_count
        assert torch.equal(x[: len(previous)], previous) and torch.equal(y, x + 1)
        assert x.unique().numel() == x.numel()
        assert (y % SHARD_TOKEN_COUNT < 90).all()  # no validation token
        previous = x
    first_epoch, second_epoch = read_samples(280)[0].chunk(2)
    assert torch.equal(first_epoch, previous) and not torch.equal(second_epoch, previous)
    assert second_epoch.unique().numel() == second_epoch.numel()


def test_run_resumed_for_more_steps_adds_shards_and_equals_the_longer_run():
    run_train(**SETTINGS, max_iters=2)
    assert read_download_log() == [0]
    shutil.rmtree(get_cache_directory("tokens"))
    train_with(init_from="resume", out_dir="run", max_iters=8)
    assert read_download_log() == [0, 1, 2, 3]
    run_train(**SETTINGS, max_iters=8, out_dir="expected")
    assert_same_weights("expected", "run")


@pytest.mark.slow
def test_two_ranks_download_each_shard_once():
    flags = format_flags(**TINY | SETTINGS | {"max_iters": 8, "out_dir": "run"})
    run_python(*TORCHRUN, __file__, *flags)
    assert read_download_log() == [0, 1, 2, 3]
    run_train(**SETTINGS, max_iters=8, out_dir="expected")
    assert_same_weights("expected", "run", atol=1e-4)


def test_run_on_the_shards_as_one_corpus_resumes_on_it(capsys):
    """Release b4ecd65 concatenated the shards, as `prepare` does."""
    prepare.main({"dataset": "fineweb_edu", "tokenizer": "words.json"})
    directory = capsys.readouterr().out.strip()
    assert prepare_corpus(directory, "words.json").count_tokens("train") == 1260
    run_train(**SETTINGS | {"dataset": directory}, max_iters=4, out_dir="expected")
    run_train(**SETTINGS | {"dataset": directory}, max_iters=2)
    train_with(init_from="resume", out_dir="run", dataset="fineweb_edu", max_iters=4)
    assert_same_weights("expected", "run")


if __name__ == "__main__":
    huggingface_hub.snapshot_download = download_mock_snapshot
    configurator.run_command(train.main, *train.SETTINGS)
