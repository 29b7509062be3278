"""Moves tensors between a checkpoint, which only rank 0 holds, and the ranks' models.

With shard=True a parameter is a DTensor, of which each rank stores some rows. These functions take
both kinds. torch.distributed.checkpoint is not used: importing it takes about 2 s.
"""

from typing import TYPE_CHECKING, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

from nanogqa.model import GPT
from nanogqa.training.distributed import DistributedContext

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_sharded(tensor: Tensor) -> TypeGuard["DTensor"]:
    return hasattr(tensor, "to_local")  # not isinstance, because importing DTensor is slow


def get_local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def gather_full_tensor(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def select_local_shard(full_tensor: Tensor, like: Tensor) -> Tensor:
    """The rows of `full_tensor` that this rank stores of `like`, without communication."""
    if not is_sharded(like):
        return full_tensor
    from torch.distributed.tensor import distribute_tensor

    sharded = distribute_tensor(full_tensor, like.device_mesh, like.placements, src_data_rank=None)
    return sharded.to_local()


def gather_to_rank_zero(tensor: Tensor) -> Tensor:
    """A sharded tensor is gathered into rank 0's host memory. Other ranks get a meta tensor."""
    if not is_sharded(tensor):
        return tensor
    return tensor.full_tensor().to("cpu" if dist.get_rank() == 0 else "meta")


@torch.no_grad()
def copy_from_rank_zero(
    destination: Tensor, full_tensor: Tensor | None, distributed: DistributedContext
) -> None:
    """Fill `destination` on every rank. `full_tensor` is None on all but rank 0."""
    if distributed.world_size > 1:
        buffer = torch.empty(destination.shape, dtype=destination.dtype, device=distributed.device)
        full_tensor = buffer if full_tensor is None else buffer.copy_(full_tensor)
        dist.broadcast(full_tensor, src=0, group=distributed.device_group)
    assert full_tensor is not None
    get_local_shard(destination).copy_(select_local_shard(full_tensor, destination))


def get_untied_state_dict(model: GPT) -> dict[str, Tensor]:
    """The state dict without lm_head.weight, if that is the same tensor as wte.weight."""
    state_dict = model.state_dict()
    if model.config.tie_embeddings:
        del state_dict["lm_head.weight"]
    return state_dict


def gather_state_dict(model: GPT) -> dict[str, Tensor]:
    """The unsharded state dict, on rank 0. Every rank must call this."""
    weights = {name: gather_to_rank_zero(t) for name, t in get_untied_state_dict(model).items()}
    if model.config.tie_embeddings:
        weights["lm_head.weight"] = weights["wte.weight"]
    return weights
