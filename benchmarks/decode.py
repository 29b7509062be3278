"""Decode tokens/sec on the CPU, beside transformers, gpt-fast and native runtimes.

Each runner has its own process. Their rounds of a few steps are interleaved, so that other load on
the machine affects all of them equally.
"""

import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from benchmarks import baselines, native_peers
from benchmarks.baselines import DecodeRunner, Workload
from benchmarks.common import get_peak_memory
from nanogqa import configurator
from nanogqa.formats import families
from nanogqa.model import GPTConfig, get_divisors
from nanogqa.utils import hub
from nanogqa.utils.files import read_json
from nanogqa.utils.sizes import count_cache_bytes, count_parameters

# No kernel was tuned for the last two shapes.
DEFAULT_WORKLOADS = "1x128,1x1024,16x1024,16x1024-shared,5x700,37x230-shared"
MAX_REPEATED_PREFILL_TOKENS = 256  # a shorter prefill is noisy, so it is timed once per round
# "torch" is transformers and gpt-fast, and "heads" is nanogqa at each n_kv_head.
Peer = Literal["torch", "heads", "llama.cpp", "ik_llama.cpp", "onnxruntime"]


@dataclass
class DecodeBenchmark:
    """python -m benchmarks.decode [--key=value ...]"""

    model: str = "HuggingFaceTB/SmolLM2-135M"  # a hub id or directory
    against: tuple[Peer, ...] = ("torch", "llama.cpp")  # repeat the flag for more
    bits: tuple[int, ...] = (8, 4)  # the weight quantizations to compare with the native runtimes
    peers_dir: str | None = None  # keeps this model's GGUF and ONNX files for another run
    gpt_fast: str | None = None  # a checkout of it at c9f683e, before FlexAttention
    workloads: str = DEFAULT_WORKLOADS  # BATCHxCONTEXT; -shared gives all sequences one prompt
    rounds: int = 7  # timed rounds, after one warmup round
    steps: int = 12  # decode steps per round


@dataclass
class Measurement:
    seconds: float
    prefill_tokens_per_s: float | None
    peak_bytes: int


@dataclass
class HardwareLimits:
    bytes_per_s: float
    flops: float  # per second, in float32


def parse_workload(name: str, step_count: int) -> Workload:
    """For a name such as 16x1024-shared. The context includes the prompt and all decode steps."""
    match = re.fullmatch(r"([1-9]\d*)x(\d+)(-shared)?", name)
    if not match:
        raise ValueError(f"a workload must look like 1x128 or 16x1024-shared, not {name!r}")
    prompt_length = int(match[2]) - step_count - 1
    if prompt_length < 1:
        raise ValueError(
            f"the context of {name} must exceed (rounds + 1) * steps + 1 = {step_count + 1}"
        )
    return Workload(int(match[1]), prompt_length, bool(match[3]), step_count)


def serve_requests(build_runner: Callable[[], DecodeRunner], connection: Connection) -> None:
    """A Workload request prefills, an integer decodes that many steps, and None exits."""
    from torch._inductor import config as inductor

    torch.set_grad_enabled(False)
    runner = build_runner()
    connection.send(None)
    for request in iter(connection.recv, None):
        start = time.perf_counter()
        if isinstance(request, Workload):
            inductor.freezing = (
                request.batch_size == 1
            )  # it helps compiled peers only at batch size 1
            steps = runner(request)
            prefill_rate = next(steps)
        else:
            for _ in range(request):
                next(steps)
        seconds = time.perf_counter() - start
        time.sleep(0.05)  # let this process's threads stop spinning
        connection.send(Measurement(seconds, prefill_rate, get_peak_memory()))


def start_runner(build_runner: Callable[[], DecodeRunner]) -> Connection:
    """Returns once the new process has loaded its model."""
    context = multiprocessing.get_context("spawn")
    connection, child_connection = context.Pipe()
    context.Process(
        target=serve_requests, args=(build_runner, child_connection), daemon=True
    ).start()
    child_connection.close()
    connection.recv()
    return connection


def measure_matmul_seconds(m: int, n: int, k: int) -> float:
    """The minimum time of an (m, k) x (k, n) product, in PyTorch or in the Numba kernel."""
    from nanogqa.inference.cpu.tracer import OpTrace

    x = torch.ones(m, k)
    weight = torch.ones(n, k)
    with OpTrace({}) as trace:
        nn.functional.linear(x, weight)
    times = []
    for run in 12 * [trace.replay, lambda: weight.sum() if m == 1 else x @ weight.T]:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_hardware_limits() -> HardwareLimits:
    bytes_per_s = 2**30 / measure_matmul_seconds(1, 2**18, 1024)
    flops = 2 * 512 * 2048 * 1024 / measure_matmul_seconds(512, 2048, 1024)
    return HardwareLimits(bytes_per_s, flops)


def get_bytes_per_weight(runner_name: str) -> float:
    """The runner with default settings is assumed to have 16-bit weights."""
    sizes = {"int8": 8.5 / 8, "Q8_0": 8.5 / 8, "int4": 4.5 / 8, "Q4_0": 4.5 / 8, "default": 2}
    return next((size for name, size in sizes.items() if name in runner_name), 4)


def compute_roofline(
    config: GPTConfig, workload: Workload, bytes_per_weight: float, limits: HardwareLimits
) -> float:
    """Tokens/sec if the linear layers and attention each ran at the lower hardware limit."""
    batch_size = workload.batch_size
    parameter_count = count_parameters(replace(config, tie_embeddings=True, block_size=1))
    linear_seconds = max(
        parameter_count * bytes_per_weight / limits.bytes_per_s,
        2 * parameter_count * batch_size / limits.flops,
    )
    mean_context = workload.prompt_length + workload.step_count // 2
    cached_tokens = batch_size * mean_context
    if workload.is_shared:
        cached_tokens -= (batch_size - 1) * workload.prompt_length
    cache_itemsize = 2 if bytes_per_weight < 2 else 4
    attention_flops = 4 * config.n_layer * config.qkv_sizes[0] * mean_context * batch_size
    attention_seconds = max(
        count_cache_bytes(config, cached_tokens, cache_itemsize) / limits.bytes_per_s,
        attention_flops / limits.flops,
    )
    return batch_size / (linear_seconds + attention_seconds)


def select_runners(
    config: DecodeBenchmark, model_config: GPTConfig, directory: Path
) -> dict[str, partial[DecodeRunner]]:
    """Name -> a function that builds the runner, to be called in the runner's process."""
    runners = {}
    if "torch" in config.against:
        runners["nanogqa f32"] = partial(baselines.create_nanogqa, config.model)
        runners["nanogqa default"] = partial(baselines.create_nanogqa, config.model, dtype=None)
        runners["transformers eager"] = partial(baselines.create_transformers, config.model, False)
        runners["transformers compiled"] = partial(
            baselines.create_transformers, config.model, True
        )
        if config.gpt_fast and model_config.arch == "llama":
            runners["gpt-fast compiled"] = partial(
                baselines.create_gpt_fast, model_config, config.gpt_fast
            )
    if set(config.against) - {"torch", "heads"}:
        for bits in config.bits:
            runners[f"nanogqa int{bits}"] = partial(
                baselines.create_nanogqa, config.model, f"int{bits}"
            )
            runners |= native_peers.select_runners(
                config.model, model_config.vocab_size, bits, config.against, directory
            )
    if "heads" in config.against:
        for n_kv_head in reversed(get_divisors(model_config.n_kv_head)):
            runners[f"nanogqa f32, {n_kv_head} K/V"] = partial(
                baselines.create_nanogqa, config.model, n_kv_head=n_kv_head
            )
    return runners


def measure_runners(
    connections: dict[str, Connection], request: Workload | int, round_count: int
) -> dict[str, list[Measurement]]:
    """Send `request` to each runner in sequence, `round_count` times."""
    measurements: dict[str, list[Measurement]] = {name: [] for name in connections}
    for _ in range(round_count):
        for name, connection in connections.items():
            connection.send(request)
            measurements[name].append(connection.recv())
    return measurements


def main(overrides: configurator.Settings) -> None:
    config = DecodeBenchmark(**overrides)
    step_count = (config.rounds + 1) * config.steps
    workloads = {name: parse_workload(name, step_count) for name in config.workloads.split(",")}
    hf_config = read_json(hub.require_file(config.model, "config.json"))
    model_config = families.from_hf_config(config.model, hf_config)
    limits = measure_hardware_limits()
    print(
        f"{config.model}; limits: {limits.bytes_per_s / 1e9:.1f} GB/s, "
        f"{limits.flops / 1e9:.0f} GFLOP/s\n"
    )
    print("| Workload | Runner | Tokens/sec | Range | Of roofline | Prefill | Setup s | Peak GiB |")
    print("| --- " * 8 + "|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        runners = select_runners(
            config, model_config, Path(config.peers_dir or temporary_directory)
        )
        connections = {name: start_runner(build_runner) for name, build_runner in runners.items()}
        for workload_name, workload in workloads.items():
            token_count = workload.batch_size * (workload.prompt_length + step_count + 1)
            prefill_count = config.rounds if token_count <= MAX_REPEATED_PREFILL_TOKENS else 1
            prefills = measure_runners(connections, workload, prefill_count)
            warmups = measure_runners(connections, config.steps, 1)
            rounds = measure_runners(connections, config.steps, config.rounds)
            for name, build_runner in runners.items():
                rates = [
                    workload.batch_size * config.steps / result.seconds for result in rounds[name]
                ]
                rate = statistics.median(rates)
                prefill_rate = statistics.median(
                    result.prefill_tokens_per_s or 0 for result in prefills[name]
                )
                n_kv_head = build_runner.keywords.get("n_kv_head", model_config.n_kv_head)
                runner_config = replace(model_config, n_kv_head=n_kv_head)
                roofline = compute_roofline(
                    runner_config, workload, get_bytes_per_weight(name), limits
                )
                cells = [
                    workload_name,
                    name,
                    f"{rate:.1f}",
                    f"{min(rates):.1f}-{max(rates):.1f}",
                    f"{rate / roofline:.0%}",
                    f"{prefill_rate:.0f}" if prefill_rate else "",
                    f"{prefills[name][0].seconds + warmups[name][0].seconds:.1f}",
                    f"{rounds[name][-1].peak_bytes / 2**30:.1f}",
                ]
                print(f"| {' | '.join(cells)} |", flush=True)
        for connection in connections.values():
            connection.send(None)


if __name__ == "__main__":
    configurator.run_command(main, DecodeBenchmark)
