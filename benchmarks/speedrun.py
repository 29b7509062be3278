"""config/speedrun_cpu.py against nanoGPT's CPU recipe, by the wall time of each process."""

import os
import re
import shutil
import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common import evaluate_validation_loss, run_python
from nanogqa import configurator
from nanogqa.training.metrics import read_metrics

SHAPE_FLAGS = ["--block_size=64", "--batch_size=12", "--n_layer=4", "--n_head=4", "--n_embd=128"]
COMMON_FLAGS = [*SHAPE_FLAGS, "--device=cpu", "--compile=False", "--dropout=0.0", "--eval_iters=20"]
# The command in nanoGPT's README.
NANOGPT_COMMAND = [
    "train.py",
    "config/train_shakespeare_char.py",
    *COMMON_FLAGS,
    "--log_interval=1",
]
NANOGPT_COMMAND += ["--max_iters=2000", "--lr_decay_iters=2000"]
TOKENS_PER_STEP = 64 * 12


@dataclass
class SpeedrunBenchmark:
    """python -m benchmarks.speedrun --nanogpt=CHECKOUT --text=tinyshakespeare.txt"""

    nanogpt: str = ""  # the path of a nanoGPT checkout; a copy of it is run
    text: str = ""  # the path of tiny Shakespeare
    seeds: tuple[int, ...] = (1, 2, 3)  # of the nanogqa runs


def compare_training_time(
    checkout: Path, text: Path, run_directory: Path, seeds: tuple[int, ...]
) -> None:
    command = ["train.py", "config/speedrun_cpu.py", "--device=cpu"]
    command += [f"--dataset={text}", f"--out_dir={run_directory}"]
    results = {}
    for seed in seeds:
        seconds, _ = run_python(*command, f"--seed={seed}")
        loss = evaluate_validation_loss(run_directory / "ckpt.pt", text, run_directory)
        results[f"nanogqa, seed {seed}"] = (seconds, loss)
    nanogpt_seconds, _ = run_python(*NANOGPT_COMMAND, cwd=checkout)
    loss = evaluate_validation_loss(checkout / "out-shakespeare-char", text, run_directory)
    results["nanoGPT"] = (nanogpt_seconds, loss)
    for label, (seconds, loss) in results.items():
        speedup = nanogpt_seconds / seconds
        print(f"{label}: {seconds:.1f} s ({speedup:.1f}x), loss {loss:.4f}", flush=True)


def compare_step_time(checkout: Path, text: Path, run_directory: Path) -> None:
    """nanoGPT's architecture with AdamW: the median step over three interleaved short runs."""
    command = ["train.py", f"--dataset={text}", f"--out_dir={run_directory}", *COMMON_FLAGS]
    command += ["--arch=gpt2", "--optimizer=adamw", "--max_iters=80", "--log_interval=1"]
    step_ms: dict[str, list[float]] = defaultdict(list)
    for _ in range(3):
        _, stdout = run_python(*NANOGPT_COMMAND, "--max_iters=80", cwd=checkout)
        step_ms["nanoGPT"] += map(float, re.findall(r"time (.*?)ms", stdout))
        for n_kv_head in (4, 2, 1):
            for dtype_flags in ([], ["--dtype=float32"]):
                flags = [f"--n_kv_head={n_kv_head}", *dtype_flags]
                run_python(*command, *flags)
                step_ms[" ".join(["nanogqa", *flags])] += [
                    1000 * TOKENS_PER_STEP / record["tokens_per_s"]
                    for record in read_metrics(run_directory)
                    if "loss" in record
                ]
    for label, times in step_ms.items():
        print(f"{label}: {statistics.median(times):.1f} ms per step")


def main(overrides: configurator.Settings) -> None:
    config = SpeedrunBenchmark(**overrides)
    if not (config.nanogpt and config.text):
        raise ValueError("speedrun needs --nanogpt=CHECKOUT and --text=FILE")
    text = Path(config.text).resolve()
    with tempfile.TemporaryDirectory() as directory:
        checkout = Path(directory, "nanoGPT")
        run_directory = Path(directory, "out")
        os.environ["NANOGQA_CACHE"] = directory  # so that the first run's time includes tokenizing
        shutil.copytree(config.nanogpt, checkout)
        shutil.copyfile(text, checkout / "data/shakespeare_char/input.txt")
        run_python("data/shakespeare_char/prepare.py", cwd=checkout)
        compare_training_time(checkout, text, run_directory, config.seeds)
        compare_step_time(checkout, text, run_directory)


if __name__ == "__main__":
    configurator.run_command(main, SpeedrunBenchmark)
