"""Time decoding and training on one CUDA GPU, beside the peers, and write JSON.

It needs no network and no data. Decoding jobs compile side by side. All jobs are then timed one at
a time. A job that fails is recorded with its error.
"""

import gc
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks import baselines, gpu_conversion, gpu_training
from benchmarks.shapes import SHAPES
from nanogqa import configurator, sample
from nanogqa.utils import hardware

HEADLINE_SHAPE = "llama-3.2-1b"
HEADLINE_WORKLOADS = [(1, 256), (1, 4096), (32, 4096)]  # batch size, final context length
KV_HEAD_COUNTS = [1, 2, 4, 8, 16, 32]
STEP_COUNT = 128
REPEAT_COUNT = 3
Result = dict[str, float | str]


@dataclass
class GPUBenchmark:
    """python -m benchmarks.gpu"""

    out: str = "gpu.json"  # rewritten after each job. The plot is written beside it, as .png
    only: tuple[str, ...] = ("",)  # run only the jobs with this in their name; may be repeated
    gpt_fast: str | None = None  # a checkout of gpt-fast at c9f683e, before FlexAttention
    baseline: str | None = None  # a checkout of another nanogqa, to compare on Shakespeare
    nanogpt: str | None = None  # a checkout of nanoGPT, to compare with training gqa_124m
    run: str | None = None  # a run directory, for plain `python sample.py`; auto: an untrained one


@dataclass(frozen=True)
class SampleJob:
    shape: str
    batch_size: int
    length: int
    flags: dict[str, str | int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        flags = "".join(f" --{key}={value}" for key, value in self.flags.items())
        return f"{self.shape} {self.batch_size}x{self.length}{flags}"

    @property
    def settings(self) -> configurator.Settings:
        request = {"num_samples": self.batch_size, "context": self.length - STEP_COUNT}
        common = {"init_from": "scratch", "max_new_tokens": STEP_COUNT}
        return asdict(SHAPES[self.shape]) | common | request | self.flags


def list_sample_jobs() -> list[SampleJob]:
    variants: list[dict[str, str | int]] = [
        {},
        {"weights": "int8"},
        {"engine": "torch"},
        {"engine": "torch", "attention": "sdpa"},
    ]
    jobs = [
        SampleJob(HEADLINE_SHAPE, *workload, flags)
        for flags in variants
        for workload in HEADLINE_WORKLOADS
    ]
    jobs.append(SampleJob(HEADLINE_SHAPE, 32, 4096, {"cache": "int8"}))
    jobs += [SampleJob(HEADLINE_SHAPE, *workload) for workload in ((8, 1024), (128, 1024))]
    for shape in sorted(SHAPES.keys() - {HEADLINE_SHAPE}):
        jobs += [SampleJob(shape, *workload) for workload in HEADLINE_WORKLOADS]
    for n_kv_head in KV_HEAD_COUNTS:
        flags: dict[str, str | int] = {"n_kv_head": n_kv_head}
        jobs += [SampleJob(HEADLINE_SHAPE, size, 4096, flags) for size in (1, 32)]
    return jobs


def time_sample(settings: configurator.Settings, repeat_count: int) -> Result:
    """The median of sample.py's own reports, with its default sampling."""
    cfg = configurator.build_config(sample.SampleConfig, settings)
    model, tokenizer = sample.load_model(cfg, settings)
    reports = [sample.generate_samples(cfg, model, tokenizer, False) for _ in range(repeat_count)]
    keys = "decode_tokens_per_s", "bandwidth_share", "prefill_tokens_per_s", "kv_cache_bytes"
    result: Result = {key: statistics.median(vars(r)[key] for r in reports) for key in keys}
    return result | {"engine": reports[-1].engine}


def fill_triton_cache(job: SampleJob) -> None:
    time_sample(job.settings | {"n_layer": 2}, repeat_count=1)


@cache
def create_peer(name: str, gpt_fast_checkout: str | None) -> baselines.DecodeRunner:
    config = SHAPES[HEADLINE_SHAPE]
    if name == "transformers":
        return baselines.create_transformers_on_gpu(config)
    return baselines.create_gpt_fast(config, str(gpt_fast_checkout), "cuda")


@torch.no_grad()
def time_peer(name: str, gpt_fast_checkout: str | None, batch_size: int, length: int) -> Result:
    """Greedy tokens/sec over the last three quarters of the steps, in a process of its own."""
    device = torch.device("cuda")
    workload = baselines.Workload(batch_size, length - STEP_COUNT, False, STEP_COUNT)
    steps = create_peer(name, gpt_fast_checkout)(workload)
    for _ in range(1 + STEP_COUNT // 4):
        next(steps)
    start_time = hardware.get_synchronized_time(device)
    token_count = batch_size * sum(1 for _ in steps)
    seconds = hardware.get_synchronized_time(device) - start_time
    return {"decode_tokens_per_s": token_count / seconds}


def call_in_process(process: ProcessPoolExecutor, function: Callable[[], Result]) -> Result:
    with process:  # it then exits, and frees its GPU memory
        return process.submit(function).result()


def run_script(checkout: Path | str, *args: str) -> str:
    environment = os.environ | {"PYTHONPATH": str(Path(checkout).resolve())}
    return subprocess.check_output(
        [sys.executable, *args], cwd=checkout, env=environment, text=True
    )


def time_command(checkout: Path | str, *flags: str) -> Result:
    """sample.py in a new process. Its warm-up ends after the first tokens."""
    report = json.loads(run_script(checkout, "sample.py", "--json", *flags))
    return {key: report[key] for key in ("decode_tokens_per_s", "prefill_tokens_per_s", "warmup_s")}


def create_untrained_run(directory: Path) -> str:
    """A run with the Shakespeare preset's shape and vocabulary size."""
    (directory / "input.txt").write_text("".join(map(chr, [10, *range(48, 112)])) * 1000)
    flags = f"--dataset={directory / 'input.txt'}", f"--out_dir={directory / 'run'}"
    run_script(configurator.ROOT, "train.py", "gqa8_shakespeare", "--max_iters=0", *flags)
    return str(directory / "run")


def compile_jobs(cfg: GPUBenchmark, stack: ExitStack) -> Iterator[tuple[str, Callable[[], Result]]]:
    """Yield each selected job's name and timing function, once all of them have compiled."""

    def is_selected(name: str) -> bool:
        return any(part in name for part in cfg.only)

    def create_pool(process_count: int) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn"))

    peer_jobs = {}
    first_calls = []
    for peer in ["transformers", "gpt-fast"][: 2 if cfg.gpt_fast else 1]:
        for batch_size, length in HEADLINE_WORKLOADS:
            name = f"{HEADLINE_SHAPE} {batch_size}x{length} {peer}"
            if is_selected(name):
                process = stack.enter_context(create_pool(1))
                function = partial(time_peer, peer, cfg.gpt_fast, batch_size, length)
                first_calls.append(process.submit(function))
                peer_jobs[name] = partial(call_in_process, process, function)

    sample_jobs = [job for job in list_sample_jobs() if is_selected(job.name)]
    run = cfg.run and str(Path(cfg.run).resolve())
    with create_pool(8) as pool:
        for job in sample_jobs:
            pool.submit(fill_triton_cache, job)  # an error recurs when the job is timed
        if is_selected("shakespeare"):
            run = run or create_untrained_run(
                Path(stack.enter_context(tempfile.TemporaryDirectory()))
            )
            pool.submit(time_command, configurator.ROOT, f"--out_dir={run}")
    wait(first_calls)

    yield from peer_jobs.items()
    for job in sample_jobs:
        yield job.name, partial(time_sample, job.settings, REPEAT_COUNT)
    if is_selected("start-up"):
        settings = SampleJob(HEADLINE_SHAPE, 1, 256).settings
        flags = [f"--{key}={value}" for key, value in settings.items()]
        yield "start-up", partial(time_command, configurator.ROOT, *flags)
    if is_selected("shakespeare"):
        yield "shakespeare", partial(time_command, configurator.ROOT, f"--out_dir={run}")
        if cfg.baseline:
            yield "shakespeare baseline", partial(time_command, cfg.baseline, f"--out_dir={run}")
    script_jobs = gpu_training.list_jobs(cfg.baseline, cfg.nanogpt)
    if any(part.startswith("convert") for part in cfg.only):  # each takes minutes
        script_jobs |= gpu_conversion.list_jobs()
    for name, time_job in script_jobs.items():
        if is_selected(name):
            yield name, time_job


def plot_kv_heads(results: dict[str, Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    figure.suptitle(f"Llama-3.2-1B's shape, 4,096 tokens, bfloat16, {results['machine']['gpu']}")
    for axes, batch_size in zip(figure.subplots(1, 2), (1, 32), strict=True):
        jobs = [
            SampleJob(HEADLINE_SHAPE, batch_size, 4096, {"n_kv_head": n}) for n in KV_HEAD_COUNTS
        ]
        rates = [float(results.get(job.name, {}).get("decode_tokens_per_s", 0)) for job in jobs]
        axes.bar_label(axes.bar(list(map(str, KV_HEAD_COUNTS)), rates), fmt="{:,.0f}", fontsize=8)
        axes.set(
            title=f"Batch size {batch_size}", xlabel="n_kv_head (32 is MHA)", ylabel="tokens/sec"
        )
        axes.margins(y=0.1)
    figure.savefig(path, dpi=120)


def main(overrides: configurator.Settings) -> None:
    cfg = GPUBenchmark(**overrides)
    device = hardware.select_device("cuda")
    start_time = time.perf_counter()
    machine: Result = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    machine["bytes_per_s"] = hardware.measure_bandwidth(device)
    results = {"machine": machine}
    with ExitStack() as stack:
        for name, time_job in compile_jobs(cfg, stack):
            try:
                results[name] = time_job()
            except Exception:
                results[name] = {"error": traceback.format_exc()[-1500:]}
            print(name, json.dumps(results[name]), flush=True)
            machine["benchmark_seconds"] = time.perf_counter() - start_time
            Path(cfg.out).write_text(json.dumps(results, indent=1))
            gc.collect()
            torch.cuda.empty_cache()
    if any("n_kv_head" in name for name in results):
        plot_kv_heads(results, Path(cfg.out).with_suffix(".png"))
    if any("error" in result for result in results.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    configurator.run_command(main, GPUBenchmark)
