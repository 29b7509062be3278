"""`load`: any source as a model that is ready to generate."""

from collections.abc import Collection
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.formats.sources import (
    build_uninitialized_model,
    get_validated_weights,
    load_checkpoint,
)
from nanogqa.inference.selection import EngineConfig, get_preferred_engine
from nanogqa.inference.text_model import TextModel
from nanogqa.inference.weights import WeightFormat, load_weights
from nanogqa.tokenizer import Tokenizer
from nanogqa.utils import hardware
from nanogqa.utils.console import format_bytes, log_message
from nanogqa.utils.sizes import count_parameters

WEIGHT_BITS = {"float": 0, "int8": 8, "int4": 4}
CACHE_DTYPES = {"float": None, "float16": torch.float16, "int8": torch.int8}


def require_choice(name: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def select_device(name: str | None, engine: str, bits: int) -> torch.device:
    """The named device, or else the fastest one that has kernels for `engine` and `bits`."""
    device = hardware.select_device(name or ("cpu" if engine == "numba" else None))
    has_kernels = bits == 0 or device.type == "cpu" or (bits == 8 and device.type == "cuda")
    if name is None and not has_kernels:
        log_message(f"weights=int{bits} runs on the CPU, because it has no kernels for {device}.")
        return torch.device("cpu")
    return device


def select_weight_format(
    device: torch.device, dtype: str | None, bits: int, engine_config: EngineConfig
) -> WeightFormat:
    activation_dtype = hardware.select_dtype(dtype, device, training=False)
    for_triton = device.type == "cuda" or engine_config.engine == "triton"
    is_cpu_float32 = device.type == "cpu" and activation_dtype == torch.float32
    has_kernels = bits == 8 if for_triton else is_cpu_float32
    if bits and not has_kernels:
        alternative = ", or for --device=cuda" if bits == 8 else ""
        raise ValueError(
            f"weights=int{bits} has kernels only for --device=cpu --dtype=float32{alternative}"
        )
    engine = get_preferred_engine(engine_config, device, activation_dtype)
    uses_numba = engine == "numba" and find_spec("numba") is not None
    keep_16_bit = (bits > 0 and not for_triton) or (uses_numba and dtype is None)
    return WeightFormat(device, activation_dtype, bits, for_triton, keep_16_bit)


def build_text_model(checkpoint: Checkpoint, weight_format: WeightFormat) -> TextModel:
    bits = weight_format.bits
    parameter_count = count_parameters(checkpoint.config)
    float_bytes = parameter_count * weight_format.dtype.itemsize
    if bits:
        weight_bytes = parameter_count * (bits + 0.5) / 8
    elif weight_format.keep_16_bit:
        weight_bytes = parameter_count * checkpoint.weights["wte.weight"].itemsize
    else:
        weight_bytes = float_bytes
    hardware.require_memory(weight_format.device, "Try --weights=int8.", weights=weight_bytes)
    model = build_uninitialized_model(TextModel, checkpoint.config)
    load_weights(model, get_validated_weights(checkpoint, model), weight_format)
    if bits:
        sizes = f"{format_bytes(model.nbytes)}, not {format_bytes(float_bytes)}"
        log_message(f"int{bits}: the weights take {sizes}.")
    model.tokenizer = checkpoint.tokenizer
    model.origin = checkpoint.origin
    model.edits = checkpoint.edits
    return model.eval()


def load(
    source: str | Path | Checkpoint,
    device: str | None = None,
    dtype: str | None = None,
    weights: str | None = None,
    compile: bool | None = None,
    attention: str | None = None,
    cache: str | None = None,
    lookup: bool = False,
    engine: str = "auto",
) -> tuple[TextModel, Tokenizer]:
    """A model and its tokenizer. The arguments are sample.py's keys."""
    require_choice("weights", weights, WEIGHT_BITS)
    require_choice("cache", cache, CACHE_DTYPES)
    require_choice("attention", attention, ("sdpa", "triton"))
    require_choice("engine", engine, ("auto", "torch", "triton", "numba"))
    if (engine, attention) in (("triton", "sdpa"), ("numba", "triton")):
        raise ValueError(f"engine={engine} has its own attention kernel, not {attention}")
    bits = WEIGHT_BITS[weights or "float"]
    engine_config = EngineConfig(engine, compile, attention, lookup=lookup)
    target = select_device(device, engine, bits)
    weight_format = select_weight_format(target, dtype, bits, engine_config)
    if lookup and get_preferred_engine(engine_config, target, weight_format.dtype) != "numba":
        raise ValueError("lookup=True needs the numba engine, with device=cpu and dtype=float32")
    default_cache = "float16" if bits and not weight_format.for_triton else "float"

    checkpoint = source if isinstance(source, Checkpoint) else load_checkpoint(source)
    model = build_text_model(checkpoint, weight_format)
    model.name = "this model" if checkpoint is source else str(source)
    model.engine_config = replace(engine_config, cache_dtype=CACHE_DTYPES[cache or default_cache])
    if engine_config.strict_argument or attention == "triton":
        model.get_engine()  # raise now if the requested engine cannot run the model
    return model, checkpoint.tokenizer
