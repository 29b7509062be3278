"""The growing batch, and the recipe of a resumed run."""

import shutil
from pathlib import Path

import pytest
from conftest import (
    ROOT,
    TINY,
    assert_same_weights,
    format_flags,
    load_file,
    run_python,
    run_train,
    train_with,
)
from test_processes import TORCHRUN

from nanogqa.model import GPT
from nanogqa.training.metrics import read_losses

WARMUP = {"batch_warmup": 0.5, "max_iters": 8, "gradient_accumulation_steps": 2}


def test_the_batch_grows_and_the_lr_follows_its_square_root(text, monkeypatch):
    micro_batch_sizes = []
    forward = GPT.forward

    def record_forward(model, idx, *args, **kwargs):
        if model.training and model.config.n_embd == TINY["n_embd"] and idx.size(1) == 16:
            micro_batch_sizes.append(len(idx))
        return forward(model, idx, *args, **kwargs)

    monkeypatch.setattr(GPT, "forward", record_forward)
    run_train(dataset=text, **WARMUP, decay_lr=False, learning_rate=0.01, log_interval=1)
    assert micro_batch_sizes == [2, 2, 4, 4] + [4, 4] * 4
    expected = [0.005] * 2 + [0.01 * 0.5**0.5] * 2 + [0.01] * 4
    assert list(read_losses(Path("run"), "lr").values()) == pytest.approx(expected)


def test_a_run_resumes_within_the_warmup_on_one_or_two_ranks(text):
    settings = WARMUP | {"dataset": text, "lr_decay_iters": 8}
    run_train(**settings, out_dir="expected")
    run_train(**settings | {"max_iters": 1})
    shutil.copytree("run", "two-ranks")
    train_with(init_from="resume", out_dir="run", max_iters=8)
    assert_same_weights("expected", "run")
    flags = format_flags(init_from="resume", out_dir="two-ranks", max_iters=8)
    run_python(*TORCHRUN, "train.py", *flags)
    assert_same_weights("expected", "two-ranks", atol=1e-3)


def test_a_released_run_keeps_its_recipe(capsys):
    shutil.copytree(ROOT / "tests/released/b4ecd65", ".", dirs_exist_ok=True)
    saved = load_file("run/ckpt.pt")["settings"]
    recipe = {"batch_warmup": 0.5, "embedding_lr_scale": 5}
    train_with(
        init_from="resume",
        out_dir="run",
        dataset="tokens",
        **recipe,
        max_iters=saved["max_iters"] + 1,
    )
    settings = load_file("run/ckpt.pt")["settings"]
    assert [settings[key] for key in recipe] == [0, 1]
    for key in ("learning_rate", "muon_lr", "muon_momentum"):
        assert settings[key] == saved[key]
    assert "batch_warmup=0.0 (not 0.5)" in capsys.readouterr().err
