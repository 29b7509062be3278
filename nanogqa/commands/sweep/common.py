"""Shared by both sweeps: the config, running train.py and the decode speed measurement."""

import json
import sys
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from nanogqa import train
from nanogqa.configurator import Settings
from nanogqa.conversion.pooling import Pool
from nanogqa.formats.sources import CONVERSION_MARKER
from nanogqa.inference.fast_model import FastGPT
from nanogqa.model import Sampler
from nanogqa.utils.console import log_message
from nanogqa.utils.files import write_report

DIVERGENCE_MARKER = "diverged.json"  # in a run's directory, so that a rerun skips that run
TIMED_STEPS = 64
TIMING_NOTICE = "Measuring decode speed. Other load on this machine will affect the result."


@dataclass
class SweepConfig:
    """Measure each n_kv_head: sweep PRESET, or sweep --init_from=MODEL. Takes train's flags too."""

    heads: tuple[int, ...] = ()  # the values of n_kv_head, as 8,2,1; empty: all divisors
    vary: str = ""  # a second key of train.py, whose best value is chosen for each n_kv_head
    values: tuple[str, ...] = ()  # that key's values, as 1e-3,3e-3,1e-2
    pools: tuple[Pool, ...] = ("fit", "mean", "first", "random")  # from scratch; --pools= for none
    seeds: int = 3  # from scratch: the number of seeds, counting up from --seed
    match_parameters: bool = False  # from scratch: widen the MLP to keep MHA's parameters
    tolerance: float = 0.02  # the added loss, in nats per token, that a recommendation may cost
    decode_batch: int = 32  # the batch size of the decode speed measurement
    decode_context: int = 1024  # its context length, in tokens

    def __post_init__(self) -> None:
        if 0 in (self.seeds, self.decode_batch, self.decode_context, *self.heads):
            raise ValueError("seeds, heads, decode_batch and decode_context must be at least 1")
        self.vary = self.vary.replace("-", "_")
        self.values = tuple(filter(None, map(str.strip, ",".join(self.values).split(","))))
        if bool(self.vary) != bool(self.values):
            raise ValueError("give both vary and values: --vary=learning_rate --values=1e-3,3e-3")

    def format_workload(self) -> str:
        return f"batch size {self.decode_batch}, {self.decode_context:,} tokens"


def has_divergence_marker(directory: Path) -> bool:
    return (directory / DIVERGENCE_MARKER).exists()


def is_divergence_error(error: ValueError) -> bool:
    return str(error).startswith("training diverged")  # see training.check_finite


def run_or_resume(settings: Settings) -> None:
    """An unfinished conversion resumes from its original settings, to log its pooled loss."""
    directory = Path(settings["out_dir"])
    if (directory / "ckpt.pt").exists() and not (directory / CONVERSION_MARKER).exists():
        settings = {"init_from": "resume", "out_dir": settings["out_dir"]}
    try:
        with redirect_stdout(sys.stderr):
            train.main(settings)
    except ValueError as error:
        if not is_divergence_error(error):
            raise
        write_report(directory / DIVERGENCE_MARKER, json.dumps({"error": str(error)}).encode())
        log_message(f"{directory} diverged. The sweep continues.")


def measure_decoding(
    model: FastGPT, batch_size: int, context: int, step_count: int = TIMED_STEPS
) -> dict[str, float]:
    """Decode speed and allocated cache bytes. One prompt is prefilled, and copied to each row."""
    length = context + step_count
    cache = model.new_cache(batch_size, length)
    for _ in range(2):  # the first pass is a warmup that loads the kernels
        stream = model.stream([[0] * context] * batch_size, step_count, Sampler(0.8, 200), cache)
        times = [time.perf_counter() for _ in stream]
    return {
        "kv_cache_bytes": cache.nbytes,
        "kv_bytes_per_token": cache.nbytes // (batch_size * length),
        "decode_tokens_per_s": batch_size * (step_count - 1) / (times[-1] - times[0]),
    }
