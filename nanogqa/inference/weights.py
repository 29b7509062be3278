"""Gives a model its weights in the form in which it will decode, one tensor at a time.

Only modules whose type is exactly nn.Linear or nn.Embedding are replaced.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import wrap_torch_function

from nanogqa.formats.sources import SkipInit, clone_to_huge_pages
from nanogqa.inference.quantization import Int8Linear, QuantizedLinear
from nanogqa.model import GPT

CALIBRATION_TOKEN_COUNT = 8
UPCAST_CHUNK_ELEMENTS = 2**21  # a larger copy would take fresh pages, which are slow


@dataclass(frozen=True)
class WeightFormat:
    device: torch.device
    dtype: torch.dtype  # of the activations
    bits: int = 0  # 8 or 4 quantizes the linear layers
    for_triton: bool = False  # quantize to Int8Linear, not to QuantizedLinear
    keep_16_bit: bool = False  # matrices that come in 16 bits stay so, with float32 arithmetic


@wrap_torch_function(lambda x, *rest: (x,))  # so that an OpTrace sees one operation
def apply_upcast_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = x.new_empty(*x.shape[:-1], len(weight))
    row_count = max(1, UPCAST_CHUNK_ELEMENTS // weight.size(1))
    for first in range(0, len(weight), row_count):
        rows = slice(first, first + row_count)
        y[..., rows] = F.linear(x, weight[rows].to(x.dtype))
    return y if bias is None else y + bias


class UpcastLinear(nn.Linear):
    """16-bit weights and float32 arithmetic: the results of a float32 copy, in half the bytes."""

    def forward(self, x: Tensor) -> Tensor:
        return apply_upcast_linear(x, self.weight, self.bias)


class UpcastEmbedding(nn.Embedding):
    def forward(self, idx: Tensor) -> Tensor:
        rows = super().forward(idx)
        return rows.float() if rows.itemsize == 2 else rows


UPCAST_TYPES: dict[type, type] = {nn.Linear: UpcastLinear, nn.Embedding: UpcastEmbedding}


def build_upcast_module(module: nn.Module) -> nn.Module:
    """A new module with the same attributes and parameters."""
    upcast_module: nn.Module = object.__new__(UPCAST_TYPES[type(module)])
    vars(upcast_module).update(vars(module))
    return upcast_module


class MeanCenteredLMHead(nn.Module):
    """The same logits, with the offset that they all share computed separately, in float32.

    GPT-2's offset is near -100, and rounding it with the rest would hide their differences.
    """

    def __init__(self, centered: nn.Module, mean: Tensor) -> None:
        super().__init__()
        self.centered = centered
        self.mean = nn.Buffer(mean)

    @property
    def weight(self) -> Tensor:
        """A copy, for reading."""
        return self.centered.get_parameter("weight") + self.mean

    def forward(self, x: Tensor) -> Tensor:
        return self.centered(x).float() + F.linear(x.float(), self.mean.float())


def estimate_mean_row(weight: Tensor) -> Tensor:
    """From a sample of the rows. Any value gives the same logits."""
    return weight[:: 1 + len(weight) // 4096].float().mean(0, keepdim=True)


def build_centered_head(weight: Tensor, dtype: torch.dtype) -> MeanCenteredLMHead:
    with SkipInit():
        linear = nn.Linear(weight.size(1), len(weight), bias=False)
    mean = estimate_mean_row(weight)
    linear.weight = nn.Parameter((weight - mean).to(dtype))
    return MeanCenteredLMHead(linear, mean)


class QuantizationObserver(nn.Module):
    """Stands in for a QuantizedLinear, and quantizes its weight when it first sees an input."""

    def __init__(
        self, layer: QuantizedLinear, read_weight: Callable[[], Tensor], offset: Tensor | None
    ) -> None:
        super().__init__()
        self.layer = layer
        self.read_weight = read_weight
        self.offset = offset
        self.was_called = False

    def forward(self, x: Tensor) -> Tensor:
        self.was_called = True
        return self.layer.quantize_weight(self.read_weight(), x, self.offset)


@torch.no_grad()
def calibrate_and_quantize(model: GPT) -> None:
    """A few random tokens are enough to show each layer which of its inputs are large."""
    config = model.config
    shape = 1, min(CALIBRATION_TOKEN_COUNT, config.block_size)
    generator = torch.Generator().manual_seed(0)
    model.eval()(torch.randint(config.vocab_size, shape, generator=generator))
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(module, QuantizationObserver):
            if not module.was_called:  # an edited model may skip a layer for some inputs
                module(torch.ones_like(module.layer.column_scales))
            model.set_submodule(name, module.layer)


def build_quantized_layer(
    linear: nn.Linear,
    read_weight: Callable[[], Tensor],
    weight_format: WeightFormat,
    offset: Tensor | None = None,
) -> nn.Module:
    """A layer for `read_weight() - offset` and the bias of `linear`."""
    if weight_format.for_triton:
        weight = read_weight().to(weight_format.device)
        if offset is not None:
            weight = weight - offset.to(weight.device)
        return Int8Linear(weight, linear.bias)
    layer = QuantizedLinear(
        linear.out_features, linear.in_features, linear.bias, weight_format.bits
    )
    return QuantizationObserver(layer, read_weight, offset)


def copy_to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A contiguous copy. An integer tensor keeps its dtype."""
    if device.type == "cpu":
        return clone_to_huge_pages(tensor, dtype)
    tensor = tensor.to(device, copy=True)
    return tensor.to(dtype if tensor.is_floating_point() else tensor.dtype).contiguous()


def is_replaceable(module: nn.Module) -> bool:
    """Whether it is a plain nn.Linear or nn.Embedding, without code of its own."""
    has_hook = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module) in UPCAST_TYPES and not has_hook


def load_layer(
    module: nn.Module, read_weight: Callable[[], Tensor], weight_format: WeightFormat
) -> nn.Module:
    """Give a replaceable module its weight. Return that module, or its replacement."""
    if weight_format.bits and isinstance(module, nn.Linear):
        return build_quantized_layer(module, read_weight, weight_format)
    weight = read_weight()
    is_upcast = weight_format.keep_16_bit and weight.itemsize == 2
    dtype = weight.dtype if is_upcast else weight_format.dtype
    module.weight = nn.Parameter(copy_to_device(weight, weight_format.device, dtype))
    return build_upcast_module(module) if is_upcast else module


def load_lm_head(
    model: GPT, read_weight: Callable[[], Tensor], weight_format: WeightFormat
) -> nn.Module:
    """As `load_layer`. A head without a bias is mean-centered if it would be rounded."""
    head = model.lm_head
    if weight_format.bits:
        weight_format = replace(weight_format, bits=8)  # 4 bits would cost too much accuracy
        if head.bias is not None:
            return build_quantized_layer(head, read_weight, weight_format)
        mean = estimate_mean_row(read_weight())
        layer = build_quantized_layer(head, read_weight, weight_format, mean)
        return MeanCenteredLMHead(layer, mean)
    weight = read_weight()
    itemsize = weight_format.dtype.itemsize
    has_large_logits = model.config.bias  # from the bias of ln_f
    is_rounded = itemsize < weight.itemsize or (itemsize == 2 and has_large_logits)
    if is_rounded and head.bias is None:
        return build_centered_head(weight.to(weight_format.device), weight_format.dtype)
    if not model.config.tie_embeddings:
        return load_layer(head, lambda: weight, weight_format)
    head.weight = model.wte.weight
    return build_upcast_module(head) if isinstance(model.wte, UpcastEmbedding) else head


def load_weights(model: GPT, weights: Mapping[str, Tensor], weight_format: WeightFormat) -> None:
    """`weights` leaves out a tied head."""
    is_tied = model.config.tie_embeddings
    has_custom_head = not is_replaceable(model.lm_head)
    layers = {
        f"{name}.weight": module
        for name, module in model.named_modules(remove_duplicate=False)
        if is_replaceable(module) and f"{name}.weight" in weights
    }
    if is_tied and has_custom_head:  # that head needs the table in the activations' dtype
        layers.pop("wte.weight", None)

    # Biases load first, because a layer's replacement takes them over.
    other_tensors = {
        name: copy_to_device(weights[name], weight_format.device, weight_format.dtype)
        for name in weights
        if name not in layers
    }
    model.load_state_dict(other_tensors, strict=False, assign=True)
    layers.pop("lm_head.weight", None)
    for name, module in layers.items():
        layer = load_layer(module, partial(weights.__getitem__, name), weight_format)
        model.set_submodule(name.removesuffix(".weight"), layer)
    if not has_custom_head:
        read_weight = partial(weights.__getitem__, "wte.weight" if is_tied else "lm_head.weight")
        model.set_submodule("lm_head", load_lm_head(model, read_weight, weight_format))
    elif is_tied:
        model.lm_head.weight = model.wte.weight
    model.to(weight_format.device)
    if weight_format.bits and not weight_format.for_triton:
        calibrate_and_quantize(model)
