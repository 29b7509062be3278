"""A checkpoint's weights under a Hugging Face family's names, for both export formats."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nanogqa.formats import families
from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.formats.sources import build_uninitialized_model, get_validated_weights
from nanogqa.model import GPT


def iter_hf_tensors(
    source: Checkpoint, family: str, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    config = source.config
    weights = get_validated_weights(source, build_uninitialized_model(GPT, config))
    for name, hf_names, is_transposed in families.iter_weight_names(config, family):
        if name in weights:
            weight = weights[name]
        else:  # a bias that the family has and the model lacks
            weight = torch.zeros(len(weights[name.replace(".bias", ".weight")]))
        if name in ("wte.weight", "lm_head.weight"):
            weight = weight[: config.vocab_size]
        is_qkv = len(hf_names) == 3
        parts = weight.split(config.qkv_sizes) if is_qkv else weight.chunk(len(hf_names))
        for hf_name, part in zip(hf_names, parts, strict=True):
            part = part.T if is_transposed else part
            part = part.to(dtype, memory_format=torch.contiguous_format, copy=True)
            if not all(bound.isfinite() for bound in part.aminmax()):
                raise ValueError(f"{name} is not finite in {dtype}. Try --dtype=float32.")
            yield hf_name, part
