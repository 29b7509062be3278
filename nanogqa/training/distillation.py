"""Uptraining a converted model (the student) on the predictions of its source (the teacher)."""

from dataclasses import replace

from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.training.distributed import DistributedContext
from nanogqa.training.model_setup import build_model
from nanogqa.training.plan import RunPlan
from nanogqa.training.soft_targets import Teacher


def build_teacher(
    source: Checkpoint, weight: float, plan: RunPlan, distributed: DistributedContext
) -> Teacher:
    is_loss_chunked = plan.loss_chunk_size > 0
    plan = replace(plan, recompute=False)
    # The chunked loss applies the teacher's head after the teacher's forward pass has returned.
    model = build_model(source.config, source, plan, distributed, keep_head=is_loss_chunked)
    return Teacher(model.requires_grad_(False).eval(), weight, is_loss_chunked)
