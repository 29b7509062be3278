"""Builds the model for training: its weights, its device, FSDP and activation checkpointing."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.formats.sources import build_uninitialized_model, get_validated_weights
from nanogqa.model import GPT, GPTConfig
from nanogqa.training.chunked_loss import ChunkedLoss
from nanogqa.training.distributed import DistributedContext
from nanogqa.training.fsdp import apply_fsdp
from nanogqa.training.plan import RunPlan
from nanogqa.training.recompute import enable_recompute
from nanogqa.training.sharding import copy_from_rank_zero, get_untied_state_dict
from nanogqa.utils import hardware


def apply_centered_linear(head: nn.Linear, x: Tensor) -> Tensor:
    """`head(x)`. Under autocast, the offset that all logits share is computed in float32.

    GPT-2's logits are near -100, where bfloat16 has a resolution of 0.5. Inference centers the
    weight once, when it loads; here the weight changes with every step, and may be tied.
    """
    if not torch.is_autocast_enabled(x.device.type):
        return F.linear(x, head.weight, head.bias)
    mean_row = head.weight.detach().mean(0)
    offset = (x * mean_row).sum(-1, keepdim=True)
    return F.linear(x, head.weight - mean_row, head.bias).float().add_(offset)


def center_lm_head(model: GPT) -> None:
    """The large offset comes from the bias of ln_f. A subclassed head is left as it is."""
    if model.config.bias and type(model.lm_head) is nn.Linear:
        model.lm_head.forward = partial(apply_centered_linear, model.lm_head)  # type: ignore[method-assign]


def enable_chunked_loss(model: GPT, plan: RunPlan, scaler: torch.GradScaler) -> None:
    def get_loss_scale() -> Tensor:
        return scaler.scale(torch.ones((), device=model.device) / plan.micro_batch_count)

    compute_loss = ChunkedLoss(model, plan.loss_chunk_size, get_loss_scale).__call__
    if plan.compile:  # in any other run, this would import torch._dynamo
        compute_loss = torch.compiler.disable(compute_loss)
    model.compute_loss = compute_loss  # type: ignore[method-assign]


def build_model(
    config: GPTConfig,
    source: Checkpoint | None,
    plan: RunPlan,
    distributed: DistributedContext,
    keep_head: bool = False,
) -> GPT:
    """A float32 model with the weights of `source`, or random ones. Rank 0 broadcasts them."""
    model = build_uninitialized_model(GPT, config)
    weights: Mapping[str, Tensor] = {}
    if distributed.rank == 0:
        weights = get_validated_weights(source, model) if source else GPT(config).state_dict()
    center_lm_head(model)
    if plan.recompute:
        enable_recompute(model, distributed.device)
    if plan.shard:
        apply_fsdp(model, plan.gather_bfloat16, keep_head, distributed)
    else:
        model.to(distributed.device)
    for name, tensor in get_untied_state_dict(model).items():
        copy_from_rank_zero(tensor, weights.get(name), distributed)
    if distributed.device.type == "cpu":
        hardware.keep_freed_memory()
    return model
