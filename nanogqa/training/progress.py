"""What a run prints on stderr: a summary at the start, and a progress bar."""

import sys
from collections.abc import Sequence
from typing import Self

import torch
from tqdm import tqdm

from nanogqa.model import GPT
from nanogqa.training.config import RunConfig
from nanogqa.training.distributed import DistributedContext
from nanogqa.training.plan import RunPlan
from nanogqa.utils import hardware
from nanogqa.utils.console import format_bytes, log_message
from nanogqa.utils.sizes import count_mha_cache_vectors, count_training_flops


def format_layer_values(values: Sequence[int]) -> str:
    """`4` if all layers have that value, and otherwise `4/2/1`."""
    return str(values[0]) if len(set(values)) == 1 else "/".join(map(str, values))


def describe_model(model: GPT) -> str:
    """The K/V heads and bytes are those that the model allocates, so they hold for an edit."""
    config = model.config
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    head_counts = [shape[2] if shape else 0 for shape in model.get_layer_cache_shapes(1, 1)]
    dtype = model.activation_dtype
    cache_bytes = model.new_cache(1, 1).nbytes
    mha_bytes = count_mha_cache_vectors(config) * config.head_dim * dtype.itemsize
    return (
        f"{parameter_count / 1e6:.2f}M parameters, {config.n_head} query and "
        f"{format_layer_values(head_counts)} K/V heads, KV cache of {format_bytes(cache_bytes)} "
        f"per token in {str(dtype).removeprefix('torch.')} (MHA: {format_bytes(mha_bytes)})"
    )


def log_run_summary(
    cfg: RunConfig, plan: RunPlan, model: GPT, distributed: DistributedContext
) -> None:
    verb = "Resuming" if cfg.init_from == "resume" else "Training"
    log_message(f"{verb} {cfg.out_dir}: {describe_model(model)}")
    dtype_name = str(plan.dtype).removeprefix("torch.")
    details = [
        f"{cfg.global_batch_size * cfg.block_size:,} tokens per step",
        f"{distributed.world_size} x {distributed.device.type} in {dtype_name}",
    ]
    if plan.compile:
        details.append("compiled")
    if plan.cuda_graph:
        details.append("as a CUDA graph")
    details.append(f"learning_rate={cfg.learning_rate:g}")
    if cfg.optimizer == "muon":
        details.append(f"muon_lr={cfg.muon_lr:g}")
    log_message(", ".join(details))


class ProgressBar:
    """Shows the loss, tokens/sec and, on a GPU in hardware.PEAK_TFLOPS, MFU."""

    def __init__(
        self, cfg: RunConfig, plan: RunPlan, model: GPT, step: int, distributed: DistributedContext
    ) -> None:
        self.device = distributed.device
        self.sequence_length = cfg.block_size
        self.peak_tokens_per_s = None
        peak_flops = hardware.get_peak_flops(self.device)
        if peak_flops and plan.dtype != torch.float32:
            flops_per_token = count_training_flops(model.config, cfg.block_size)
            self.peak_tokens_per_s = peak_flops * distributed.world_size / flops_per_token
        self.bar = tqdm(
            initial=step,
            total=cfg.max_iters,
            unit="step",
            disable=distributed.rank != 0 or step >= cfg.max_iters,
            mininterval=0.2 if sys.stderr.isatty() else 10,
        )
        self.reset_timer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def reset_timer(self) -> None:
        self.start_time = hardware.get_synchronized_time(self.device)
        self.timed_token_count = 0

    def advance(self, batch_size: int) -> None:
        self.timed_token_count += batch_size * self.sequence_length
        self.bar.update()

    def report_throughput(self, loss: float) -> dict[str, float]:
        """Show and return the throughput since the timer was reset, and reset it."""
        seconds = hardware.get_synchronized_time(self.device) - self.start_time
        tokens_per_s = self.timed_token_count / seconds
        metrics = {"tokens_per_s": tokens_per_s}
        status = f"loss {loss:.3f}, {tokens_per_s:,.0f} tokens/s"
        if self.peak_tokens_per_s:
            metrics["mfu"] = tokens_per_s / self.peak_tokens_per_s
            status += f", MFU {metrics['mfu']:.0%}"
        self.bar.set_postfix_str(status, refresh=False)
        self.reset_timer()
        return metrics
