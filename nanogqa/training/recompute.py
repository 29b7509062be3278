"""Activation checkpointing: a block saves only its inputs, and runs again in the backward pass."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from nanogqa.formats.architecture import Probe, get_probe_inputs, is_close
from nanogqa.model import GPT, GPTConfig
from nanogqa.utils import hardware
from nanogqa.utils.cpu_training import use_cpu_training_kernels


def wrap_with_checkpoint(
    forward: Callable[..., object], device: torch.device
) -> Callable[..., object]:
    def run_forward(*args: object, **kwargs: object) -> object:
        # The backward pass must use the forward pass's kernels. torch.compile ensures that itself.
        with nullcontext() if torch.compiler.is_compiling() else use_cpu_training_kernels(device):
            return forward(*args, **kwargs)

    return partial(checkpoint, run_forward, use_reentrant=False)


def trim_heap(model: nn.Module, _inputs: object) -> None:
    """The logits are too large to reuse the fragments that the last backward pass freed."""
    if model.training:
        hardware.return_freed_memory()


def enable_recompute(model: GPT, device: torch.device) -> None:
    """Wrap each block's own `forward`, whatever its class, arguments and return value."""
    for block in model.h:
        block.forward = wrap_with_checkpoint(block.forward, device)
    if device.type == "cpu":
        model.register_forward_pre_hook(torch.compiler.disable(trim_heap))


def is_recompute_exact(config: GPTConfig) -> bool:
    """False if a block reads state that changes between its two runs, such as a shared dict."""
    gradients = []
    for recompute in (False, True):
        probe = Probe(config)
        if recompute:
            for block in probe.model.h:
                block.forward = wrap_with_checkpoint(block.forward, torch.device("cpu"))
        idx = get_probe_inputs(probe.config)[0][None]
        probe.model(idx, idx).backward()
        parameters = probe.model.h.parameters()
        gradients.append(torch.cat([p.grad.flatten() for p in parameters if p.grad is not None]))
    return is_close(*gradients)
