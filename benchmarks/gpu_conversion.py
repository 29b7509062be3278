"""The conversion jobs of benchmarks.gpu: SmolLM2-1.7B's shape, with random weights, to 8 heads."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu_training import Result, write_random_tokens
from benchmarks.shapes import SHAPES
from nanogqa.configurator import ROOT
from nanogqa.formats.checkpoint import Checkpoint, save_checkpoint
from nanogqa.model import GPT, GPTConfig
from nanogqa.tokenizer import Tokenizer, load_nanogpt_spec

SHAPE = "smollm2-1.7b"
DISTILL_TOKENS = 10**8  # it sets the size of a step. The run is stopped after STEP_COUNT
STEP_COUNT = 8


def write_random_source(directory: Path, config: GPTConfig) -> Path:
    """A bfloat16 checkpoint, beside random tokens in its character vocabulary."""
    write_random_tokens(directory, config.vocab_size)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = GPT(config)
    for parameter in model.h.parameters():
        if parameter.dim() == 2:  # a new model's output projections are zero
            torch.nn.init.normal_(parameter, std=0.02)
    tokenizer = Tokenizer(load_nanogpt_spec(directory / "meta.pkl"))
    path = directory / "source.pt"
    save_checkpoint(Checkpoint(config, model.bfloat16().state_dict(), tokenizer), path)
    del model
    torch.cuda.empty_cache()
    return path


def start_conversion(directory: Path, config: GPTConfig, *flags: str) -> subprocess.Popen[str]:
    source = write_random_source(directory, config)
    flags += f"--init_from={source}", f"--n_kv_head={config.n_head // 4}"
    command = [sys.executable, "train.py", *flags, f"--out_dir={directory}/run"]
    return subprocess.Popen(command, cwd=ROOT, stdout=sys.stderr, text=True)


def time_fit(config: GPTConfig) -> Result:
    """The whole command, which also generates the calibration text and evaluates the result."""
    with tempfile.TemporaryDirectory() as name:
        process = start_conversion(Path(name), config, "--distill_tokens=0")
        start_time = time.perf_counter()
        if process.wait():
            raise OSError("train.py failed")
        return {"seconds": time.perf_counter() - start_time}


def read_rates(path: Path) -> list[float]:
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [record["tokens_per_s"] for record in map(json.loads, lines) if "loss" in record]


def time_distillation(config: GPTConfig, *flags: str) -> Result:
    """The median of the run's own reports, in the second half of its first STEP_COUNT steps."""
    with tempfile.TemporaryDirectory() as name:
        flags += "--pool=mean", f"--dataset={name}", f"--distill_tokens={DISTILL_TOKENS}"
        flags += "--log_interval=1", "--eval_iters=1"
        metrics_path = Path(name, "run/metrics.jsonl")
        with start_conversion(Path(name), config, *flags) as process:
            while len(read_rates(metrics_path)) < STEP_COUNT:
                if process.poll() is not None:
                    raise OSError("train.py failed")
                time.sleep(0.5)
            process.kill()
        return {"tokens_per_s": statistics.median(read_rates(metrics_path)[STEP_COUNT // 2 :])}


def list_jobs() -> dict[str, Callable[[], Result]]:
    return {
        f"convert {SHAPE} fit": partial(time_fit, SHAPES[SHAPE]),
        f"convert {SHAPE} distill": partial(time_distillation, SHAPES[SHAPE]),
    }
