"""The loss in chunks of tokens, so that the logits of a whole micro-batch never exist.

Each chunk runs the model's own `compute_loss`, so an edit of the head or the loss applies. Its
backward pass follows at once and frees its logits, so nothing is computed twice. All of this
happens within the model's forward pass, where DDP and FSDP expect the head to be used.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import allow_mutation_on_saved_tensors

from nanogqa.formats.architecture import Probe, get_probe_inputs, is_close, run_check
from nanogqa.model import GPT, GPTConfig
from nanogqa.training.soft_targets import SoftTargets, Teacher, compute_soft_targets

# On a CPU, a chunk below 32 MiB reuses the heap, and a larger one page-faults on new memory.
MAX_CHUNK_LOGITS = {"cuda": 2**27, "cpu": 2**22}  # elements


def get_chunk_size(config: GPTConfig, device: torch.device) -> int:
    """Each chunk adds to the head's whole gradient, which is as large as n_embd tokens' logits."""
    max_logits = MAX_CHUNK_LOGITS.get(device.type, MAX_CHUNK_LOGITS["cuda"])
    return max(max_logits // config.vocab_size, config.n_embd)


class AttachGradients(torch.autograd.Function):
    """Returns `loss`, whose gradients for `inputs`, multiplied by `scale`, are already known."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, scale: Tensor, gradients: list[Tensor], *inputs: Tensor
    ) -> Tensor:
        ctx.scale = scale
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, loss_gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # with no other reference, autograd keeps a gradient without a copy
        factor = loss_gradient / ctx.scale
        return None, None, None, *(gradient.mul_(factor) for gradient in gradients)


@dataclass
class ChunkedLoss:
    """A replacement for `model.compute_loss`, which also takes SoftTargets."""

    model: GPT
    chunk_size: int  # tokens
    # What the caller multiplies the loss by. In float16, the gradients would underflow without it.
    get_loss_scale: Callable[[], Tensor]

    def __call__(self, x: Tensor, targets: Tensor | SoftTargets) -> Tensor:
        x = x.flatten(0, 1)[None]  # (1, B * T, C)
        chunks = [slice(i, i + self.chunk_size) for i in range(0, x.size(1), self.chunk_size)]
        if not torch.is_grad_enabled():
            losses = [self.compute_chunk_loss(x[:, chunk], targets, chunk) for chunk in chunks]
            return torch.stack(losses).sum()

        block_parameters = set(self.model.h.parameters())
        parameters = [
            p for p in self.model.parameters() if p.requires_grad and p not in block_parameters
        ]
        scale = self.get_loss_scale()
        gradients = {x: torch.empty_like(x)}

        def accumulate_gradients(chunk: slice) -> Tensor:
            x_chunk = x[:, chunk].detach().requires_grad_()
            chunk_loss = self.compute_chunk_loss(x_chunk, targets, chunk)
            with torch.autocast(x.device.type, enabled=False):
                x_gradient, *parameter_gradients = torch.autograd.grad(
                    chunk_loss * scale, [x_chunk, *parameters], allow_unused=True
                )
            gradients[x][:, chunk] = x_gradient
            for parameter, gradient in zip(parameters, parameter_gradients, strict=True):
                if parameter in gradients:
                    gradients[parameter] += gradient
                elif gradient is not None:
                    gradients[parameter] = gradient.clone()  # it may alias another gradient
            return chunk_loss.detach()

        loss = torch.stack([accumulate_gradients(chunk) for chunk in chunks]).sum()
        return AttachGradients.apply(loss, scale, list(gradients.values()), *gradients)

    def compute_chunk_loss(self, x: Tensor, targets: Tensor | SoftTargets, chunk: slice) -> Tensor:
        """The term that the tokens `chunk`, with hidden states x (1, n, C), add to the mean."""
        if isinstance(targets, SoftTargets):
            ids = targets.ids
            chunk_targets = targets.get_probabilities(chunk)
        else:
            ids = targets.flatten()[None]
            chunk_targets = ids[:, chunk]
        loss = type(self.model).compute_loss(self.model, x, chunk_targets)
        fraction = (ids[:, chunk] >= 0).sum() / (ids >= 0).sum()
        return (loss * fraction).masked_fill(fraction == 0, 0)  # the mean of no tokens is NaN


def is_chunked_loss_exact(config: GPTConfig, has_teacher: bool, copy_activations: bool) -> bool:
    """False if model.py's loss is not a mean over tokens, or does not come from `compute_loss`."""
    config = replace(config, dropout=0.0)
    autograd_context = allow_mutation_on_saved_tensors if copy_activations else nullcontext

    def compute_loss_and_gradients(is_chunked: bool) -> list[Tensor]:
        probe = Probe(config)
        model = probe.model.train()
        tokens = get_probe_inputs(probe.config)[0]
        x = torch.stack([tokens, tokens.flip(0)])
        y = x.roll(1)
        targets: Tensor | SoftTargets = y
        if is_chunked:
            model.compute_loss = ChunkedLoss(model, 5, partial(torch.ones, ()))  # type: ignore[method-assign]
        if has_teacher and is_chunked:
            targets = Teacher(Probe(config).model, 0.5, is_chunked).compute_targets(x, y)
        elif has_teacher:
            targets = compute_soft_targets(Probe(config).model(x), y, 0.5)
        with torch.enable_grad(), autograd_context():
            loss = model(x, targets)
            loss.backward()
        return [loss.detach(), *(p.grad for p in model.parameters() if p.grad is not None)]

    def compare() -> bool:
        loss, *gradients = compute_loss_and_gradients(is_chunked=True)
        expected_loss, *expected = compute_loss_and_gradients(is_chunked=False)
        flatten = torch.nn.utils.parameters_to_vector
        return is_close(loss, expected_loss) and is_close(flatten(gradients), flatten(expected))

    return run_check(compare)
