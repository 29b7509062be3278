"""The peak memory of train.py for one distillation step of 8,192 tokens, with 152,000 ids.

The process loads the run, takes the step, evaluates and saves. A CPU takes one sequence at a time
at this vocabulary size, so block_size is the number of tokens in a micro-batch.
"""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.common import run_python
from nanogqa import configurator
from nanogqa.utils.console import format_bytes

VOCAB_SIZE = 152_000
STEP_TOKEN_COUNT = 8192
# Run with the checkout as the working directory, so that its own package is imported.
MEASURE_SCRIPT = """
import atexit, re, runpy, sys
del sys.argv[0]
atexit.register(lambda: print(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@dataclass
class DistillMemoryBenchmark:
    """python -m benchmarks.distill_memory"""

    baseline: str | None = None  # a checkout of another nanogqa
    block_size: int = 1024  # the tokens in a micro-batch
    n_embd: int = 64  # of the student and the teacher, which have 2 layers


def create_run(cfg: DistillMemoryBenchmark, checkout: Path, directory: Path) -> Path:
    """An untrained run whose teacher is its own copy, which spares a conversion."""
    text = "".join(chr(0x10000 + index) for index in range(VOCAB_SIZE))
    (directory / "input.txt").write_text(text, encoding="utf-8")
    run = directory / "initial"
    settings = {
        "dataset": directory / "input.txt",
        "out_dir": run,
        "n_layer": 2,
        "n_embd": cfg.n_embd,
        "block_size": cfg.block_size,
        "batch_size": 1,
        "gradient_accumulation_steps": STEP_TOKEN_COUNT // cfg.block_size,
        "distill": 0.5,
        "max_iters": 0,
        "eval_iters": 1,
        "device": "cpu",
    }
    run_python("train.py", *(f"--{key}={value}" for key, value in settings.items()), cwd=checkout)
    data = torch.load(run / "ckpt.pt")
    data["teacher"] = {key: value for key, value in data.items() if key != "optimizer"}
    (run / "ckpt.pt").unlink()  # it is a hard link to best.pt
    torch.save(data, run / "ckpt.pt")
    return run


def main(overrides: configurator.Settings) -> None:
    cfg = DistillMemoryBenchmark(**overrides)
    checkouts = {"baseline": Path(cfg.baseline)} if cfg.baseline else {}
    checkouts["nanogqa"] = configurator.ROOT
    with tempfile.TemporaryDirectory() as directory:
        initial_run = create_run(cfg, next(iter(checkouts.values())), Path(directory))
        for name, checkout in checkouts.items():
            run = shutil.copytree(initial_run, Path(directory, name))
            flags = "--init_from=resume", f"--out_dir={run}", "--max_iters=1"
            seconds, stdout = run_python("-c", MEASURE_SCRIPT, "train.py", *flags, cwd=checkout)
            *_, loss_line, peak_kib = stdout.splitlines()
            peak = format_bytes(1024 * int(peak_kib))
            print(f"{name}: peak RSS {peak}, {seconds:.0f} s, {loss_line}", flush=True)


if __name__ == "__main__":
    configurator.run_command(main, DistillMemoryBenchmark)
