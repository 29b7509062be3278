"""Applies FSDP2 to a model, with its blocks' weights gathered in bfloat16."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nanogqa.formats.architecture import Probe, get_probe_inputs, run_check
from nanogqa.model import GPT, GPTConfig
from nanogqa.training.distributed import DistributedContext


def apply_upcast_norm(norm: nn.RMSNorm | nn.LayerNorm, x: Tensor) -> Tensor:
    """`norm(x)` with float32 weights. Autocast does not cast them on every device."""
    weight = None if norm.weight is None else norm.weight.float()
    if isinstance(norm, nn.RMSNorm):
        return F.rms_norm(x, norm.normalized_shape, weight, norm.eps)
    bias = None if norm.bias is None else norm.bias.float()
    return F.layer_norm(x, norm.normalized_shape, weight, bias, norm.eps)


def upcast_block_norms(model: GPT) -> None:
    for module in model.h.modules():
        if type(module) in (nn.RMSNorm, nn.LayerNorm):
            module.forward = partial(apply_upcast_norm, module)  # type: ignore[arg-type]


def accepts_bfloat16_blocks(config: GPTConfig) -> bool:
    """False if an edit of model.py needs a block's weights in float32, even under autocast."""
    probe = Probe(config)
    upcast_block_norms(probe.model)
    for parameter in probe.model.h.parameters():
        parameter.data = parameter.data.bfloat16()
    idx = get_probe_inputs(probe.config)[0][None]

    def run_forward() -> bool:
        with torch.autocast("cpu", torch.bfloat16):
            return bool(probe.model.train()(idx, idx).isfinite())

    return run_check(run_forward)


def apply_fsdp(
    model: GPT, gather_bfloat16: bool, keep_head: bool, distributed: DistributedContext
) -> None:
    """Shard the parameters. Each block gathers its own for its forward and backward passes.

    The embeddings and the head are gathered in float32, so the residual stream stays in float32.
    With `keep_head`, they stay gathered after a forward pass. Gradients are reduced in float32.
    """
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    assert distributed.device_group
    mesh = DeviceMesh.from_group(distributed.device_group, distributed.device.type)
    policy = MixedPrecisionPolicy()
    if gather_bfloat16:
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        upcast_block_norms(model)
    for block in model.h:
        fully_shard(block, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
    fully_shard(model, mesh=mesh, reshard_after_forward=not keep_head)
