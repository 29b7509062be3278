"""Kill a run with SIGKILL at random times, and compare its weights with an uninterrupted run's."""

import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.common import run_python
from nanogqa import configurator
from nanogqa.formats.sources import load_checkpoint


@dataclass
class KillsBenchmark:
    """python -m benchmarks.kills"""

    kills: int = 20  # the number of SIGKILLs
    seed: int = 0  # of their random delays


def main(overrides: configurator.Settings) -> None:
    config = KillsBenchmark(**overrides)
    rng = random.Random(config.seed)
    # eval_interval=2 saves often, so that many kills interrupt a save.
    command = ["train.py", "config/speedrun_cpu.py", "--dataset=shakespeare", "--device=cpu"]
    command += ["--dropout=0.1", f"--max_iters={30 * config.kills}"]
    command += ["--eval_interval=2", "--eval_iters=1"]
    with tempfile.TemporaryDirectory() as directory:
        reference_run = Path(directory, "reference")
        killed_run = Path(directory, "killed")
        checkpoint_path = killed_run / "ckpt.pt"
        startup_seconds, _ = run_python(*command, "--max_iters=0", f"--out_dir={reference_run}")
        total_seconds, _ = run_python(*command, f"--out_dir={reference_run}")
        max_delay = (total_seconds - startup_seconds) / config.kills
        resumed_steps = []
        for _ in range(config.kills):
            init_from = "resume" if checkpoint_path.exists() else "scratch"
            args = [sys.executable, *command, f"--init_from={init_from}", f"--out_dir={killed_run}"]
            with subprocess.Popen(
                args, cwd=configurator.ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            ) as process:
                assert process.stdout and process.stdout.readline(), "the run did not start"
                time.sleep(rng.uniform(0, max_delay))
                process.kill()
            resumed_steps.append(
                load_checkpoint(checkpoint_path).iter if checkpoint_path.exists() else 0
            )
        run_python("train.py", "--init_from=resume", f"--out_dir={killed_run}")
        for name in ("ckpt.pt", "best.pt"):
            actual = load_checkpoint(killed_run / name).weights
            expected = load_checkpoint(reference_run / name).weights
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        print(f"Bit-identical after {config.kills} kills, resumed from steps {resumed_steps}")


if __name__ == "__main__":
    configurator.run_command(main, KillsBenchmark)
