"""The training jobs of benchmarks.gpu: train.py in a new process, on random tokens."""

import json
import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from nanogqa.configurator import ROOT

Result = dict[str, float | str]
SHAKESPEARE_VOCAB_SIZE = 65
GPT2_VOCAB_SIZE = 50257
TOKEN_COUNT = 2**22
# Both 124M models take nanoGPT's step, so that each runs its optimizer equally often.
TOKENS_PER_STEP = 480 * 1024
LARGE_STEP_FLAGS = [
    "--batch_size=30",
    "--gradient_accumulation_steps=16",
    "--block_size=1024",
    "--max_iters=12",
    "--log_interval=1",
    "--eval_iters=1",
    "--compile=True",
]


def write_random_tokens(directory: Path, vocab_size: int) -> None:
    """In nanoGPT's format. A character vocabulary of any size needs no tokenizer download."""
    generator = np.random.default_rng(0)
    for name in ("train.bin", "val.bin"):
        generator.integers(vocab_size, size=TOKEN_COUNT, dtype=np.uint16).tofile(directory / name)
    characters = {index: chr(48 + index) for index in range(vocab_size)}
    ids = {character: index for index, character in characters.items()}
    metadata = {"vocab_size": vocab_size, "itos": characters, "stoi": ids}
    (directory / "meta.pkl").write_bytes(pickle.dumps(metadata))


def run_training(checkout: Path | str, directory: Path, *args: str) -> str:
    """Train on the tokens in `directory`, into directory/run. Returns stdout and stderr."""
    process = subprocess.run(
        [sys.executable, "train.py", *args, f"--dataset={directory}", f"--out_dir={directory}/run"],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(Path(checkout).resolve())},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if process.returncode:
        raise OSError(f"train.py failed in {checkout}:\n{process.stdout[-1000:]}")
    return process.stdout


def time_preset(checkout: Path | str, vocab_size: int, step_tokens: int, *args: str) -> Result:
    """The median of the run's own reports in its second half. It fails if a fast path fell back."""
    with tempfile.TemporaryDirectory() as name:
        write_random_tokens(Path(name), vocab_size)
        output = run_training(checkout, Path(name), *args)
        lines = Path(name, "run/metrics.jsonl").read_text().splitlines()
    warnings = re.findall(r"(?:Training without a CUDA graph|Running uncompiled).*", output)
    if warnings:
        raise RuntimeError(warnings[0])
    rates = [record["tokens_per_s"] for record in map(json.loads, lines) if "loss" in record]
    tokens_per_s = statistics.median(rates[len(rates) // 2 :])
    return {"tokens_per_s": tokens_per_s, "steps_per_s": tokens_per_s / step_tokens}


def time_shakespeare(checkout: Path | str, *args: str) -> Result:
    flags = "--batch_size=16", "--block_size=128", "--max_iters=400", *args
    preset = "config/gqa8_shakespeare.py"
    return time_preset(checkout, SHAKESPEARE_VOCAB_SIZE, 16 * 128, preset, *flags)


def time_nanogpt(checkout: str, *args: str) -> Result:
    """Its default model is GPT-2's, for which it pads the vocabulary to a multiple of 64."""
    with tempfile.TemporaryDirectory() as name:
        write_random_tokens(Path(name), 50304)
        output = run_training(checkout, Path(name), *LARGE_STEP_FLAGS, *args)
    milliseconds = [float(text) for text in re.findall(r"time ([\d.]+)ms", output)]
    steps_per_s = 1000 / statistics.median(milliseconds[len(milliseconds) // 2 :])
    return {"tokens_per_s": TOKENS_PER_STEP * steps_per_s, "steps_per_s": steps_per_s}


def list_jobs(baseline: str | None, nanogpt: str | None) -> dict[str, Callable[[], Result]]:
    jobs: dict[str, Callable[[], Result]] = {}
    jobs["train gqa8_shakespeare"] = partial(time_shakespeare, ROOT)
    if baseline:
        jobs["train gqa8_shakespeare baseline"] = partial(time_shakespeare, baseline)
    arguments = "config/gqa_124m.py", *LARGE_STEP_FLAGS
    jobs["train gqa_124m"] = partial(
        time_preset, ROOT, GPT2_VOCAB_SIZE, TOKENS_PER_STEP, *arguments
    )
    if nanogpt:
        jobs["train gqa_124m nanoGPT"] = partial(time_nanogpt, nanogpt)
    return jobs
