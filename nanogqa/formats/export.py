"""A Checkpoint -> a directory that transformers loads, or a GGUF file for llama.cpp."""

import json
import shutil
from pathlib import Path

import torch

from nanogqa.formats import families, gguf
from nanogqa.formats.checkpoint import Checkpoint, HFMetadata
from nanogqa.formats.export_support import require_exportable, select_hf_family
from nanogqa.formats.hf_state_dict import iter_hf_tensors
from nanogqa.tokenizer.hf_export import build_tokenizer_files
from nanogqa.utils.files import stage_directory
from nanogqa.utils.optional import require_package

GGUF_FILENAME = "model.gguf"


def select_lossless_dtype(source: Checkpoint, as_gguf: bool) -> str:
    """The dtype of the imported model if it still represents every weight exactly, or float32."""
    if source.origin is None or (as_gguf and source.origin.dtype not in gguf.TENSOR_TYPES):
        return "float32"
    dtype = getattr(torch, source.origin.dtype)
    is_exact = all(weight.to(dtype).to(weight).equal(weight) for weight in source.weights.values())
    return source.origin.dtype if is_exact else "float32"


def write_hf(source: Checkpoint, directory: Path, dtype: str) -> None:
    save_file = require_package("safetensors.torch", "Exporting").save_file
    origin = source.origin or HFMetadata({}, {}, dtype)
    tokenizer = source.tokenizer
    bos = {"bos_token_id": tokenizer.eos if tokenizer.bos is None else tokenizer.bos}
    family = select_hf_family(source.config, tokenizer, source.origin)
    config = bos | families.to_hf_config(source.config, origin.config, family)
    config |= {"eos_token_id": tokenizer.eos, "dtype": dtype}
    eos = tokenizer.eos_ids if len(tokenizer.eos_ids) > 1 else tokenizer.eos
    generation = (origin.generation or bos) | {"eos_token_id": eos}
    texts = build_tokenizer_files(tokenizer) | {
        "config.json": json.dumps(config, indent=2),
        "generation_config.json": json.dumps(generation, indent=2),
    }
    for name, text in texts.items():
        (directory / name).write_bytes(text.encode())
    tensors = dict(iter_hf_tensors(source, family, getattr(torch, dtype)))
    try:
        save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    except require_package("safetensors", "Exporting").SafetensorError as error:
        raise OSError(f"could not write model.safetensors: {error}") from error
    # save_file ignores the umask.
    shutil.copymode(directory / "config.json", directory / "model.safetensors")


def export_checkpoint(
    source: Checkpoint, directory: Path, as_gguf: bool, dtype: str | None
) -> None:
    """A `dtype` of None selects a lossless one."""
    require_exportable(source.config, source.tokenizer, source.origin, source.edits, as_gguf)
    dtype = dtype or select_lossless_dtype(source, as_gguf)
    with stage_directory(directory) as staging:
        if as_gguf:
            gguf.write_gguf(source, staging / GGUF_FILENAME, dtype)
        else:
            write_hf(source, staging, dtype)
