"""The validation loss of the current recipe on 70% of the tokens, beside release 0.2.0's on all.

Each run is train.py in a process with one thread. A finished run in `out_dir` is reused.
"""

import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common import run_python
from nanogqa import configurator
from nanogqa.training.metrics import read_losses

RELEASED_RECIPE = "--learning_rate=3e-3 --muon_lr=0.02 --muon_momentum=0.9 --embedding_lr_scale=1"
RELEASED_PRESET = f"{RELEASED_RECIPE} --learning_rate=0.01 --muon_momentum=0.8"  # tuned for its job
# With this warmup, the same steps take 70% of the tokens.
CURRENT_RECIPE = "--batch_warmup=0.48 --qk_norm=True"


@dataclass
class RecipeBenchmark:
    """python -m benchmarks.recipe --code=FILE"""

    code: str = ""  # a text file of over 2 MB, to train on with GPT-2's tokenizer
    out_dir: str = "out/recipe"
    seeds: tuple[int, ...] = (1, 2, 3)
    jobs: int = 2  # runs at a time


@dataclass(frozen=True)
class Task:
    name: str
    flags: str
    step_count: int
    released_flags: str = RELEASED_RECIPE


def list_tasks(code_path: Path) -> list[Task]:
    plays = "--dataset=shakespeare --batch_size=16 --eval_iters=20"
    code = f"--dataset={code_path} --tokenizer=gpt2 --batch_size=8 --eval_iters=16"
    large = "--n_layer=3 --n_head=16 --n_kv_head=8 --n_embd=192"
    return [
        Task("plays-2x128", f"{plays} --n_layer=2 --n_head=4 --n_kv_head=2 --n_embd=128", 500),
        Task("code-2x64", f"{code} --n_layer=2 --n_head=2 --n_kv_head=1 --n_embd=64", 300),
        Task("plays-3x192", f"{plays} {large}", 800, RELEASED_PRESET),
        Task("code-3x128", f"{code} --n_layer=3 --n_head=4 --n_kv_head=2 --n_embd=128", 400),
    ]


def train_once(task: Task, is_released: bool, seed: int, out_dir: Path) -> float:
    directory = out_dir / f"{task.name}-{'released' if is_released else 'current'}-{seed}"
    recipe = task.released_flags if is_released else CURRENT_RECIPE
    flags = f"{task.flags} {recipe} --seed={seed}"
    flags += f" --max_iters={task.step_count} --eval_interval={task.step_count} --compile=False"
    if not directory.exists() or task.step_count not in read_losses(directory, "val_loss"):
        run_python("train.py", *flags.split(), f"--out_dir={directory}")
    return read_losses(directory, "val_loss")[task.step_count]


def main(overrides: configurator.Settings) -> None:
    config = RecipeBenchmark(**overrides)
    if not config.code:
        raise ValueError("recipe needs --code=FILE")
    os.environ["OMP_NUM_THREADS"] = "1"
    out_dir = Path(config.out_dir).resolve()
    with ThreadPoolExecutor(config.jobs) as pool:
        futures = {
            (task, is_released): [
                pool.submit(train_once, task, is_released, seed, out_dir) for seed in config.seeds
            ]
            for task in list_tasks(Path(config.code).resolve())
            for is_released in (True, False)
        }
        for (task, is_released), runs in futures.items():
            losses = [run.result() for run in runs]
            label = "0.2.0, 100% of the tokens" if is_released else "current, 70%"
            seed_losses = ", ".join(f"{loss:.4f}" for loss in losses)
            print(
                f"{task.name}, {label}: {statistics.mean(losses):.4f} ({seed_losses})", flush=True
            )


if __name__ == "__main__":
    configurator.run_command(main, RecipeBenchmark)
