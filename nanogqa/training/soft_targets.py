"""The targets for distillation: a mixture of a teacher's probabilities and the true tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nanogqa.model import GPT


def compute_soft_targets(teacher_logits: Tensor, y: Tensor, teacher_weight: float) -> Tensor:
    """teacher_weight * softmax(teacher_logits) + (1 - teacher_weight) * one_hot(y).

    Cross-entropy with probabilities has no ignore_index, and averages over all positions. So those
    where y < 0 are zero, and the others are scaled up to make the loss the mean over them alone.
    """
    is_target = y[..., None] >= 0
    scale = is_target.float() * y.numel() / is_target.sum().clamp(min=1)
    targets = teacher_logits.softmax(-1, dtype=torch.float32).mul_(scale * teacher_weight)
    return targets.scatter_add_(-1, y[..., None].clamp(min=0), scale * (1 - teacher_weight))


@dataclass
class SoftTargets:
    """A micro-batch's targets for the chunked loss, before the teacher's head is applied."""

    teacher: "Teacher"
    hidden_states: Tensor  # (1, B * T, C): the output of the teacher's last block
    ids: Tensor  # (1, B * T)

    @torch.no_grad()
    def get_probabilities(self, chunk: slice) -> Tensor:
        logits = self.teacher.model.compute_logits(self.hidden_states[:, chunk])
        return compute_soft_targets(logits, self.ids[:, chunk], self.teacher.weight)


class Teacher:
    def __init__(self, model: GPT, weight: float, is_loss_chunked: bool) -> None:
        self.model = model
        self.weight = weight  # in the targets
        self.is_loss_chunked = is_loss_chunked
        if is_loss_chunked:  # given targets, the forward pass then stops before the head
            model.compute_loss = lambda x, targets: x  # type: ignore[method-assign]

    @torch.no_grad()
    def compute_targets(self, x: Tensor, y: Tensor) -> Tensor | SoftTargets:
        """The student's targets for inputs x and true next tokens y, each (B, T)."""
        if not self.is_loss_chunked:
            return compute_soft_targets(self.model(x), y, self.weight)
        return SoftTargets(self, self.model(x, y).flatten(0, 1)[None], y.flatten()[None])
