"""The step as one graph, without a GPU: an FX trace replaces the CUDA graph."""

from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import assert_same_weights, load_file, run_train, train_with
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from nanogqa import configurator, train, training
from nanogqa.inference.cuda.graph import GraphCapturer
from nanogqa.training import chunked_loss, graphed_step, plan
from nanogqa.training.metrics import read_losses
from nanogqa.training.optimizer import MuonAdamW
from nanogqa.utils import hardware

WARNING = "Training without a CUDA graph"


@pytest.fixture
def traces(monkeypatch):
    """The traces of the runs. As a CUDA graph does, each fixes addresses and Python values."""
    traces = []

    def capture(capturer, function):
        function()
        traces.append(make_fx(function)())  # raises if `function` reads a tensor on the host
        return torch.no_grad()(traces[-1])

    monkeypatch.setattr(GraphCapturer, "capture", capture)
    monkeypatch.setattr(plan, "should_use_graph", lambda cfg, *_: cfg.out_dir != "expected")
    monkeypatch.setattr(training, "use_cpu_training_kernels", lambda device: nullcontext())
    return traces


@pytest.mark.parametrize(
    "settings",
    [
        {"dropout": 0.2, "gradient_accumulation_steps": 2, "n_kv_head": 2},
        {"dropout": 0.2, "optimizer": "adamw", "arch": "gpt2"},
    ],
    ids=["muon", "adamw"],
)
def test_graph_trains_and_resumes_to_the_eager_weights(text, settings, traces, capsys):
    settings = settings | {"dataset": text, "lr_decay_iters": 12, "warmup_iters": 3}
    settings |= {"log_interval": 1}
    run_train(**settings, max_iters=12, out_dir="expected")
    run_train(**settings, max_iters=12, out_dir="uninterrupted")
    run_train(**settings, max_iters=5)
    train_with(init_from="resume", out_dir="run", max_iters=12)
    assert len(traces) == 3 and WARNING not in capsys.readouterr().err
    assert_same_weights("uninterrupted", "run")
    assert_same_weights("expected", "run", atol=1e-4)
    states = [load_file(f"{name}/ckpt.pt")["optimizer"] for name in ("expected", "run")]
    torch.testing.assert_close(*states, rtol=0, atol=1e-4)
    expected = read_losses(Path("expected"), "loss")
    assert read_losses(Path("run"), "loss") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_trace_has_no_host_read_and_is_the_same_at_every_step(text, dtype, traces):
    run_train(dataset=text, dtype=dtype, dropout=0.1, max_iters=3, lr_decay_iters=4)
    train_with(init_from="resume", out_dir="run", max_iters=4)
    assert "_local_scalar_dense" not in traces[0].code and "_fused_adamw" in traces[0].code
    assert traces[0].code == traces[1].code


def test_graph_includes_the_teacher_and_the_chunked_loss(trained, traces, monkeypatch, capsys):
    monkeypatch.setitem(chunked_loss.MAX_CHUNK_LOGITS, "cpu", 0)
    settings = {"init_from": trained, "n_kv_head": 2, "pool": "mean", "distill": 0.5}
    for name in ("expected", "run"):
        train_with(**settings, max_iters=3, batch_size=2, out_dir=name)
    assert len(traces) == 1 and WARNING not in capsys.readouterr().err
    assert_same_weights("expected", "run", atol=1e-4)


def assert_eager_fallback(text, capsys, reason):
    run_train(dataset=text, dropout=0.2)
    stderr = capsys.readouterr().err
    assert stderr.count(WARNING) == 1 and reason in stderr, stderr
    run_train(dataset=text, dropout=0.2, out_dir="expected")


def test_each_batch_size_of_the_warmup_gets_its_own_graph(text, traces, capsys):
    settings = {"dataset": text, "max_iters": 8, "batch_warmup": 0.5}
    run_train(**settings, out_dir="expected")
    run_train(**settings)
    assert len(traces) == 3 and WARNING not in capsys.readouterr().err
    assert_same_weights("expected", "run", atol=1e-4)


def test_host_read_falls_back_and_leaves_the_state_unchanged(text, traces, monkeypatch, capsys):
    silu = F.silu
    monkeypatch.setattr(F, "silu", lambda x, **_: silu(x) if x.sum().item() != 7 else x)
    assert_eager_fallback(text, capsys, "value out of a tracing tensor")
    assert_same_weights("expected", "run")


@pytest.mark.parametrize("fault", ["fixed masks", "fixed lr", "no update"])
def test_wrong_graph_is_detected_before_its_first_step(text, fault, traces, monkeypatch, capsys):
    capture = GraphCapturer.capture

    def capture_with_fixed_masks(capturer, function):
        replay = capture(capturer, function)
        return lambda: torch.manual_seed(0) and replay()

    def capture_without_update(capturer, function):
        with monkeypatch.context() as patch:
            patch.setattr(MuonAdamW, "step_muon", lambda *args: None)
            return capture(capturer, function)

    if fault == "fixed lr":
        monkeypatch.setattr(graphed_step.ScheduledValues, "replace_with_tensors", lambda self: None)
    else:
        faulty = capture_with_fixed_masks if fault == "fixed masks" else capture_without_update
        monkeypatch.setattr(GraphCapturer, "capture", faulty)
    assert_eager_fallback(text, capsys, "the eager step's")
    assert_same_weights("expected", "run")


def test_python_state_that_changes_later_is_detected(text, traces, monkeypatch, capsys):
    silu = F.silu
    state = SimpleNamespace(step=0)
    get_lr = train.TrainConfig.get_lr

    def record_step(cfg, step):
        state.step = step
        return get_lr(cfg, step)

    monkeypatch.setattr(train.TrainConfig, "get_lr", record_step)
    monkeypatch.setattr(F, "silu", lambda x, **_: silu(x) * (1 if state.step < 4 else -3))
    monkeypatch.setattr(graphed_step, "VERIFY_INTERVAL", 4)
    assert_eager_fallback(text, capsys, "the eager step's")
    assert_same_weights("expected", "run", atol=1e-4)


@pytest.mark.parametrize("is_listed", [True, False])
def test_second_scheduled_value_is_followed_or_falls_back(
    text, is_listed, traces, monkeypatch, capsys
):
    optimizers = []

    def create_optimizer(*args):
        optimizers.append(MuonAdamW(*args))
        optimizers[-1].param_groups[-1]["lr_scale"] = 1.0
        return optimizers[-1]

    def schedule_lr_scale(cfg, step):
        optimizers[-1].param_groups[-1]["lr_scale"] = 1.0 + step
        return cfg.learning_rate

    monkeypatch.setattr(training, "MuonAdamW", create_optimizer)
    monkeypatch.setattr(train.TrainConfig, "get_lr", schedule_lr_scale)
    if is_listed:
        keys = *graphed_step.SCHEDULED_KEYS, "lr_scale"
        monkeypatch.setattr(graphed_step, "SCHEDULED_KEYS", keys)
    for name in ("expected", "run"):
        run_train(dataset=text, out_dir=name)
    assert capsys.readouterr().err.count("lr_scale changes between steps") == (not is_listed)
    assert_same_weights("expected", "run", atol=1e-4)


def test_python_counter_in_the_optimizer_falls_back(text, traces, monkeypatch, capsys):
    step_muon = MuonAdamW.step_muon

    def count_and_step(optimizer, group):
        group["count"] = group.get("count", 0) + 1
        step_muon(optimizer, group | {"lr_scale": group["count"]})

    monkeypatch.setattr(MuonAdamW, "step_muon", count_and_step)
    assert_eager_fallback(text, capsys, "count changes between steps")
    assert_same_weights("expected", "run")


@pytest.mark.parametrize(
    ("arguments", "world_size", "expected"),
    [
        ("gqa8_shakespeare", 1, True),
        ("gqa8_shakespeare", 2, False),
        ("gqa8_shakespeare --dtype=float16", 1, False),
        ("gqa8_shakespeare --recompute", 1, False),
        ("gqa8_shakespeare --gradient_accumulation_steps=100", 1, False),
        ("gqa_124m", 1, False),
    ],
)
def test_small_steps_get_a_graph_and_the_others_cudnn(arguments, world_size, expected, monkeypatch):
    monkeypatch.setattr(hardware, "get_total_memory", lambda device: 80e9)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    flags = ["--dtype=bfloat16", *arguments.split()]
    overrides = configurator.parse_args(flags, *train.SETTINGS)
    cfg = configurator.build_config(train.TrainConfig, overrides)
    config = cfg.build_model_config(overrides, 50257 if cfg.tokenizer == "gpt2" else 65)
    distributed = SimpleNamespace(device=torch.device("cuda"), world_size=world_size)
    init = SimpleNamespace(teacher=None, needs_conversion=False)
    run_plan = plan.plan_run(cfg, config, init, distributed)
    assert run_plan.cuda_graph == expected
    assert run_plan.cudnn_attention != expected
