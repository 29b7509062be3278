"""The validation loss, and the check for divergence."""

import math

import torch
from tqdm import tqdm

from nanogqa.corpus.batches import Split
from nanogqa.model import GPT
from nanogqa.training.distributed import DistributedContext
from nanogqa.training.plan import RunPlan
from nanogqa.training.sharding import is_sharded
from nanogqa.training.soft_targets import Teacher
from nanogqa.utils import hardware


@torch.no_grad()
@hardware.avoid_cudnn_attention()
def evaluate_loss(
    model: GPT,
    split: Split,
    plan: RunPlan,
    distributed: DistributedContext,
    teacher: Teacher | None = None,
) -> float:
    """The mean loss over the targets of the same sequences on every call. The ranks divide them.

    With a `teacher`, its predictions are the targets.
    """
    device = model.device
    dtype = plan.dtype if device.type == "cuda" or is_sharded(model.wte.weight) else torch.float32
    offsets = split.get_eval_offsets(plan.eval_sequence_count)
    stride = plan.micro_batch_size * distributed.world_size
    first_indices = range(0, len(offsets), stride)
    loss_sum = torch.zeros((), device=device)
    target_count = torch.zeros((), dtype=torch.int64, device=device)
    model.eval()
    is_hidden = distributed.rank != 0
    for first in tqdm(first_indices, "evaluating", delay=5, leave=False, disable=is_hidden):
        distributed.check_stop_signal()
        rank_offsets = offsets[first + distributed.rank : first + stride : distributed.world_size]
        # Under FSDP every rank must run every forward pass, even if it has no sequence left.
        x, y = split.get_batch(rank_offsets or offsets[:1], device)
        batch_target_count = (y[: len(rank_offsets)] >= 0).sum()
        with hardware.create_autocast(device, dtype):
            targets = teacher.compute_targets(x, y) if teacher else y
            loss_sum += model(x, targets) * batch_target_count
        target_count += batch_target_count
    model.train()
    return distributed.reduce_sum(loss_sum) / distributed.reduce_sum(target_count)


def check_finite(value: float, step: int) -> None:
    if not math.isfinite(value):
        raise ValueError(
            f"training diverged by step {step}, and the last good checkpoint is untouched. "
            "Lower learning_rate or muon_lr."
        )
