"""Chooses among PyTorch's attention kernels for a training step."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from nanogqa.formats.architecture import Probe, get_probe_inputs, isolate_probe
from nanogqa.model import GPTConfig
from nanogqa.utils import hardware


class MaskDetector(TorchFunctionMode):
    has_mask = False

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            self.has_mask |= mask is not None
        return func(*args, **kwargs)


def has_explicit_mask(config: GPTConfig) -> bool:
    """Whether model.py passes a mask to attention in training, as for a sliding window."""
    probe = Probe(config)
    idx = get_probe_inputs(probe.config)[0][None]
    detector = MaskDetector()
    with isolate_probe(), detector:
        probe.model.train()(idx, idx)
    return detector.has_mask


def select_attention_kernel(use_cudnn: bool) -> AbstractContextManager[object]:
    """The context for a step. A call that cuDNN does not support gets the next kernel."""
    if not use_cudnn:
        return hardware.avoid_cudnn_attention()
    backends = [
        SDPBackend.CUDNN_ATTENTION,
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
        SDPBackend.MATH,
    ]
    return sdpa_kernel(backends, set_priority=True)
