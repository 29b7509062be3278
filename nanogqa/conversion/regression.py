"""Weighted ridge regression of a linear layer's output error on its inputs."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

# Relative to each input's sum of squares. Weaker penalties overfit the calibration data.
RIDGE_PENALTIES = (1.0, 4.0)


class RegressionBatch(NamedTuple):
    inputs: Tensor  # (B, T, in_features)
    residuals: Tensor  # (B, T, out_features): the target minus the layer's output
    token_weights: Tensor  # (B, T)

    def compute_error(self, update: Tensor) -> float:
        """The weighted mean norm of the residuals, after `update` is added to the weight."""
        remaining = self.residuals - self.inputs.float() @ update.T
        return float((remaining.norm(dim=-1) * self.token_weights).mean())


def solve_ridge_update(
    batches: Iterable[RegressionBatch], validation: RegressionBatch, dtype: torch.dtype
) -> Tensor:
    """The weight update with the least error on `validation`: zero, or one penalty's solution."""
    in_features = validation.inputs.size(-1)
    out_features = validation.residuals.size(-1)
    gram = validation.residuals.new_zeros(in_features, in_features)
    cross_moment = validation.residuals.new_zeros(in_features, out_features)
    for inputs, residuals, token_weights in batches:
        x = (inputs * token_weights[..., None]).flatten(0, -2).to(dtype)
        y = (residuals * token_weights[..., None]).flatten(0, -2).to(dtype)
        gram += x.T @ x
        cross_moment += x.T @ y
    penalty_scale = gram.diag() + 0.1 * gram.diag().mean() + 1e-30
    updates = [torch.zeros_like(cross_moment.T)]
    for penalty in RIDGE_PENALTIES:
        updates.append(torch.linalg.solve(gram + (penalty * penalty_scale).diag(), cross_moment).T)
    return min(updates, key=validation.compute_error).contiguous()
