"""A model as a GGUF file for llama.cpp, written a tensor at a time."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from nanogqa.formats import families, rope_scaling
from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.formats.gguf_vocabulary import add_vocabulary
from nanogqa.formats.hf_state_dict import iter_hf_tensors
from nanogqa.model import GPTConfig, compute_rope_frequencies
from nanogqa.utils.console import log_message
from nanogqa.utils.optional import require_package

if TYPE_CHECKING:
    from gguf import GGUFWriter

TENSOR_TYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16", "q8_0": "Q8_0"}
QUANTIZE_CHUNK_ROWS = 2048


def select_architecture(config: GPTConfig) -> str:
    """llama.cpp's llama also runs Mistral and Phi-3, and takes any head_dim and optional biases."""
    family = families.select_family(config)
    has_custom_head_dim = config.n_head * config.head_dim != config.n_embd
    if family == "mistral" or (family == "qwen2" and has_custom_head_dim):
        return "llama"
    return family


def needs_frequency_divisors(config: GPTConfig) -> bool:
    """Whether GGUF's metadata cannot describe the RoPE frequencies, so that a tensor must."""
    rope_type = rope_scaling.get_rope_type(config)
    if rope_type != "yarn":
        return rope_type in ("llama3", "longrope")
    # llama.cpp b9222 has no truncate, and does not read the two betas from the file.
    scaling = (config.rope_scaling or {}) | rope_scaling.YARN_DEFAULTS
    default_frequencies = compute_rope_frequencies(replace(config, rope_scaling=scaling))
    return not default_frequencies.equal(compute_rope_frequencies(config))


def require_supported_rope(config: GPTConfig) -> None:
    architecture = select_architecture(config)
    if needs_frequency_divisors(config) and architecture != "llama":
        rope_type = rope_scaling.get_rope_type(config)
        detail = " with this beta_fast, beta_slow and truncate" if rope_type == "yarn" else ""
        raise ValueError(
            f"llama.cpp's {architecture} does not support rope_type={rope_type}{detail}. "
            "Use --format=hf."
        )


def add_rope_scaling(writer: "GGUFWriter", gguf: ModuleType, config: GPTConfig) -> None:
    scaling = config.rope_scaling or {}
    rope_type = rope_scaling.get_rope_type(config)
    attention_factor = scaling.get("attention_factor", 1)
    if rope_type == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(scaling["factor"])
    elif rope_type == "yarn" and not needs_frequency_divisors(config):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(scaling["factor"])
        writer.add_rope_scaling_orig_ctx_len(scaling[rope_scaling.ORIGINAL_CONTEXT])
        attention_factor /= rope_scaling.compute_yarn_scale(scaling["factor"])  # llama.cpp's own
    elif rope_type == "longrope":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
        writer.add_rope_scaling_orig_ctx_len(scaling[rope_scaling.ORIGINAL_CONTEXT])
        log_message(
            "llama.cpp selects LongRoPE's factors by --ctx-size, not by the sequence's length. "
            f"For the short ones, pass --ctx-size {config.short_context} or less."
        )
    if attention_factor != 1:
        writer.add_rope_scaling_attn_factors(attention_factor)


def iter_frequency_divisors(config: GPTConfig) -> Iterator[tuple[str, Tensor]]:
    scaling = config.rope_scaling or {}
    if rope_scaling.get_rope_type(config) == "longrope":
        yield "rope_factors_short.weight", torch.tensor(scaling["short_factor"]).float()
        yield "rope_factors_long.weight", torch.tensor(scaling["long_factor"]).float()
    elif needs_frequency_divisors(config):
        unscaled_frequencies = compute_rope_frequencies(replace(config, rope_scaling=None))
        yield "rope_freqs.weight", unscaled_frequencies / compute_rope_frequencies(config)


def add_hyperparameters(writer: "GGUFWriter", gguf: ModuleType, config: GPTConfig) -> None:
    writer.add_context_length(config.block_size)
    writer.add_embedding_length(config.n_embd)
    writer.add_block_count(config.n_layer)
    writer.add_feed_forward_length(config.n_hidden)
    writer.add_head_count(config.n_head)
    writer.add_head_count_kv(config.n_kv_head)
    if config.arch == "gpt2":
        writer.add_layer_norm_eps(config.norm_eps)
        if config.gelu == "none":
            log_message(
                "llama.cpp approximates this model's exact GELU, so its logits differ a little."
            )
        return
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    add_rope_scaling(writer, gguf, config)


def iter_tensors(source: Checkpoint, gguf: ModuleType, family: str) -> Iterator[tuple[str, Tensor]]:
    config = source.config
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.n_layer)
    for name, tensor in iter_hf_tensors(source, family, torch.float32):
        if family == "gpt2" and ".c_" in name:  # only transformers stores these transposed
            tensor = tensor.t()
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            # model.py's RoPE pairs rows i and i + d/2. llama.cpp's llama pairs rows 2i and 2i + 1.
            halves = tensor.unflatten(0, (-1, 2, config.head_dim // 2))
            tensor = halves.transpose(1, 2).flatten(0, 2)
        yield name_map.get_name(name, try_suffixes=(".weight", ".bias")), tensor
    yield from iter_frequency_divisors(config)


def select_tensor_type(name: str, tensor: Tensor, dtype: str) -> str:
    """llama.cpp needs float32 vectors and position embeddings, and Q8_0 rows in blocks of 32."""
    if tensor.dim() == 1 or name == "position_embd.weight":
        return "F32"
    return "F16" if dtype == "q8_0" and tensor.size(1) % 32 else TENSOR_TYPES[dtype]


def write_gguf(source: Checkpoint, path: Path, dtype: str) -> None:
    gguf = require_package("gguf", "--format=gguf")
    family = select_architecture(source.config)
    writer = gguf.GGUFWriter(path, family)
    add_hyperparameters(writer, gguf, source.config)
    add_vocabulary(writer, source.tokenizer, source.config.vocab_size)
    file_type = "ALL_F32" if dtype == "float32" else f"MOSTLY_{TENSOR_TYPES[dtype]}"
    writer.add_file_type(gguf.LlamaFileType[file_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, tensor in iter_tensors(source, gguf, family):  # the header lists every tensor
        tensor_type = gguf.GGMLQuantizationType[select_tensor_type(name, tensor, dtype)]
        if tensor_type.name == "F16" and tensor.abs().max() > torch.finfo(torch.float16).max:
            raise ValueError(f"{name} is not finite in float16. Try --dtype=float32.")
        block_elements, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
        nbytes = tensor.numel() // block_elements * block_bytes
        writer.add_tensor_info(name, tensor.shape, np.float32, nbytes, tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor in iter_tensors(source, gguf, family):
        tensor_type = gguf.GGMLQuantizationType[select_tensor_type(name, tensor, dtype)]
        chunks = tensor.split(QUANTIZE_CHUNK_ROWS)
        quantized = [gguf.quantize(chunk.contiguous().numpy(), tensor_type) for chunk in chunks]
        writer.write_tensor_data(np.concatenate(quantized))
    writer.close()
