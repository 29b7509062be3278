"""Linear layers with 8-bit or 4-bit weights. Their `forward` defines what kernels must compute.

QuantizedLinear is for a CPU. Each group of 32 adjacent weights has a bfloat16 scale, so a weight
takes 8.5 or 4.5 bits. Inputs are quantized to 8 bits in the same groups, for integer products.
Before that, a scale for each column balances weights and inputs, which reduces outliers in either
(SmoothQuant, arXiv 2211.10438).

Int8Linear is for CUDA. It has one scale for each weight row, and its inputs stay floats.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import wrap_torch_function

from nanogqa.utils import hardware

GROUP_SIZE = 32  # columns that share a scale
TILE_ROWS = 32  # rows that are interleaved, four columns at a time, in the kernel's read order
QUANTIZE_CHUNK_ELEMENTS = 2**19  # a chunk of this size stays in the CPU's cache
SMOOTHING_EXPONENT = 1 / 3  # column scale = (weight RMS / input RMS) ** this


def quantize_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Integer levels from -127 to 127, and the scale of each vector along the last axis."""
    scale = x.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / 127
    return (x / scale).round_(), scale


def search_int4_scales(groups: Tensor) -> Tensor:
    """Of a few scales that put each group's largest weight near -8, the one with least error."""
    low = groups.amin(-1, keepdim=True)
    high = groups.amax(-1, keepdim=True)
    largest = torch.where(high > -low, high, low - 1e-30)
    best_scale = largest / -8
    best_gain = torch.zeros_like(largest)
    for level in (-7.0, -7.5, -8.0, -8.5):
        codes = (groups * (level / largest)).round_().clamp_(-8, 7)
        correlation = torch.linalg.vecdot(codes, groups)[..., None]
        fitted_scale = (
            correlation / torch.linalg.vecdot(codes, codes)[..., None]
        )  # by least squares
        gain = fitted_scale * correlation
        best_scale = fitted_scale.where(gain > best_gain, best_scale)
        best_gain = gain.fmax(best_gain)
    return best_scale


def pack_rows(rows: Tensor, bits: int, codes: Tensor, scales: Tensor) -> None:
    """Quantize whole tiles of rows into `codes` and `scales`. A code is a level + 2^(bits - 1)."""
    groups = rows.view(-1, TILE_ROWS, rows.size(1) // GROUP_SIZE, GROUP_SIZE)
    if bits == 8:  # 126.5 leaves room for rounding the scale
        scale = (groups.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / 126.5).bfloat16()
        levels = groups.div_(scale.float()).round_()
    else:  # a byte holds columns j and j + 16
        scale = search_int4_scales(groups).bfloat16()
        low, high = groups.div_(scale.float()).round_().clamp_(-8, 7).chunk(2, dim=-1)
        levels = torch.add(low, high, alpha=16).add_(8)
    quads = levels.to(torch.int8).view(torch.int32)  # PyTorch's cast to uint8 is far slower
    codes.view(torch.int32)[..., 0] = quads.permute(0, 2, 3, 1)
    codes ^= 128
    scales.copy_(scale[..., 0].mT)


def dequantize_rows(codes: Tensor, scales: Tensor) -> Tensor:
    """The float32 matrix, with its padding."""
    levels = codes.view(torch.int32)[..., 0].permute(0, 3, 1, 2).contiguous().view(torch.uint8)
    zero_point = 128 if levels.size(-1) == GROUP_SIZE else 8
    levels = levels if zero_point == 128 else torch.cat([levels & 15, levels >> 4], dim=-1)
    return levels.float().sub_(zero_point).mul_(scales.mT[..., None]).flatten(2).flatten(0, 1)


@wrap_torch_function(lambda x, *rest: (x,))  # so that an OpTrace sees one operation
def apply_quantized_linear(
    x: Tensor, codes: Tensor, scales: Tensor, column_scales: Tensor, out_features: int
) -> Tensor:
    padded = F.pad(x.float() * column_scales, (0, -len(column_scales) % GROUP_SIZE))
    levels, scale = quantize_int8(padded.unflatten(-1, (-1, GROUP_SIZE)))
    return F.linear((levels * scale).flatten(-2), dequantize_rows(codes, scales)[:out_features]).to(
        x.dtype
    )


def compute_relative_rms(rows: Tensor, minimum: float) -> Tensor:
    """Each column's RMS, divided by the mean over columns."""
    rms = rows.square().mean(0).sqrt()
    return (rms / (rms.mean() + 1e-30)).clamp(min=minimum)


class QuantizedLinear(nn.Module):
    def __init__(self, N: int, K: int, bias: Tensor | None, bits: int) -> None:
        """Allocate a weight (N, K), which `quantize_weight` then fills."""
        super().__init__()
        self.out_features = N
        self.bias = bias
        self.bits = bits
        self.column_scales = nn.Buffer(torch.ones(K, dtype=torch.float32))
        shape = -(-N // TILE_ROWS), -(-K // GROUP_SIZE)
        self.codes = nn.Buffer(
            hardware.allocate_huge_pages((*shape, bits, TILE_ROWS, 4), torch.uint8)
        )
        self.scales = nn.Buffer(hardware.allocate_huge_pages((*shape, TILE_ROWS), torch.bfloat16))

    def quantize_weight(self, weight: Tensor, x: Tensor, offset: Tensor | None = None) -> Tensor:
        """Quantize `weight - offset`, calibrated on inputs x. Return the unquantized output."""
        N, K = weight.shape
        weight = weight.detach()
        sample = weight[:: 1 + N // 256].float() - (0 if offset is None else offset)
        inputs = x.reshape(-1, K)  # with the first token, whose activations are the largest
        balance = compute_relative_rms(sample, 1e-3) / compute_relative_rms(inputs, 0.1)
        self.column_scales.copy_(balance**SMOOTHING_EXPONENT)

        def quantize_chunk(rows: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
            rows = rows.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            exact = F.linear(x, rows if offset is None else rows.sub_(offset))
            rows.div_(self.column_scales)
            padding = 0, -K % GROUP_SIZE, 0, -len(rows) % TILE_ROWS
            pack_rows(F.pad(rows, padding) if any(padding) else rows, self.bits, codes, scales)
            return exact

        tile_count = max(1, QUANTIZE_CHUNK_ELEMENTS // (TILE_ROWS * K))
        chunks = (
            weight.split(tile_count * TILE_ROWS),
            self.codes.split(tile_count),
            self.scales.split(tile_count),
        )
        exact = hardware.map_across_threads(quantize_chunk, *chunks)
        return torch.cat(exact, dim=-1) + (0 if self.bias is None else self.bias)

    def forward(self, x: Tensor) -> Tensor:
        y = apply_quantized_linear(
            x, self.codes, self.scales, self.column_scales, self.out_features
        )
        return y if self.bias is None else y + self.bias


class Int8Linear(nn.Module):
    """Byte j of word i in a row is the level of column j * word_count + i, plus 128.

    A kernel thus loads whole words, and each byte position multiplies a contiguous range of x.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        levels, scales = quantize_int8(F.pad(weight.detach().float(), (0, -self.in_features % 4)))
        planes = levels.add_(128).to(torch.uint8).view(self.out_features, 4, -1)
        self.words = nn.Buffer(planes.mT.flatten().view(torch.int32).view(self.out_features, -1))
        self.scales = nn.Buffer(scales[:, 0])
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        planes = (self.words.view(torch.int8) ^ -128).view(self.out_features, -1, 4).mT
        weight = planes.flatten(1)[:, : self.in_features] * self.scales[:, None]
        return F.linear(x, weight.to(x.dtype), self.bias)
