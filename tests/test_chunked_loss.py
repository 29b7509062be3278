"""The chunked loss against the plain one. As a script: train.py with chunks of n_embd tokens."""

import copy
import random
from functools import partial

import pytest
import torch
from conftest import (
    TINY,
    assert_same_weights,
    create_random_model,
    create_random_shape,
    format_flags,
    load_file,
    run_python,
    run_train,
    train_with,
)
from edited_models import apply_edit
from test_processes import TORCHRUN
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from nanogqa import configurator, train
from nanogqa.model import GPT
from nanogqa.training import chunked_loss, plan
from nanogqa.training.chunked_loss import ChunkedLoss
from nanogqa.training.soft_targets import Teacher

WARNING = "computes all logits"


def create_chunked_copy(model, chunk_size, scale=1.0):
    model = copy.deepcopy(model)
    model.compute_loss = ChunkedLoss(model, chunk_size, partial(torch.tensor, scale))
    return model


def get_gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


class LowRankHead(nn.Linear):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.adapter = nn.Sequential(nn.Linear(in_features, 2), nn.Linear(2, out_features))

    def forward(self, x):
        return super().forward(x) + self.adapter(x)


@pytest.mark.parametrize("has_teacher", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_loss_and_gradients_equal_the_plain_ones(seed, has_teacher, monkeypatch):
    shape = create_random_shape(seed)
    plain = create_random_model(**shape)
    teacher = create_random_model(**shape)
    if seed % 3 == 0:
        plain.lm_head = LowRankHead(plain.config.n_embd, plain.config.padded_vocab_size)
    if seed % 4 == 0:
        compute_logits = GPT.compute_logits
        monkeypatch.setattr(GPT, "compute_logits", lambda *args: compute_logits(*args).tanh())
    chunked = create_chunked_copy(plain, random.Random(seed).randint(1, 9), scale=4.0)
    x, y = torch.randint(shape["vocab_size"], (2, 3, 11))
    log_probs = plain(x).log_softmax(-1).flatten(0, 1)
    if has_teacher:
        soft_loss = -(teacher(x).softmax(-1).flatten(0, 1) * log_probs).sum(-1).mean()
        expected = 0.25 * soft_loss + 0.75 * F.nll_loss(log_probs, y.flatten())
        targets = Teacher(teacher, 0.25, is_loss_chunked=True).compute_targets(x, y)
    else:
        y = y.clone()
        y[:2, 2:] = -100  # a whole chunk is ignored
        expected = F.nll_loss(log_probs, y.flatten())
        targets = y
    loss = chunked(x, targets)
    (loss / 3).backward()
    (expected / 3).backward()
    assert_close(loss, expected)
    assert_close(get_gradients(chunked), get_gradients(plain))
    with torch.no_grad():
        assert_close(chunked(x, targets), expected)


@pytest.fixture
def logit_counts(monkeypatch):
    """The tokens in each call of the head. Chunks have n_embd tokens, unless out_dir=expected."""
    select_loss_chunk_size = plan.select_loss_chunk_size
    compute_logits = GPT.compute_logits
    counts = []

    def select_size(cfg, *args):
        return 0 if cfg.out_dir == "expected" else select_loss_chunk_size(cfg, *args)

    def record_count(model, x):
        if model.config.n_hidden != 16:  # not a probe
            counts.append(x.size(0) * x.size(1))
        return compute_logits(model, x)

    monkeypatch.setitem(chunked_loss.MAX_CHUNK_LOGITS, "cpu", 0)
    monkeypatch.setattr(plan, "select_loss_chunk_size", select_size)
    monkeypatch.setattr(GPT, "compute_logits", record_count)
    return counts


@pytest.mark.parametrize("edit", [None, "in-place"])
def test_training_and_evaluation_never_compute_more_logits_than_a_chunk(
    text, edit, logit_counts, monkeypatch, capsys
):
    if edit:
        apply_edit(monkeypatch, edit)
    settings = {"dataset": text, "arch": "gpt2", "gradient_accumulation_steps": 2}
    run_train(**settings)
    assert max(logit_counts) == 32 and WARNING not in capsys.readouterr().err
    run_train(**settings, out_dir="expected")
    assert max(logit_counts) == 64
    assert_same_weights("expected", "run", atol=1e-4)


def test_float16_gradients_do_not_underflow(text, logit_counts, monkeypatch):
    """Without the loss scale, the gradients of so small a loss are 0 in float16."""
    compute_loss = GPT.compute_loss
    monkeypatch.setattr(GPT, "compute_loss", lambda *args: 1e-6 * compute_loss(*args))
    for name in ("expected", "run"):
        run_train(dataset=text, dtype="float16", optimizer="adamw", max_iters=1, out_dir=name)
    actual, expected = (
        torch.cat([m.flatten() for m in load_file(f"{name}/ckpt.pt")["optimizer"]["m"]])
        for name in ("run", "expected")
    )
    assert 32 in logit_counts
    assert (actual - expected).norm() < 0.01 * expected.norm()


def test_loss_that_is_not_a_mean_over_tokens_falls_back(text, logit_counts, monkeypatch, capsys):
    compute_loss = GPT.compute_loss
    monkeypatch.setattr(
        GPT, "compute_loss", lambda model, x, y: compute_loss(model, x[:, 1:], y[:, 1:])
    )
    for name in ("expected", "run"):
        run_train(dataset=text, out_dir=name)
    assert capsys.readouterr().err.count(WARNING) == 1
    assert_same_weights("expected", "run")


def test_distillation_falls_back_if_forward_has_its_own_loss(trained, monkeypatch, capsys):
    forward = GPT.forward

    def forward_with_loss(model, idx, targets=None, **kwargs):
        logits = forward(model, idx, **kwargs)
        if targets is None:
            return logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1))

    settings = {"init_from": trained, "n_kv_head": 2, "pool": "mean", "distill": 0.5}
    train_with(**settings, max_iters=2, out_dir="expected")
    monkeypatch.setitem(chunked_loss.MAX_CHUNK_LOGITS, "cpu", 0)
    monkeypatch.setattr(GPT, "forward", forward_with_loss)
    train_with(**settings, max_iters=2, out_dir="run")
    assert capsys.readouterr().err.count(WARNING) == 1
    assert_same_weights("expected", "run", atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [{"shard": False}, {"shard": True, "recompute": True}, {"shard": False, "compile": True}],
    ids=str,
)
def test_two_ranks_distill_as_one_process_with_the_plain_loss(text, options):
    run_train(dataset=text, tie_embeddings=True, n_layer=1, max_iters=20, out_dir="source")
    settings = {"init_from": "source", "n_kv_head": 2, "pool": "mean", "distill": 0.5}
    settings |= {"max_iters": 3, "gradient_accumulation_steps": 4, "dtype": TINY["dtype"]}
    train_with(**settings, out_dir="expected")
    result = run_python(*TORCHRUN, __file__, *format_flags(**settings, **options, out_dir="run"))
    assert WARNING not in result.stderr and "uncompiled" not in result.stderr
    assert_same_weights("expected", "run", atol=1e-4)


if __name__ == "__main__":
    chunked_loss.MAX_CHUNK_LOGITS["cpu"] = 0
    configurator.run_command(train.main, *train.SETTINGS)
