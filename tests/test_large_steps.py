"""The attention kernel's scope, FSDP's bfloat16 gathers, prefetching and background saves."""

import threading
from pathlib import Path

import pytest
import torch
from conftest import (
    TINY,
    assert_same_weights,
    create_random_model,
    format_flags,
    load_copy,
    load_file,
    run_python,
    run_train,
    train_with,
)
from test_processes import TORCHRUN
from torch.nn import functional as F

from nanogqa import model as model_module
from nanogqa.corpus.batches import Split
from nanogqa.corpus.prepare import prepare_corpus
from nanogqa.model import MLP, GPTConfig
from nanogqa.training import checkpoint_manager, plan
from nanogqa.training.attention_kernel import has_explicit_mask
from nanogqa.training.checkpoint_manager import CheckpointManager
from nanogqa.training.fsdp import accepts_bfloat16_blocks
from nanogqa.training.metrics import read_losses
from nanogqa.training.optimizer import MuonAdamW
from nanogqa.utils import hardware

CPU = torch.device("cpu")


@pytest.fixture
def attention_calls(monkeypatch):
    """(has gradients, cuDNN is enabled) for attention calls with head_dim=12, which probes lack."""
    attend = model_module.attend
    calls = set()

    def record_call(q, *args):
        if q.size(1) > 1 and q.size(-1) == 12:
            calls.add((q.requires_grad, torch.backends.cuda.cudnn_sdp_enabled()))
        return attend(q, *args)

    monkeypatch.setattr(model_module, "attend", record_call)
    yield calls
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_selecting_a_gpu_leaves_cudnn_enabled(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    assert hardware.select_device("cuda").type == "cuda"
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("use_cudnn", [False, True])
def test_only_training_steps_may_use_cudnn(text, use_cudnn, attention_calls, monkeypatch):
    monkeypatch.setattr(plan, "should_use_cudnn", lambda *args: use_cudnn)
    run_train(dataset=text, head_dim=12, max_iters=1, recompute=True)
    assert attention_calls == {(True, use_cudnn), (False, False)}


def test_decoding_and_conversion_avoid_cudnn(text, attention_calls):
    model = load_copy(create_random_model(head_dim=12), engine="torch")
    model.generate([[1], [2, 3]], 3)
    model.score_tokens(torch.arange(5))
    assert attention_calls == {(False, False)}
    run_train(dataset=text, head_dim=12, n_layer=1)
    train_with(init_from="run", out_dir="pooled", n_kv_head=2, fit_iters=2, max_iters=0)
    assert attention_calls == {(False, False), (True, False)}


def test_mask_that_equals_the_causal_one_is_detected(monkeypatch):
    config = GPTConfig(n_layer=1)
    assert not has_explicit_mask(config)
    attend = model_module.attend

    def attend_with_mask(q, k, v, mask, dropout):
        return attend(q, k, v, torch.ones(1, q.size(2), k.size(2), dtype=torch.bool).tril())

    monkeypatch.setattr(model_module, "attend", attend_with_mask)
    assert has_explicit_mask(config)


RECORD_DTYPES_SCRIPT = """
from nanogqa import configurator, train
from nanogqa.model import MLP
forward = MLP.forward

def record_dtypes(mlp, x):
    if x.size(1) == 16 and mlp.config.n_hidden != 16:  # not a probe
        print(mlp.c_fc.weight.dtype, x.dtype, file=open("dtypes", "a"))
    return forward(mlp, x)

MLP.forward = record_dtypes
configurator.run_command(train.main, *train.SETTINGS)
"""


@pytest.mark.parametrize("style", [{"qk_norm": True}, {"arch": "gpt2", "bias": True}], ids=str)
def test_fsdp_gathers_bfloat16_and_keeps_float32_activations_and_weights(text, style):
    settings = TINY | style | {"dataset": text, "dtype": "bfloat16", "log_interval": 1}
    run_train(**settings, out_dir="expected")
    Path("record.py").write_text(RECORD_DTYPES_SCRIPT)
    result = run_python(
        *TORCHRUN, "record.py", *format_flags(**settings, shard=True, out_dir="run")
    )
    assert "Mismatch" not in result.stderr
    assert set(Path("dtypes").read_text().splitlines()) == {"torch.bfloat16 torch.float32"}
    assert {x.dtype for x in load_file("run/ckpt.pt")["model"].values()} == {torch.float32}
    for key in ("loss", "val_loss"):
        expected = read_losses(Path("expected"), key)
        assert read_losses(Path("run"), key) == pytest.approx(expected, abs=0.02)


def test_block_that_needs_float32_weights_is_detected(monkeypatch):
    def forward_in_float32(mlp, x):
        with torch.autocast("cpu", enabled=False):
            return mlp.c_proj(F.relu(mlp.c_fc(x)).chunk(2, dim=-1)[0])

    assert accepts_bfloat16_blocks(GPTConfig(n_layer=1))
    monkeypatch.setattr(MLP, "forward", forward_in_float32)
    assert not accepts_bfloat16_blocks(GPTConfig(n_layer=1))


def test_batches_are_read_ahead_and_an_error_is_raised_at_its_batch(text, monkeypatch):
    split = Split(prepare_corpus(str(text), "char"), "train", 8)
    offset_lists = [[0, 5], [9, 2], [split.n_tokens]]
    expected = [split.get_batch(offsets, CPU) for offsets in offset_lists[:2]]
    read_tokens = split.read_tokens
    is_last_read = threading.Event()

    def record_read(offsets):
        if offsets == offset_lists[-1]:
            is_last_read.set()
        return read_tokens(offsets)

    monkeypatch.setattr(split, "read_tokens", record_read)
    batches = split.prefetch_batches(offset_lists, CPU)
    torch.testing.assert_close(next(batches), expected[0])
    assert is_last_read.wait(30)
    torch.testing.assert_close(next(batches), expected[1])
    with pytest.raises(ValueError, match="truncated"):
        next(batches)


def intercept_write(monkeypatch, step, callback):
    """Call `callback` before ckpt.pt is serialized for `step`."""
    save = torch.save

    def call_and_save(data, file):
        if data["iter"] == step and "optimizer" in data:
            callback()
        save(data, file)

    monkeypatch.setattr(torch, "save", call_and_save)


def test_training_continues_during_a_save_which_has_its_own_steps_state(text, monkeypatch):
    settings = {"dataset": text, "eval_interval": 3, "lr_decay_iters": 6, "dropout": 0.1}
    settings |= {"tie_embeddings": True}
    run_train(**settings, max_iters=3, out_dir="expected")
    has_trained = threading.Event()
    optimizer_step = MuonAdamW.step
    steps = []

    def fail_in_step_five(optimizer):
        optimizer_step(optimizer)
        steps.append(None)
        if len(steps) == 5:
            has_trained.set()
            raise RuntimeError("injected failure")

    waits = []
    intercept_write(monkeypatch, 3, lambda: waits.append(has_trained.wait(10)))
    monkeypatch.setattr(MuonAdamW, "step", fail_in_step_five)
    with pytest.raises(RuntimeError, match="injected failure"):
        run_train(**settings)
    assert waits == [True]
    assert_same_weights("expected", "run")
    saved, expected = (load_file(f"{name}/ckpt.pt") for name in ("run", "expected"))
    torch.testing.assert_close(saved["optimizer"], expected["optimizer"], rtol=0, atol=0)
    assert saved["model"]["wte.weight"].data_ptr() == saved["model"]["lm_head.weight"].data_ptr()


@pytest.mark.parametrize(("max_iters", "log_interval"), [(51, 100), (99, 1)])
def test_failed_background_save_stops_the_run(text, max_iters, log_interval, monkeypatch):
    """Its error is raised by the next save or by the next record of the metrics."""

    def fail():
        raise OSError("No space left on device")

    intercept_write(monkeypatch, 50, fail)
    with pytest.raises(OSError, match=r"could not write .*ckpt\.pt: No space"):
        run_train(dataset=text, eval_interval=50, max_iters=max_iters, log_interval=log_interval)
    assert load_file("run/ckpt.pt")["iter"] == 0
    assert 99 not in read_losses(Path("run"), "loss")
    assert not list(Path("run").glob("*.partial"))
    with CheckpointManager(Path("run")).lock_directory():  # the lock was released
        pass


@pytest.mark.parametrize(("fraction", "expected"), [(1, [1, 0, 1]), (0, [1, 1, 1])])
def test_first_final_and_oversized_saves_are_synchronous(text, fraction, expected, monkeypatch):
    is_synchronous = {}
    save = torch.save

    def record_thread(data, file):
        is_synchronous[data["iter"]] = threading.current_thread() is threading.main_thread()
        save(data, file)

    monkeypatch.setattr(torch, "save", record_thread)
    monkeypatch.setattr(checkpoint_manager, "MAX_COPY_FRACTION", fraction)
    run_train(dataset=text, eval_interval=3)
    assert list(is_synchronous.values()) == expected
