"""Real processes: torchrun over gloo on loopback, signals, kills, wandb and the wheel."""

import os
import pickle
import random
import signal
import socket
import struct
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
import torch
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

from nanogqa.training.distributed import DistributedContext
from nanogqa.training.init_from import resolve_init_from
from nanogqa.training.metrics import read_metrics
from nanogqa.training.plan import get_rank_batch_size

TORCHRUN = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
LONG_RUN = TINY | {"max_iters": 150, "eval_interval": 5, "log_interval": 1, "dropout": 0.1}


def start_training(*args, **settings):
    arguments = [
        sys.executable,
        *args,
        str(ROOT / "train.py"),
        *format_flags(**{"out_dir": "run"} | settings),
    ]
    return subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for_step(process, step):
    while not any(line["iter"] >= step for line in read_metrics(Path("run"))):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


def list_worker_pids(process):
    children = subprocess.check_output(["pgrep", "-P", str(process.pid)], text=True)
    return list(map(int, children.split()))


def read_loss_history(directory):
    return [(m["iter"], m.get("loss"), m.get("val_loss")) for m in read_metrics(Path(directory))]


@pytest.mark.parametrize(("optimizer", "compile"), [("muon", True), ("adamw", False)])
def test_ddp_matches_single_process(text, optimizer, compile):
    settings = TINY | {"dataset": text, "optimizer": optimizer, "n_layer": 1, "n_kv_head": 2}
    settings |= {"gradient_accumulation_steps": 3, "eval_iters": 0, "lr_decay_iters": 12}
    run_train(**settings | {"out_dir": "one", "max_iters": 12})
    result = run_python(
        *TORCHRUN, "train.py", *format_flags(**settings, out_dir="two", compile=compile)
    )
    assert result.stdout.count("step 6: val loss") == 1
    train_with(init_from="resume", out_dir="two", max_iters=12, compile=False)  # on one process
    assert_same_weights("one", "two", atol=1e-4)
    assert read_loss_history("two")[0][2] == pytest.approx(read_loss_history("one")[0][2], abs=1e-5)


def test_ddp_conversion_and_uptraining_match_single_process(trained):
    settings = {"init_from": trained, "n_kv_head": 2, "max_iters": 2, "fit_iters": 4}
    settings |= {"device": "cpu", "dtype": "float32"}
    train_with(**settings, out_dir="one")
    run_python(*TORCHRUN, "train.py", *format_flags(**settings, out_dir="two"))
    assert_same_weights("one", "two", atol=1e-4)


def test_shakespeare_preset_runs_on_two_processes(text):
    short = format_flags(dataset=text, max_iters=2, eval_iters=1, device="cpu")
    run_python(*TORCHRUN, "-m", "nanogqa", "train", "gqa8_shakespeare", *short)
    assert load_file("out/gqa8_shakespeare/ckpt.pt")["model_args"]["n_kv_head"] == 8


def test_world_size_that_does_not_divide_batch_is_refused():
    with pytest.raises(ValueError, match="1, 2, 3, 4, 6, 12"):
        get_rank_batch_size(12, world_size=5)


def test_error_on_rank_zero_stops_every_rank():
    result = run_python(*TORCHRUN, "train.py", "--dataset=missing.txt", "--device=cpu", check=False)
    assert result.returncode and result.stderr.count("missing.txt is neither") == 1


def test_run_is_bit_identical_after_kills_and_signals(text):
    run_train(**LONG_RUN, dataset=text, out_dir="expected")
    settings = LONG_RUN | {"dataset": text}
    rng = random.Random(0)
    signals = [signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM, signal.SIGKILL]
    for i, number in enumerate(signals):
        process = start_training(**settings)
        wait_for_step(process, 20 * (i + 1))
        time.sleep(rng.uniform(0, 0.03))
        process.send_signal(number)
        errors = process.communicate(timeout=60)[1]
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number and "Traceback" not in errors
            assert load_file("run/ckpt.pt")["iter"] == read_loss_history("run")[-1][0]
        settings = {"init_from": "resume"}
    train_with(init_from="resume", out_dir="run")
    assert_same_weights("expected", "run")
    assert read_loss_history("expected") == read_loss_history("run")


def test_torchrun_restarts_resume_and_one_signal_stops_all_ranks(text):
    process = start_training(*TORCHRUN, "--max-restarts=2", **LONG_RUN, dataset=text)
    wait_for_step(process, 20)
    os.kill(list_worker_pids(process)[1], signal.SIGKILL)
    wait_for_step(process, 70)
    os.kill(list_worker_pids(process)[1], signal.SIGTERM)
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 0, errors
    assert errors.count("Resuming") == 2 and "Saved step" in errors
    run_python(*TORCHRUN, "train.py", *format_flags(**LONG_RUN, dataset=text, out_dir="expected"))
    assert_same_weights("expected", "run")
    assert not Path("run.1").exists()


def test_two_nodes_recover_when_they_count_restarts_differently(text):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"--rdzv-endpoint=127.0.0.1:{listener.getsockname()[1]}"
    node = [*TORCHRUN, address, "--nnodes=2", "--nproc_per_node=1", "--max-restarts=2"]
    nodes = [start_training(*node, **LONG_RUN, dataset=text) for _ in range(2)]
    wait_for_step(nodes[0], 20)
    (blocked_pid,) = list_worker_pids(nodes[0])
    (failing_pid,) = list_worker_pids(nodes[1])
    os.kill(blocked_pid, signal.SIGSTOP)  # as in a collective: it does not see its peer die
    os.kill(failing_pid, signal.SIGKILL)
    time.sleep(8)
    os.kill(blocked_pid, signal.SIGKILL)
    errors = "".join(node.communicate(timeout=200)[1] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], errors
    assert load_file("run/ckpt.pt")["iter"] == 150 and not Path("run.1").exists()


def test_requeued_job_resumes_only_run_of_same_command(text, monkeypatch, capsys):
    run_train(dataset=text)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    for _ in range(2):
        run_train(dataset=text)
        assert "Resuming" in capsys.readouterr().err and not Path("run.1").exists()
    run_train(dataset=text, seed=2)
    assert Path("run.1").exists()


def test_wandb_gets_one_run_from_rank_zero(text):
    run_python(
        *TORCHRUN, "train.py", *format_flags(**TINY, dataset=text, out_dir="run", wandb_log=True)
    )
    run_python("train.py", "--init_from=resume", "--out_dir=run", "--max_iters=8")
    logs = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert len(logs) == 2  # one for each launch
    assert {log.name for log in logs} == {f"run-{load_file('run/ckpt.pt')['run_id']}.wandb"}
    assert all(b"val_loss" in log.read_bytes() for log in logs)


@pytest.mark.parametrize(("learning_rate", "exit_code"), [(1e-3, 0), (1e30, 1)])
def test_wandb_records_a_diverged_run_as_failed(text, learning_rate, exit_code):
    settings = format_flags(**TINY, dataset=text, out_dir="run", learning_rate=learning_rate)
    result = run_python("train.py", *settings, "--wandb_log", check=False)
    assert result.returncode == exit_code
    (log_path,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    exits = [record.exit for record in read_wandb_records(log_path) if record.HasField("exit")]
    assert [record.exit_code for record in exits] == [exit_code]


def read_wandb_records(path):
    """wandb's log is a 7-byte header, then LevelDB's log format in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()
    offset = 7
    payload = b""
    while offset + 7 <= len(data):
        block_remainder = -offset % 2**15
        if block_remainder < 7:
            offset += block_remainder  # padding
        _, length, fragment_type = struct.unpack_from("<IHB", data, offset)
        payload += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if fragment_type in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(payload)
            payload = b""


SLOW_STEP_SCRIPT = """
import time
from pathlib import Path
from nanogqa import configurator, train
from nanogqa.corpus.batches import PREFETCH_BATCH_COUNT, Split
get_train_offsets = Split.get_train_offsets
call_count = 0

def delay_after_first_step(*args):
    global call_count
    call_count += 1
    if call_count > 100 + PREFETCH_BATCH_COUNT:
        Path("slow").touch()
        time.sleep(0.5)
    return get_train_offsets(*args)

Split.get_train_offsets = delay_after_first_step
configurator.run_command(train.main, *train.SETTINGS)
"""


@pytest.mark.parametrize("shard", [False, True])
def test_sigterm_to_torchrun_saves_though_a_step_exceeds_its_shutdown_timeout(text, shard):
    """Step 2 takes 50 s, in 100 micro-batches. torchrun sends SIGKILL 30 s after SIGTERM."""
    Path("slow_step.py").write_text(SLOW_STEP_SCRIPT)
    settings = TINY | {"dataset": text, "n_layer": 1, "gradient_accumulation_steps": 200}
    settings |= {"max_iters": 2}
    arguments = [*TORCHRUN, "slow_step.py", *format_flags(**settings, shard=shard, out_dir="run")]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    process = subprocess.Popen(
        [sys.executable, *arguments], stderr=subprocess.PIPE, text=True, env=env
    )
    while not Path("slow").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    process.terminate()
    errors = process.communicate(timeout=120)[1]
    assert "Saved step 1." in errors and "forcefully" not in errors, errors
    train_with(init_from="resume", out_dir="run")
    run_train(**settings, out_dir="expected")
    assert_same_weights("expected", "run", atol=1e-4)


def test_gloo_connection_error_names_gloo_socket_ifname():
    result = run_python(*TORCHRUN, "train.py", check=False, GLOO_SOCKET_IFNAME="missing0")
    assert result.returncode and "set GLOO_SOCKET_IFNAME" in result.stderr
    assert "GLOO_SOCKET_IFNAME" in (ROOT / "docs/training.md").read_text()


@pytest.mark.parametrize("batch_size", [4, 2**14], ids=["plain loss", "chunked loss"])
def test_default_run_imports_neither_wandb_nor_dynamo(text, batch_size):
    settings = TINY | {"dataset": text, "batch_size": batch_size, "max_iters": 1, "n_layer": 1}
    result = run_python("-X", "importtime", "train.py", *format_flags(**settings))
    assert " wandb\n" not in result.stderr and " torch._dynamo\n" not in result.stderr


def test_installed_wheel_runs_commands_in_empty_directory(text, tmp_path):
    pip = ["-m", "pip", "--quiet"]
    run_python(
        *pip, "wheel", "--no-deps", "--no-build-isolation", "-w", "dist", ROOT, PYTHONPATH=""
    )
    (wheel,) = Path("dist").glob("*.whl")
    top_levels = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in top_levels if not top.endswith(".dist-info")} == {"nanogqa"}
    run_python(*pip, "install", "--no-deps", "--target", "site", wheel, PYTHONPATH="")
    site = {"PYTHONPATH": str(tmp_path / "site")}
    location = run_python(
        "-c", "import nanogqa, inspect; print(inspect.getfile(nanogqa.GPT))", **site
    )
    assert location.stdout.strip() == str(tmp_path / "site/nanogqa/model.py")
    run_python(
        "site/bin/nanogqa",
        "train",
        "mqa_shakespeare",
        *format_flags(**TINY, dataset=text, n_kv_head=2),
        **site,
    )
    assert (
        "with 2 K/V heads"
        in run_python("site/bin/nanogqa", "sample", "--max_new_tokens=9", **site).stdout
    )
    convert = format_flags(
        init_from="out/mqa_shakespeare", n_kv_head=1, fit_iters=2, out_dir="small"
    )
    run_python("site/bin/nanogqa", "train", *convert, **site)
    pair = ["--init_from=small", "--source=out/mqa_shakespeare", "--json"]
    assert '"kl": ' in run_python("site/bin/nanogqa", "compare", *pair, **site).stdout
    run_python("site/bin/nanogqa", "export", "--init_from=small", "--out_dir=hf", **site)
    assert Path("hf/model.safetensors").exists() and list(Path("site/nanogqa").rglob("*.json"))
    assert (
        "fineweb_edu"
        in run_python("site/bin/nanogqa", "prepare", "--dataset=x", check=False, **site).stderr
    )


@pytest.mark.parametrize(("optimizer", "arch"), [("muon", "llama"), ("adamw", "gpt2")])
def test_fsdp_matches_single_process_and_shares_checkpoint_format(text, optimizer, arch):
    settings = TINY | {"dataset": text, "optimizer": optimizer, "arch": arch, "n_kv_head": 1}
    settings |= {"n_layer": 3, "n_hidden": 45, "gradient_accumulation_steps": 3}
    settings |= {"eval_iters": 0, "lr_decay_iters": 12}
    run_train(**settings | {"out_dir": "one", "max_iters": 12})
    run_train(**settings | {"max_iters": 4})
    resume = format_flags(
        init_from="resume", out_dir="run", max_iters=8, shard=True, recompute=True
    )
    run_python(*TORCHRUN, "train.py", *resume)
    train_with(init_from="resume", out_dir="run", max_iters=12)
    assert_same_weights("one", "run", atol=1e-4)
    saved = [load_file(f"{directory}/ckpt.pt")["optimizer"] for directory in ("one", "run")]
    torch.testing.assert_close(*saved, atol=1e-4, rtol=0)


MEASURE_STATE_SCRIPT = """
import os
from torch.optim.optimizer import register_optimizer_step_post_hook
from nanogqa import configurator, train
from nanogqa.training.optimizer import MuonAdamW
from nanogqa.training.sharding import get_local_shard

def record_local_fraction(optimizer, *_):
    if not isinstance(optimizer, MuonAdamW):
        return
    tensors = list(optimizer.state)
    tensors += [tensor for state in optimizer.state.values() for tensor in state.values()]
    local_bytes = sum(get_local_shard(t).untyped_storage().nbytes() for t in tensors)
    print(local_bytes / sum(4 * t.numel() for t in tensors), file=open("fractions", "a"))
    if os.environ["RANK"] == os.environ.get("FAILING_RANK"):
        raise RuntimeError("injected failure")

register_optimizer_step_post_hook(record_local_fraction)
configurator.run_command(train.main, *train.SETTINGS)
"""


def test_fsdp_distillation_halves_state_and_matches_single_process(trained):
    settings = {"init_from": trained, "n_kv_head": 2, "max_iters": 2, "fit_iters": 4}
    settings |= {"device": "cpu", "dtype": "float32"}
    train_with(**settings, out_dir="one")
    Path("measure_state.py").write_text(MEASURE_STATE_SCRIPT)
    run_python(*TORCHRUN, "measure_state.py", *format_flags(**settings, out_dir="two", shard=True))
    assert_same_weights("one", "two", atol=1e-4)
    fractions = list(map(float, Path("fractions").read_text().split()))
    assert len(fractions) == 4 and max(fractions) <= 0.6


def test_error_on_rank_one_ends_job_and_is_printed(text):
    Path("measure_state.py").write_text(MEASURE_STATE_SCRIPT)
    result = run_python(
        *TORCHRUN,
        "measure_state.py",
        *format_flags(**TINY, dataset=text),
        check=False,
        FAILING_RANK="1",
    )
    assert result.returncode and "RuntimeError: injected failure" in result.stderr


def test_process_group_is_not_destroyed_after_error(monkeypatch):
    """Under NCCL, destroying it would wait for the ranks that are still in a collective."""
    destroy_calls = []
    monkeypatch.setattr(
        torch.distributed, "destroy_process_group", lambda: destroy_calls.append(True)
    )
    with pytest.raises(RuntimeError), DistributedContext() as distributed:
        distributed.world_size = 2
        raise RuntimeError
    assert not destroy_calls
    with DistributedContext() as distributed:
        distributed.world_size = 2
    assert destroy_calls


def test_pickled_run_init_excludes_tensors(trained):
    resolved = resolve_init_from({"init_from": "resume"}, str(trained), DistributedContext())
    assert len(pickle.dumps(resolved)) < 5000 < (trained / "ckpt.pt").stat().st_size / 20
