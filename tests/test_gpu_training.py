"""Training on a GPU: the CUDA graph, cuDNN's attention, the chunked loss and NCCL."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TINY, format_flags, load_file, run_train, train_with
from torch.nn import functional as F

from nanogqa.training import chunked_loss, plan
from nanogqa.training.metrics import read_losses

pytestmark = pytest.mark.gpu
SETTINGS = TINY | {"device": "cuda", "n_embd": 128, "n_kv_head": 2, "block_size": 64}
SETTINGS |= {"max_iters": 20, "lr_decay_iters": 20, "log_interval": 1}
WARNING = "Training without a CUDA graph"


def assert_same_losses(tolerance):
    expected = read_losses(Path("expected"), "loss")
    assert expected[20] < 0.8 * expected[1]
    assert read_losses(Path("run"), "loss") == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"dropout": 0.3}, 0.005),
        ({"optimizer": "adamw", "arch": "gpt2", "bias": True}, 0.005),
        ({"dtype": "bfloat16", "dropout": 0.3, "gradient_accumulation_steps": 2}, 0.03),
        ({"dtype": "bfloat16", "dropout": 0.3, "compile": True}, 0.03),
    ],
    ids=str,
)
def test_graph_trains_and_resumes_as_the_eager_step(text, settings, tolerance, monkeypatch, capsys):
    settings = SETTINGS | {"dataset": text} | settings
    run_train(**settings | {"max_iters": 8})
    train_with(init_from="resume", out_dir="run", max_iters=20)
    stderr = capsys.readouterr().err
    assert stderr.count("as a CUDA graph") == 2 and WARNING not in stderr, stderr
    monkeypatch.setattr(plan, "MAX_GRAPH_FLOPS", 0)
    monkeypatch.setattr(plan, "should_use_cudnn", lambda *args: False)  # it has other dropout masks
    run_train(**settings, out_dir="expected")
    assert_same_losses(tolerance)


def silu_with_host_read(x, silu=F.silu):
    return silu(x) if x.isfinite().all() else x


def silu_that_invalidates_capture(x, silu=F.silu):
    if torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream().synchronize()
    return silu(x)


@pytest.mark.parametrize("edit", [silu_with_host_read, silu_that_invalidates_capture])
def test_failed_capture_trains_eagerly_with_dropout(text, edit, monkeypatch, capsys):
    monkeypatch.setattr(F, "silu", edit)
    run_train(**SETTINGS, dataset=text, dropout=0.3)
    assert capsys.readouterr().err.count(WARNING) == 1
    monkeypatch.setattr(plan, "MAX_GRAPH_FLOPS", 0)
    run_train(**SETTINGS, dataset=text, dropout=0.3, out_dir="expected")
    assert_same_losses(0.005)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("max_graph_flops", [0, plan.MAX_GRAPH_FLOPS], ids=["large", "small"])
def test_chunked_loss_with_the_steps_attention_kernel(text, dtype, max_graph_flops, monkeypatch):
    """On Hopper, a step without a graph uses cuDNN."""
    settings = SETTINGS | {"dataset": text, "dtype": dtype}
    with monkeypatch.context() as patch:
        patch.setattr(plan, "MAX_GRAPH_FLOPS", 0)
        patch.setattr(plan, "should_use_cudnn", lambda *args: False)
        run_train(**settings, out_dir="expected")
    monkeypatch.setattr(plan, "MAX_GRAPH_FLOPS", max_graph_flops)
    monkeypatch.setitem(chunked_loss.MAX_CHUNK_LOGITS, "cuda", 0)
    run_train(**settings)
    assert_same_losses(0.05)


def run_two_nodes(**settings):
    """NCCL refuses two ranks on one GPU, unless NCCL_HOSTID makes them two hosts."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc_per_node=1"]
    torchrun += ["--master_addr=127.0.0.1", f"--master_port={port}"]
    environment = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    nodes = [
        subprocess.Popen(
            [*torchrun, f"--node_rank={rank}", ROOT / "train.py", *format_flags(**settings)],
            env=environment | {"NCCL_HOSTID": f"node{rank}"},
        )
        for rank in range(2)
    ]
    try:
        assert [node.wait(timeout=240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.005), ("bfloat16", 0.05)])
@pytest.mark.parametrize("shard", [False, True], ids=["ddp", "fsdp"])
def test_two_ranks_over_nccl_match_one_process(text, shard, dtype, tolerance):
    settings = SETTINGS | {"dataset": text, "dtype": dtype, "gradient_accumulation_steps": 4}
    run_train(**settings, out_dir="expected")
    run_two_nodes(**settings, shard=shard, backend="nccl", eval_interval=5, out_dir="run")
    assert_same_losses(tolerance)
    expected = load_file("expected/ckpt.pt")["val_loss"]
    assert load_file("run/ckpt.pt")["val_loss"] == pytest.approx(expected, abs=tolerance)
