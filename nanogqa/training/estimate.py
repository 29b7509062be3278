"""What a conversion prints before it starts: each stage's time and memory, and where it exports."""

import math
from dataclasses import dataclass

import torch
from torch.nn import functional as F

from nanogqa.conversion.budget import TOKENS_PER_BATCH, get_device_scale
from nanogqa.conversion.pooling import Pooling
from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.formats.export_support import get_export_unsupported_reasons
from nanogqa.model import GPTConfig
from nanogqa.training.config import RunConfig, count_planned_tokens
from nanogqa.training.plan import RunPlan
from nanogqa.utils import hardware
from nanogqa.utils.console import format_bytes, log_message
from nanogqa.utils.sizes import count_distillation_flops, count_parameters

MAX_TIMED_WIDTH = 2048
# Each stage's FLOP/s, as a fraction of what `measure_mlp_flops` gives.
FIT_EFFICIENCY = 0.4
GENERATION_EFFICIENCY = 0.25
TRAINING_EFFICIENCY = 0.5


@dataclass
class StageEstimate:
    name: str
    token_count: int
    seconds: float
    memory_bytes: float | None


def measure_mlp_flops(
    width: int, token_count: int, device: torch.device, dtype: torch.dtype
) -> float:
    """The FLOP/s of an MLP's forward pass under autocast, at best of three."""
    x = torch.ones(token_count, width, device=device)
    weight = torch.full((width, width), 1 / width, device=device)
    seconds = math.inf
    for _ in range(3):
        start_time = hardware.get_synchronized_time(device)
        with hardware.create_autocast(device, dtype):
            F.linear(F.silu(F.linear(x, weight)), weight)
        seconds = min(seconds, hardware.get_synchronized_time(device) - start_time)
    return 4 * token_count * weight.numel() / seconds


def estimate_stages(
    cfg: RunConfig, plan: RunPlan, config: GPTConfig, pooling: Pooling | None, flops_per_s: float
) -> list[StageEstimate]:
    generation_seconds = 2 * count_parameters(config) / (GENERATION_EFFICIENCY * flops_per_s)
    stages = []
    if pooling and pooling.method == "fit":
        budget = pooling.budget
        seconds = budget.count_flops(config) / (FIT_EFFICIENCY * flops_per_s)
        seconds += budget.token_count * generation_seconds
        memory_bytes = sum(pooling.estimate_memory().values())
        stages.append(StageEstimate("fit", budget.token_count, seconds, memory_bytes))
    token_count = count_planned_tokens(cfg)
    if token_count:
        if not cfg.dataset:
            seconds = token_count * generation_seconds
            stages.append(StageEstimate("generating text", token_count, seconds, None))
        flops = token_count * count_distillation_flops(config, cfg.block_size) / plan.world_size
        seconds = flops / (TRAINING_EFFICIENCY * flops_per_s)
        name = "distillation" if cfg.distill_tokens else "uptraining"
        stages.append(StageEstimate(name, token_count, seconds, plan.memory_bytes))
    return stages


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"about {seconds / unit_seconds:.0f} {unit}"
    return "under 2 minutes"


def log_estimates(
    cfg: RunConfig,
    plan: RunPlan,
    source: Checkpoint,
    device: torch.device,
    pooling: Pooling | None = None,
) -> None:
    """Without `pooling`, `source` is already converted, and is only distilled."""
    config = pooling.config if pooling else source.config
    width = min(config.n_embd, MAX_TIMED_WIDTH)
    token_count = TOKENS_PER_BATCH * get_device_scale(device)
    flops_per_s = measure_mlp_flops(width, token_count, device, plan.dtype)
    log_message(f"Estimates for n_kv_head={config.n_kv_head} on {device}:")
    for stage in estimate_stages(cfg, plan, config, pooling, flops_per_s):
        line = f"  {stage.name}: {stage.token_count:,} tokens, {format_duration(stage.seconds)}"
        if stage.memory_bytes:
            line += f", at least {format_bytes(stage.memory_bytes)}"
        log_message(line)
    reasons = get_export_unsupported_reasons(
        config, source.tokenizer.spec, source.origin, source.edits
    )
    for export_format, reason in reasons.items():
        status = f"no: {reason}" if reason else "yes"
        log_message(f"  export --format={export_format}: {status}")
