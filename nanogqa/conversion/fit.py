"""Fit one student layer, which has fewer K/V heads, to its teacher on calibration data.

In the basis of preconditioner.py, the closed form of low_rank.py is a good initialization, and few
Adam steps are needed. Their inputs are the student's hidden states and their targets are the
teacher's, so each layer also compensates for the errors of the layers before it.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nanogqa.conversion.compatibility import has_additive_mlp_output
from nanogqa.conversion.fisher import FisherStatistics
from nanogqa.conversion.layerwise import LayerwiseRunner, get_blocks, record_calls
from nanogqa.conversion.low_rank import fuse_kv_heads
from nanogqa.conversion.merge import merge_kv_heads
from nanogqa.conversion.preconditioner import (
    AttentionWeights,
    Preconditioner,
    get_attention_weights,
    set_attention_weights,
)
from nanogqa.conversion.regression import RegressionBatch, solve_ridge_update
from nanogqa.formats.architecture import Probe
from nanogqa.inference.attention_backend import copy_with_submodules
from nanogqa.model import CausalSelfAttention
from nanogqa.utils import hardware

LR_SCALE = 16.0  # peak lr = min(MAX_RELATIVE_LR, LR_SCALE / n_embd) * RMS(weight)
MAX_RELATIVE_LR = 0.08
WARMUP_STEPS = 8
LOSSLESS_TOLERANCE = 1e-4  # of the closed form's relative error
MIN_TOKENS_PER_MLP_UNIT = 8  # with less data, the MLP's regression gains nothing
SINGLE_TOKEN_STRIDE = 8  # each step takes every eighth single-token sequence
SINGLE_TOKEN_LOSS_WEIGHT = 0.015  # a higher weight raises the error at later positions


@dataclass
class HiddenStates:
    """The input (B, T, C) of the current block, for each calibration batch.

    Batch 0 is the validation batch. The last batch holds the single-token sequences.
    """

    teacher: list[Tensor]
    student: list[Tensor]


def run_adam(
    runner: LayerwiseRunner,
    layers: list[nn.Linear],
    relative_lr: float,
    compute_loss: Callable[[int], Tensor],
    step_count: int,
) -> None:
    """Linear warmup and decay. A layer's peak lr is `relative_lr` times the RMS of its weight."""
    groups = [{"params": list(layer.requires_grad_().parameters())} for layer in layers]
    peak_lrs = [relative_lr * layer.weight.square().mean().sqrt().item() for layer in layers]
    optimizer = torch.optim.Adam(groups, betas=(0.8, 0.99), eps=1e-12, fused=True)
    for step in range(step_count):
        for group, peak_lr in zip(optimizer.param_groups, peak_lrs, strict=True):
            group["lr"] = peak_lr * min((step + 1) / WARMUP_STEPS, 1 - step / step_count)
        with runner.enable_grad():
            compute_loss(step).backward()
        optimizer.step()
        optimizer.zero_grad()


class LayerFit:
    def __init__(
        self,
        runner: LayerwiseRunner,
        probe: Probe,
        layer_index: int,
        attn: CausalSelfAttention,
        hidden_states: HiddenStates,
    ) -> None:
        """The teacher is block `layer_index` of `runner.model`. `attn` is the student's layer."""
        self.runner = runner
        self.hidden_states = hidden_states
        self.source = get_blocks(runner.model)[layer_index]  # in its stored dtype
        self.teacher = runner.copy_to_device(self.source)
        self.attn = attn.to(runner.device)
        self.is_plain_attention = probe.has_stock_attention and not attn.config.qk_norm
        self.has_additive_mlp_output = has_additive_mlp_output(probe, layer_index)

    def run(self, fisher: FisherStatistics, step_count: int) -> dict[str, Tensor]:
        """The block's changed weights. Advances `hidden_states` to the next block's inputs."""
        states = self.hidden_states
        output_fisher = fisher.output_matrix.to(self.runner.device)
        preconditioner = Preconditioner(self.teacher, states.student, output_fisher)
        weights, error = self.compute_initial_weights(preconditioner, fisher.qkv_diagonal)
        has_equal_inputs = torch.equal(states.student[0], states.teacher[0])
        is_lossless = has_equal_inputs and error <= LOSSLESS_TOLERANCE  # the heads were redundant
        if not is_lossless:
            weights = self.minimize_reconstruction_error(preconditioner, weights, step_count)
        set_attention_weights(self.attn, preconditioner.invert(weights))
        hardware.return_freed_memory()
        for index, x in enumerate(states.teacher):
            states.teacher[index] = self.runner.forward(self.teacher, x)
        if is_lossless:
            states.student = [x.clone() for x in states.teacher]
            return self.attn.state_dict(prefix="attn.")
        return self.attn.state_dict(prefix="attn.") | self.advance_student()

    def compute_initial_weights(
        self, preconditioner: Preconditioner, qkv_fisher: Tensor
    ) -> tuple[AttentionWeights, float]:
        """Preconditioned weights, and their relative error on the validation batch."""
        source = self.source.attn
        n_kv_head = self.attn.config.n_kv_head
        # This also copies the parameters that are not fitted, such as those of QK-norm.
        self.attn.load_state_dict(
            merge_kv_heads(source.state_dict(), source.config, n_kv_head, "mean")
        )
        float32_source = deepcopy(source).to(self.runner.device, torch.float32)
        source_weights = preconditioner.apply(get_attention_weights(float32_source))
        candidates = [fuse_kv_heads(source_weights, qkv_fisher, source.config, n_kv_head)]
        # Fusion folds a map of K into Q, which is inexact if a norm or an edit comes between them.
        if not self.is_plain_attention:
            candidates.append(preconditioner.apply(get_attention_weights(self.attn)))

        x = self.teacher.ln_1(self.hidden_states.student[0])
        expected = self.runner.forward_without_autocast(float32_source, x)
        errors = []
        for weights in candidates:
            set_attention_weights(self.attn, preconditioner.invert(weights))
            difference = self.runner.forward_without_autocast(self.attn, x) - expected
            errors.append(float(difference.norm() / (expected.norm() + 1e-30)))
        return candidates[errors.index(min(errors))], min(errors)

    def minimize_reconstruction_error(
        self, preconditioner: Preconditioner, initial_weights: AttentionWeights, step_count: int
    ) -> AttentionWeights:
        """Train c_attn and c_proj to match the teacher's hidden states after attention.

        Returns `initial_weights` unless the error on the validation batch decreases.
        """
        runner = self.runner
        attn = self.attn
        norm = self.teacher.ln_1
        student_states = self.hidden_states.student
        whitening = preconditioner.input_transform[:-1].to(student_states[0])
        output_transform = preconditioner.output_transform.to(student_states[0])
        inputs = []
        targets = []
        token_weights = []
        for teacher_x, student_x in zip(self.hidden_states.teacher, student_states, strict=True):
            target = teacher_x + runner.forward(self.teacher.attn, norm(teacher_x))
            token_weights.append(1 / target.norm(dim=-1))  # the next norm makes errors relative
            with runner.autocast():
                inputs.append(F.linear(norm(student_x), whitening[:, :-1], whitening[:, -1]))
                targets.append(F.linear(target - student_x, output_transform))
        train_batch_count = len(student_states) - 2

        def compute_residual(index: int, rows: slice = slice(None)) -> Tensor:
            whitened = inputs[index][rows]
            # Only c_attn takes the whitened input. Any other use of x, such as a gate, needs x.
            x = whitened if self.is_plain_attention else norm(student_states[index][rows])
            with attn.c_attn.register_forward_pre_hook(lambda *_: whitened):
                return targets[index][rows] - runner.forward(attn, x).float()

        def compute_error(index: int, rows: slice = slice(None)) -> Tensor:
            # Not squared, because a few tokens with huge activations would dominate.
            norms = compute_residual(index, rows).norm(dim=-1)
            return torch.mean(norms * token_weights[index][rows])

        def compute_loss(step: int) -> Tensor:
            rows = slice(step % SINGLE_TOKEN_STRIDE, None, SINGLE_TOKEN_STRIDE)
            single_token_error = compute_error(-1, rows)
            error = compute_error(1 + step % train_batch_count)
            return (error + SINGLE_TOKEN_LOSS_WEIGHT * single_token_error) / initial_error

        def build_regression_batch(index: int) -> RegressionBatch:
            with record_calls(attn.c_proj) as calls:
                residuals = compute_residual(index)
            return RegressionBatch(calls[0].input, residuals, token_weights[index])

        set_attention_weights(attn, initial_weights)
        initial_error = compute_error(0)
        if train_batch_count:
            relative_lr = min(MAX_RELATIVE_LR, LR_SCALE / attn.config.n_embd)
            run_adam(runner, [attn.c_attn, attn.c_proj], relative_lr, compute_loss, step_count)
        # The inputs of c_proj are not whitened, so Adam leaves it far from its optimum.
        batches = map(build_regression_batch, range(1, len(student_states)))
        attn.c_proj.weight += solve_ridge_update(batches, build_regression_batch(0), runner.dtype)
        return get_attention_weights(attn) if compute_error(0) < initial_error else initial_weights

    def advance_student(self) -> dict[str, Tensor]:
        """Run the student's block, and return mlp.c_proj if it is refitted to the remaining error.

        The teacher's hidden states must be advanced first.
        """
        runner = self.runner
        teacher_states = self.hidden_states.teacher
        student_states = self.hidden_states.student
        student = copy_with_submodules(self.teacher, attn=runner.copy_to_device(self.attn))
        token_count = sum(x[..., 0].numel() for x in student_states)
        if (
            not self.has_additive_mlp_output
            or token_count < MIN_TOKENS_PER_MLP_UNIT * student.mlp.c_proj.weight.size(1)
        ):
            for index, x in enumerate(student_states):
                student_states[index] = runner.forward(student, x)
            return {}

        mlp_activations = []
        for index, x in enumerate(student_states):
            with record_calls(student.mlp.c_proj) as calls:
                student_states[index] = runner.forward(student, x)
            mlp_activations.append(calls[0].input.bfloat16())  # precise enough for a small update

        def build_regression_batch(index: int) -> RegressionBatch:
            target = teacher_states[index]
            output = student_states[index]
            norms = torch.maximum(target.norm(dim=-1), output.norm(dim=-1))
            return RegressionBatch(mlp_activations[index], target - output, 1 / norms)

        indices = [*range(1, len(student_states) - 1, 2), -1]  # half the batches do as well as all
        batches = map(build_regression_batch, indices)
        update = solve_ridge_update(batches, build_regression_batch(0), runner.dtype)
        if update.any():
            rounded_update = update.to(runner.dtype)
            for index, activations in enumerate(mlp_activations):
                student_states[index] += F.linear(activations.to(runner.dtype), rounded_update)
        return {"mlp.c_proj.weight": self.source.mlp.c_proj.weight.to(update) + update}
