import itertools
import os
import queue
import resource
import signal
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from conftest import (
    TINY,
    assert_same_weights,
    create_random_model,
    format_flags,
    generate_text,
    load_file,
    run_sample,
    run_train,
    train_with,
)
from test_data import Payload
from torch.nn import functional as F
from torch.testing import assert_close

from nanogqa import configurator, load, train
from nanogqa.commands import export
from nanogqa.corpus import batches
from nanogqa.formats.sources import load_checkpoint
from nanogqa.model import MLP, GPTConfig
from nanogqa.training import model_setup, openmp_contention, plan
from nanogqa.training.checkpoint_manager import CheckpointManager
from nanogqa.training.metrics import get_validation_losses, read_metrics
from nanogqa.training.optimizer import MuonAdamW
from nanogqa.training.soft_targets import compute_soft_targets
from nanogqa.utils import cpu_training, hardware


def read_val_losses(directory="run"):
    return get_validation_losses(Path(directory))


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def test_run_lowers_loss_and_writes_all_output_files(trained):
    losses = read_val_losses(trained)
    assert losses[160] < 0.6 and losses[0] > 3
    for name in ("ckpt.pt", "best.pt"):
        assert {"format_version", "model", "model_args", "tokenizer"} <= load_file(
            trained / name
        ).keys()
    assert (trained / "loss.png").read_bytes().startswith(b"\x89PNG")
    line = next(m for m in read_metrics(trained) if "loss" in m)
    assert line["tokens_per_s"] > 0 and "mfu" not in line


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize(("arch", "dtype"), [("llama", "bfloat16"), ("gpt2", "float16")])
def test_resumed_run_is_bit_identical(text, optimizer, arch, dtype):
    settings = {"dataset": text, "dropout": 0.2, "lr_decay_iters": 20, "n_kv_head": 2}
    settings |= {
        "optimizer": optimizer,
        "arch": arch,
        "dtype": dtype,
        "gradient_accumulation_steps": 2,
    }
    run_train(**settings, max_iters=20, out_dir="expected", eval_interval=3)
    run_train(**settings, max_iters=10)
    train_with(init_from="resume", out_dir="run", max_iters=20)
    assert_same_weights("expected", "run")
    assert load_file("expected/ckpt.pt")["scaler"] == load_file("run/ckpt.pt")["scaler"]
    assert read_val_losses()[20] == read_val_losses("expected")[20] < read_val_losses()[0]


def test_gradient_accumulation_matches_one_large_batch(text):
    run_train(dataset=text, batch_size=8, out_dir="large")
    run_train(dataset=text, batch_size=2, gradient_accumulation_steps=4)
    assert_same_weights("large", "run", atol=1e-4)


def test_compiled_training_matches_eager(text, capsys):
    run_train(dataset=text, n_kv_head=2, out_dir="plain")
    run_train(dataset=text, n_kv_head=2, compile=True)
    assert "uncompiled" not in capsys.readouterr().err
    assert_same_weights("plain", "run", atol=1e-4)
    assert [load_file(f"{f}/ckpt.pt")["settings"]["compile"] for f in ("plain", "run")] == [
        False,
        True,
    ]


def test_final_step_is_evaluated_and_saved(text):
    run_train(dataset=text, max_iters=7, eval_interval=100, always_save_checkpoint=False)
    assert list(read_val_losses()) == [0, 7]
    assert load_file("run/ckpt.pt")["optimizer"]["step"][0] == 7


def test_resume_restores_best_loss(text):
    run_train(dataset=text, max_iters=30)
    best = Path("run/best.pt").read_bytes()
    train_with(init_from="resume", out_dir="run", max_iters=31, learning_rate=5, decay_lr=False)
    assert read_val_losses()[31] > read_val_losses()[30]
    assert Path("run/best.pt").read_bytes() == best


def test_eval_only_scores_full_split_and_only_appends_metrics(text):
    run_train(dataset=text, dropout=0.5)
    before = read_files("run")
    train_with(init_from="run", out_dir="run", eval_only=True, eval_iters=0)
    after = read_files("run")
    assert after.pop("metrics.jsonl").startswith(before.pop("metrics.jsonl"))
    assert after == before and not Path("run.1").exists()
    model, tokenizer = load("run", "cpu")
    ids = tokenizer.encode(text.read_text())
    windows = torch.tensor(ids[int(0.9 * len(ids)) :]).unfold(0, 17, 16)
    expected = F.cross_entropy(model(windows[:, :-1]).transpose(1, 2), windows[:, 1:]).item()
    assert read_metrics(Path("run"))[-1] == {
        "iter": 6,
        "val_loss": pytest.approx(expected, abs=1e-5),
        "eval_only": True,
        "dataset": str(text),
    }


def test_previous_runs_are_archived_and_user_files_are_not_moved(text):
    run_train(dataset=text)
    first = Path("run/ckpt.pt").read_bytes()
    Path("run/notes.txt").write_text("mine")
    train_with(init_from="run", out_dir="run", n_kv_head=2, pool="mean")
    run_train(dataset=text, n_kv_head=1)
    assert Path("run.1/ckpt.pt").read_bytes() == first
    heads = [
        load_file(f"{f}/best.pt")["model_args"]["n_kv_head"] for f in ("run.1", "run.2", "run")
    ]
    assert heads == [4, 2, 1]
    assert [path.parent.name for path in Path().glob("*/notes.txt")] == ["run"]


def test_locked_directory_is_refused(text):
    run_train(dataset=text)
    with (
        CheckpointManager(Path("run")).lock_directory(),
        pytest.raises(ValueError, match="another job"),
    ):
        run_train(dataset=text)
    assert not Path("run.1").exists()


def test_resume_ignores_fixed_keys_and_applies_other_overrides(text, capsys):
    run_train(dataset=text)
    fixed = {"n_layer": 9, "optimizer": "adamw", "block_size": 8, "tokenizer": "gpt2"}
    train_with(init_from="resume", out_dir="run", max_iters=7, dropout=0.1, **fixed)
    saved = load_file("run/ckpt.pt")
    assert [saved["settings"][key] for key in fixed] == [2, "muon", 16, "char"]
    assert saved["model_args"]["dropout"] == 0.1
    stderr = capsys.readouterr().err
    assert all(f"(not {value})" in stderr for value in fixed.values())
    assert "Changed: max_iters=7 (was 6), dropout=0.1 (was 0.0)." in stderr


def test_resume_on_changed_data_is_refused():
    Path("a.txt").write_text(generate_text(100))
    run_train(dataset="a.txt")
    Path("a.txt").write_text(generate_text(100, seed=1))
    with pytest.raises(ValueError, match="not the data that this run"):
        train_with(init_from="resume", out_dir="run", max_iters=9)


@pytest.mark.parametrize("key", ["learning_rate", "muon_lr"])
def test_divergence_stops_run_without_overwriting_checkpoint(text, key):
    with pytest.raises(ValueError, match="diverged"):
        run_train(dataset=text, max_iters=30, eval_interval=1, **{key: 1e30})
    for name in ("ckpt.pt", "best.pt"):
        assert all(t.abs().max() < 100 for t in load_file(f"run/{name}")["model"].values())


@contextmanager
def limit_file_size(byte_count):
    """Larger writes fail with an OSError, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    "settings",
    [{"init_from": "run", "n_kv_head": 2, "pool": "mean"}, {"init_from": "run"}, TINY],
    ids=["conversion", "fine-tune", "scratch"],
)
def test_full_disk_does_not_archive_previous_run(text, settings):
    run_train(dataset=text)
    expected = read_files("run")
    with limit_file_size(50_000), pytest.raises(OSError, match="too large"):
        train_with(**settings, dataset=text, out_dir="run")
    assert read_files("run") == expected
    assert {path.name for path in Path("run").iterdir()} == expected.keys()
    assert not Path("run.1").exists()


def test_full_disk_preserves_last_checkpoint(text):
    run_train(dataset=text)
    message = r"could not write .*\.pt: .*too large"
    with limit_file_size(50_000), pytest.raises(OSError, match=message):
        train_with(init_from="resume", out_dir="run", max_iters=9)
    assert load_file("run/ckpt.pt")["iter"] == load_file("run/best.pt")["iter"] == 6
    assert not list(Path("run").glob("*.partial"))


def test_invalid_checkpoints_are_refused_without_executing_code(trained):
    content = (trained / "best.pt").read_bytes()
    Path("cut.pt").write_bytes(content[: len(content) // 2])
    torch.save({"model": Payload()}, "code.pt")
    torch.save(load_file(trained / "best.pt") | {"format_version": 2}, "new.pt")
    torch.save([1], "list.pt")
    for name, message in {
        "cut": "truncated",
        "code": "run code",
        "new": "Upgrade",
        "list": "not a",
        "no": "no model",
    }.items():
        with pytest.raises(ValueError, match=message):
            load_checkpoint(f"{name}.pt")
    assert not os.path.exists("ran")


def test_model_larger_than_memory_is_refused(text):
    with pytest.raises(MemoryError, match="TiB of weights"):
        run_train(dataset=text, n_embd=2**17, n_layer=100)


def test_soft_targets_give_weighted_sum_of_distillation_and_label_losses():
    student = create_random_model()
    teacher = create_random_model()
    x, y = torch.randint(50, (2, 3, 9))
    distillation_loss = -(teacher(x).softmax(-1) * student(x).log_softmax(-1)).sum(-1).mean()
    expected = 0.25 * distillation_loss + 0.75 * student(x, y)
    assert_close(student(x, compute_soft_targets(teacher(x), y, 0.25)), expected)


def test_train_step_reads_no_tensor_on_the_host(text):
    def count_host_reads(max_iters):
        with torch.profiler.profile() as profile:
            run_train(dataset=text, max_iters=max_iters, gradient_accumulation_steps=2)
        reads = [event for event in profile.events() if event.name == "aten::item"]
        # The CPU kernels of fused AdamW and of foreach operators read scalars internally.
        return sum(not (e.cpu_parent and e.cpu_parent.name.startswith("aten::_f")) for e in reads)

    assert count_host_reads(max_iters=2) == count_host_reads(max_iters=4) > 0


def test_load_uses_latest_checkpoint_after_signal_before_first_eval(text, monkeypatch):
    interrupt_on_call(monkeypatch, MuonAdamW, "step", 20)
    with pytest.raises(SystemExit):
        run_train(dataset=text, max_iters=100)
    assert load_checkpoint("run").iter == 20
    assert_close(load("run", "cpu")[0].state_dict(), load_file("run/ckpt.pt")["model"])


def interrupt_on_call(monkeypatch, owner, name, call_number):
    """Raise SIGTERM in call `call_number` of `owner.name`. Returns a list with an item per call."""
    original = getattr(owner, name)
    calls = []

    def call_and_signal(*args, **kwargs):
        calls.append(None)
        if len(calls) == call_number:
            signal.raise_signal(signal.SIGTERM)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, call_and_signal)
    return calls


@pytest.mark.parametrize("always_save_checkpoint", [True, False])
@pytest.mark.parametrize(("call_number", "saved_step"), [(1, 0), (11, 2), (20, 4), (21, 4)])
def test_signal_saves_after_current_batch_and_resume_is_bit_identical(
    text, monkeypatch, always_save_checkpoint, call_number, saved_step
):
    """An evaluation is 2 batches and a step is 4. Steps 0, 4 and 6 are evaluated."""
    settings = {"dataset": text, "gradient_accumulation_steps": 4, "eval_interval": 4}
    settings |= {"dropout": 0.1, "always_save_checkpoint": always_save_checkpoint}
    run_train(**settings, out_dir="expected")
    calls = interrupt_on_call(monkeypatch, batches, "copy_to_device", call_number)
    with pytest.raises(SystemExit, match="143"):
        run_train(**settings)
    assert len(calls) == call_number
    assert load_file("run/ckpt.pt")["iter"] == saved_step
    train_with(init_from="resume", out_dir="run")
    assert_same_weights("expected", "run")
    assert read_val_losses() == read_val_losses("expected")


def test_load_uses_step_whose_evaluation_was_interrupted(text, monkeypatch):
    interrupt_on_call(monkeypatch, batches, "copy_to_device", 9)
    with pytest.raises(SystemExit):
        run_train(dataset=text, eval_interval=2)
    assert list(read_val_losses()) == [0, 2]
    assert load_checkpoint("run").iter == 4


def test_load_uses_latest_checkpoint_if_step_zero_has_lowest_loss(trained, capsys):
    train_with(init_from=trained, out_dir="run", max_iters=4, learning_rate=0.5)
    assert read_val_losses()[4] > read_val_losses()[0]
    capsys.readouterr()
    assert_close(load("run", "cpu")[0].state_dict(), load_file("run/ckpt.pt")["model"])
    assert "To load it, name run/best.pt" in capsys.readouterr().err
    run_sample(out_dir="run", max_new_tokens=1)
    assert "Loaded step 4 from run/ckpt.pt" in capsys.readouterr().err
    export.main({"init_from": "run", "out_dir": "exported"})
    assert "Loaded step 4 from run/ckpt.pt" in capsys.readouterr().err
    assert load_checkpoint("run/best.pt").iter == 0
    assert "Loaded step 0 from run/best.pt" in capsys.readouterr().err


def test_load_uses_trained_step_with_lowest_loss(text, capsys):
    run_train(dataset=text, max_iters=30)
    train_with(init_from="resume", out_dir="run", max_iters=31, learning_rate=5, decay_lr=False)
    capsys.readouterr()
    assert load_checkpoint("run").iter == 30
    expected = f"Loaded step 30 from run/best.pt, val loss {read_val_losses()[30]:.4f}.\n"
    assert capsys.readouterr().err == expected


def test_run_with_only_step_zero_loads_by_file_path_only(trained):
    with pytest.raises(ValueError, match="diverged"):
        train_with(init_from=trained, out_dir="run", learning_rate=1e30)
    with pytest.raises(ValueError, match="only its initial weights: step 0 of max_iters=8"):
        load("run", "cpu")
    assert load_checkpoint("run/best.pt").iter == 0
    train_with(init_from=trained, out_dir="copy", max_iters=0)
    assert load_checkpoint("copy").iter == 0


def train_from_arguments(*arguments):
    """Returns the saved (learning_rate, muon_lr)."""
    train.main(configurator.parse_args([*arguments, "--out_dir=run"], *train.SETTINGS))
    settings = load_file("run/ckpt.pt")["settings"]
    return settings["learning_rate"], settings["muon_lr"]


@pytest.mark.parametrize("start", ["defaults", "preset", "source", "resume"])
def test_learning_rate_alone_scales_the_update_of_every_weight(text, trained, start, capsys):
    def measure_update(learning_rate):
        arguments = format_flags(**TINY | {"dataset": text, "max_iters": 0, "decay_lr": False})
        arguments += {"preset": ["mqa_shakespeare"], "source": [f"--init_from={trained}"]}.get(
            start, []
        )
        train_from_arguments(*arguments)
        before = load_file("run/ckpt.pt")["model"]
        if start == "resume":
            arguments = ["--init_from=resume"]
        train_from_arguments(*arguments, "--max_iters=1", f"--learning_rate={learning_rate}")
        after = load_file("run/ckpt.pt")["model"]
        return {name: (after[name] - before[name]).norm() for name in before}

    small_update = measure_update(1e-3)
    expected = {name: 10 * norm for name, norm in small_update.items()}
    assert small_update["h.0.attn.c_proj.weight"] > 0
    assert_close(measure_update(1e-2), expected, rtol=0.01, atol=1e-6)
    assert "Only learning_rate" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", (6e-3, 0.03)),
        ("gqa8_shakespeare", (0.01, 0.02)),
        ("speedrun_cpu", (0.01, 0.025)),
        ("gqa_124m --tokenizer=char", (2e-3, 0.02)),
        ("--learning_rate=3e-3", (3e-3, 0.015)),
        ("speedrun_cpu --learning_rate=0.005", (0.005, 0.0125)),
        ("speedrun_cpu --learning_rate=0.005 --muon_lr=0.03", (0.005, 0.03)),
        ("speedrun_cpu --muon_lr=0.03", (0.01, 0.03)),
    ],
)
def test_presets_and_overrides_resolve_to_expected_learning_rates(text, arguments, expected):
    tiny_flags = format_flags(**TINY | {"dataset": text, "max_iters": 0, "n_kv_head": 1})
    assert train_from_arguments(*arguments.split(), *tiny_flags) == expected


def test_nanogpt_fine_tuning_config_scales_muon_lr(text, trained):
    source = load_file(trained / "best.pt")
    del source["settings"]  # as in a downloaded model
    torch.save(source, "source.pt")
    Path("finetune.py").write_text("init_from = 'source.pt'\nlearning_rate = 3e-5\nmax_iters = 0")
    assert train_from_arguments("finetune.py", f"--dataset={text}") == pytest.approx((3e-5, 3e-4))


@pytest.mark.parametrize("requeued", [False, True])
def test_a_run_given_its_own_command_again_keeps_its_saved_muon_lr(text, monkeypatch, requeued):
    arguments = ["mqa_shakespeare", *format_flags(**TINY, dataset=text, learning_rate=1e-3)]
    train_from_arguments(*arguments)
    saved = load_file("run/ckpt.pt")
    saved["settings"]["muon_lr"] = 0.02  # as in 0.2.0, where learning_rate did not scale it
    torch.save(saved, "run/ckpt.pt")
    if requeued:
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    else:
        arguments += ["--init_from=resume", "--max_iters=7"]
    assert train_from_arguments(*arguments) == (1e-3, 0.02)
    assert not Path("run.1").exists()


@pytest.mark.parametrize(
    "settings",
    [{"n_kv_head": 2, "max_iters": 2}, {}, {"max_iters": 2}, {"eval_only": True}],
    ids=str,
)
def test_source_without_dataset_never_gets_default_dataset(trained, settings):
    source = load_file(trained / "best.pt")
    del source["settings"]  # as in a downloaded model
    torch.save(source, "source.pt")
    with pytest.raises(ValueError, match=r"source\.pt has no dataset of its own.*give --dataset"):
        train_with(init_from="source.pt", out_dir="run", **settings)
    assert not Path("run").exists()


@pytest.mark.parametrize("key", ["batch_size", "gradient_accumulation_steps"])
def test_batch_size_above_limit_is_refused(text, key):
    with pytest.raises(ValueError, match="at most 1,048,576"):
        run_train(dataset=text, **{key: 1e9})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_recompute_is_bit_identical(text, dtype):
    settings = {"dataset": text, "dropout": 0.1, "n_kv_head": 2, "dtype": dtype}
    run_train(**settings, out_dir="plain")
    run_train(**settings, recompute=True)
    assert_same_weights("plain", "run")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cpu_dropout_zeroes_fraction_p_and_preserves_mean(dtype):
    x = torch.ones(999, 1001, dtype=dtype, requires_grad=True)
    y = cpu_training.apply_dropout(x, 0.25)
    assert y.unique().tolist() == pytest.approx([0, 4 / 3], abs=0.01)
    assert (y == 0).float().mean().item() == pytest.approx(0.25, abs=0.002)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(y, cpu_training.apply_dropout(x, 0.25))


def test_centered_head_keeps_large_logits_precise_in_bfloat16():
    model = create_random_model(arch="gpt2", vocab_size=64, tie_embeddings=False).requires_grad_(
        False
    )
    idx = torch.randint(64, (4, 30))
    model.ln_f.bias[0] = -100
    model.lm_head.weight[:, 0] = 1 + 0.001 * torch.randn(64)
    expected = model(idx).log_softmax(-1)

    def measure_error():
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(idx)
        return (logits.float().log_softmax(-1) - expected).abs().mean()

    assert measure_error() > 0.1
    model_setup.center_lm_head(model)
    assert measure_error() < 0.05
    assert torch.equal(model(idx).log_softmax(-1), expected)


@pytest.fixture
def contention(monkeypatch):
    """An event that simulates contended cores while it is set."""
    event = threading.Event()
    clock = itertools.count()
    monkeypatch.setattr(openmp_contention, "POLL_INTERVAL_SECONDS", 0.001)
    monkeypatch.setattr(
        openmp_contention, "read_run_queue_seconds", lambda: next(clock) * event.is_set()
    )
    return event


def test_idle_threads_are_held_only_during_contention(monkeypatch, contention):
    releases = queue.Queue()
    monkeypatch.setattr(
        openmp_contention, "hold_idle_threads", lambda release, _: releases.put(release)
    )
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with openmp_contention.limit_openmp_spinning():
        with pytest.raises(queue.Empty):
            releases.get(timeout=0.05)
        contention.set()
        release = releases.get(timeout=30)
        assert not release.is_set()
        contention.clear()
        assert release.wait(30)


def test_idle_threads_get_workers_while_other_threads_use_one(monkeypatch, contention, two_threads):
    """A conversion quantizes with one single-threaded worker per core."""
    thread_counts = queue.Queue()
    hold_idle_threads = openmp_contention.hold_idle_threads

    def record_thread_count(_, thread_count):
        hold_idle_threads(contention, thread_count)  # the event is set, so this returns
        thread_counts.put(torch.get_num_threads())

    def start_contention(_):
        contention.set()
        return thread_counts.get(timeout=10)

    monkeypatch.setattr(openmp_contention, "hold_idle_threads", record_thread_count)
    with openmp_contention.limit_openmp_spinning():
        assert hardware.map_across_threads(start_contention, [0]) == [2]


@pytest.mark.parametrize(("device", "expected"), [("cpu", 1), ("cuda", 4)])
def test_gpt2_micro_batch_is_one_sequence_on_cpu_only(device, expected):
    cfg = train.TrainConfig(batch_size=4, block_size=1024)
    assert plan.get_max_micro_batch_size(cfg, GPTConfig(), torch.device(device)) == expected


@pytest.mark.parametrize(("limit", "expected"), [(plan.MAX_CPU_ACTIVATIONS, 1), (100, 2)])
def test_blocks_run_twice_by_default_only_above_activation_limit(
    text, monkeypatch, limit, expected
):
    assert plan.should_recompute(GPTConfig(arch="gpt2"), 1024, torch.device("cpu"))
    monkeypatch.setattr(plan, "MAX_CPU_ACTIVATIONS", limit)
    forward = MLP.forward
    training_calls = []

    def record_call(self, x):
        training_calls.append(self.training)
        return forward(self, x)

    monkeypatch.setattr(MLP, "forward", record_call)
    run_train(dataset=text, max_iters=1, n_layer=1)
    assert sum(training_calls) == expected
