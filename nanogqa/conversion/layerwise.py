"""Runs a model's own modules one block at a time, so that the device needs only one block."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from functools import cached_property
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import allow_mutation_on_saved_tensors

from nanogqa.inference.attention_backend import copy_with_submodules
from nanogqa.inference.weights import build_centered_head
from nanogqa.model import GPT, Block
from nanogqa.utils import hardware
from nanogqa.utils.cpu_training import use_cpu_training_kernels


class ModuleCall(NamedTuple):
    input: Tensor
    output: Tensor


@contextmanager
def record_calls(module: nn.Module) -> Iterator[list[ModuleCall]]:
    """The calls of a submodule, for activations that its parent does not return."""
    calls: list[ModuleCall] = []
    with module.register_forward_hook(
        lambda _, args, output: calls.append(ModuleCall(args[0], output))
    ):
        yield calls


def get_blocks(model: GPT) -> Sequence[Block]:
    return cast(Sequence[Block], model.h)


class LayerwiseRunner:
    """`model` is on `device` or the CPU. Every sequence starts at position 0, with no KV cache."""

    def __init__(
        self,
        model: GPT,
        device: torch.device,
        dtype: torch.dtype,
        modifies_saved_activations: bool = False,
    ) -> None:
        self.model = model
        self.device = device
        self.dtype = dtype  # of the matrix products
        self.modifies_saved_activations = modifies_saved_activations
        self.has_stock_head = type(model.lm_head) is nn.Linear and model.lm_head.bias is None
        self.rope_by_length: dict[int, Tensor | None] = {}

    @cached_property
    def embedding_and_head(self) -> GPT:
        """A copy of the model without its blocks, on the device."""
        model = copy_with_submodules(self.model, h=nn.ModuleList())
        if self.has_stock_head:
            head = build_centered_head(model.lm_head.weight.detach(), self.dtype)
            model = deepcopy(copy_with_submodules(model, lm_head=nn.Identity())).float()
            model = copy_with_submodules(model, lm_head=head)
        else:
            model = deepcopy(model).float()
        return model.to(self.device).requires_grad_(False)

    def free_embedding_and_head(self) -> None:
        """They are copied again on their next use."""
        vars(self).pop("embedding_and_head", None)

    def copy_to_device[Module: nn.Module](self, module: Module) -> Module:
        """A frozen copy, with matrices in `dtype` and other parameters in float32.

        Parameters that need no cast share memory with `module`, so do not modify them.
        """
        copies = {}
        for parameter in module.parameters():
            dtype = self.dtype if parameter.dim() == 2 else torch.float32
            data = parameter.detach().to(self.device, dtype)
            copies[id(parameter)] = nn.Parameter(data, requires_grad=False)
        return deepcopy(module, memo=copies).to(self.device)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        with (
            hardware.create_autocast(self.device, self.dtype),
            use_cpu_training_kernels(self.device),
        ):
            yield

    @contextmanager
    def enable_grad(self) -> Iterator[None]:
        """For a forward and backward pass, even if model.py has in-place residuals (`x += ...`)."""
        context: Callable[[], AbstractContextManager[object]] = (
            allow_mutation_on_saved_tensors if self.modifies_saved_activations else nullcontext
        )
        with torch.enable_grad(), context():
            yield

    def get_positions(self, length: int) -> Tensor:
        return torch.arange(length, device=self.device)[None]

    def get_rope(self, length: int) -> Tensor | None:
        if length not in self.rope_by_length:
            pos = torch.arange(length, device=self.model.device)[None]
            _, rope = self.model.embed(torch.zeros_like(pos), pos)
            self.rope_by_length[length] = None if rope is None else rope.to(self.device)
        return self.rope_by_length[length]

    def embed(self, idx: Tensor) -> Tensor:
        """The first block's input (B, T, C) for tokens (B, T)."""
        with self.autocast():
            x, _ = self.embedding_and_head.embed(idx, self.get_positions(idx.size(1)))
        return x

    def forward(self, module: nn.Module, x: Tensor) -> Tensor:
        """The output of a block or an attention layer for x (B, T, C), under autocast."""
        with self.autocast():
            return self.forward_without_autocast(module, x)

    def forward_without_autocast(self, module: nn.Module, x: Tensor) -> Tensor:
        length = x.size(1)
        x = x.clone()  # an edited block may modify its input in place
        return module(x, self.get_rope(length), self.get_positions(length), None)

    def compute_logits(self, x: Tensor) -> Tensor:
        """Float32 logits for the last block's output (B, T, C)."""
        if not self.has_stock_head:  # it is not mean-centered, so bfloat16 would be too coarse
            return self.embedding_and_head.compute_logits(x)
        with self.autocast():
            return self.embedding_and_head.compute_logits(x)
