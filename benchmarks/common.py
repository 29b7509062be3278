"""Helpers for the benchmarks, which need Linux."""

import re
import subprocess
import sys
import time
from pathlib import Path

from nanogqa.configurator import ROOT

PEAK_MEMORY_WRAPPER = """
import atexit, runpy, sys
from benchmarks.common import get_peak_memory
del sys.argv[0]
atexit.register(lambda: print(get_peak_memory()))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def get_peak_memory() -> int:
    """This process's peak RSS in bytes. Unlike getrusage's value, it excludes the parent's."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def run_python(*args: object, cwd: Path = ROOT) -> tuple[float, str]:
    """Run Python with `args`. Returns the process's wall time in seconds, and its stdout."""
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, *map(str, args)], cwd=cwd, capture_output=True, text=True
    )
    if process.returncode:
        raise OSError(f"{' '.join(map(str, args))} failed:\n{process.stderr[-2000:]}")
    return time.perf_counter() - start, process.stdout


def run_script_with_memory(*args: object) -> tuple[float, int, list[str]]:
    """Returns the script's wall time in seconds, peak RSS in bytes and stdout lines."""
    seconds, stdout = run_python("-c", PEAK_MEMORY_WRAPPER, *args)
    *lines, peak = stdout.splitlines()
    return seconds, int(peak), lines


def evaluate_validation_loss(
    source: object, text: object, output_directory: object, *args: object
) -> float:
    """On the whole validation split of `text`, in float32 on a CPU."""
    flags = [f"--init_from={source}", f"--dataset={text}", f"--out_dir={output_directory}", *args]
    return float(run_python("train.py", *flags, "--eval_only", "--eval_iters=0")[1].split()[-1])
