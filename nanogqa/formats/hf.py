"""A Hugging Face directory or hub id -> a Checkpoint whose tensors are read lazily."""

import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from nanogqa.formats import families
from nanogqa.formats.checkpoint import Checkpoint, HFMetadata, load_plain_data
from nanogqa.model import GPTConfig
from nanogqa.tokenizer import Tokenizer
from nanogqa.tokenizer.hf import load_model_spec
from nanogqa.utils import hardware, hub
from nanogqa.utils.console import log_message
from nanogqa.utils.files import read_json
from nanogqa.utils.optional import require_package

Reader = Callable[[], Tensor]
BUFFER_SUFFIXES = (".attn.bias", ".attn.masked_bias", ".inv_freq")  # saved, but not weights


class LazyWeights(Mapping[str, Tensor]):
    """Reads a tensor on each access and caches none, so that only one need be in memory."""

    def __init__(self, readers: dict[str, Reader]) -> None:
        self.readers = readers

    def __getitem__(self, name: str) -> Tensor:
        return self.readers[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)


def read_safetensor(file: Path, name: str) -> Tensor:
    """Each tensor has its own mapping of the file, which is unmapped when the tensor is freed."""
    with require_package("safetensors", f"Reading {file}").safe_open(file, "pt") as tensors:
        return tensors.get_tensor(name)


def open_weight_file(file: Path) -> dict[str, Reader]:
    if file.suffix != ".safetensors":
        if not zipfile.is_zipfile(file):
            raise ValueError(
                f"{file} is truncated, or in the format from before PyTorch 1.6, which cannot be "
                "opened safely. Download it again, as safetensors if you can."
            )
        tensors = load_plain_data(file)
        if not (isinstance(tensors, dict) and all(map(torch.is_tensor, tensors.values()))):
            raise ValueError(f"{file} does not contain a state dict")
        return {name: tensor.detach for name, tensor in tensors.items()}
    library = require_package("safetensors", f"Reading {file}")
    try:
        with library.safe_open(file, "pt") as tensors:
            return {name: partial(read_safetensor, file, name) for name in tensors.keys()}  # noqa: SIM118
    except library.SafetensorError as error:
        raise ValueError(f"{file} is truncated or corrupt ({error}). Download it again.") from error


def find_weight_files(source: str) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        path = hub.find_file(source, name)
        if path:
            return [path]
        index_path = hub.find_file(source, f"{name}.index.json")
        if index_path:
            shards = set(read_json(index_path).get("weight_map", {}).values())
            return [hub.require_file(source, shard) for shard in sorted(shards)]
    raise ValueError(f"{source} has no model.safetensors or pytorch_model.bin, and no shard index")


def read_concatenated(readers: list[Reader], is_transposed: bool) -> Tensor:
    parts = [read() for read in readers]
    weight = parts[0]
    if len(parts) > 1:
        shape = (sum(map(len, parts)), *weight.shape[1:])
        weight = torch.cat(parts, out=hardware.allocate_huge_pages(shape, weight.dtype))
    return weight.T if is_transposed else weight


def remove_output_biases(source: str, readers: dict[str, Reader]) -> None:
    """Llama's attention_bias is qkv_bias plus a bias on o_proj, which must be zero."""
    for name in [name for name in readers if name.endswith(".attn.c_proj.bias")]:
        if readers.pop(name)().any():
            raise ValueError(
                f"{source} has attention_bias=True with a nonzero o_proj.bias, "
                "which is not implemented"
            )


def remove_model_prefix(name: str) -> str:
    """A model that was saved without its LM head has no such prefix."""
    return name.removeprefix("transformer.").removeprefix("model.")


def build_readers(source: str, config: GPTConfig, family: str) -> dict[str, Reader]:
    """A reader for each weight of GPT. A tied lm_head has one only if it differs from wte."""
    hf_readers = {
        remove_model_prefix(name): reader
        for file in find_weight_files(source)
        for name, reader in open_weight_file(file).items()
    }
    readers: dict[str, Reader] = {}
    for name, hf_names, is_transposed in families.iter_weight_names(config, family):
        for hf_name in hf_names:
            if remove_model_prefix(hf_name) not in hf_readers:
                is_attention_bias = family == "llama" and name.endswith(".bias")
                reason = ", which attention_bias=True needs" if is_attention_bias else ""
                raise ValueError(f"{source} lacks the tensor {hf_name}{reason}")
        parts = [hf_readers.pop(remove_model_prefix(hf_name)) for hf_name in hf_names]
        readers[name] = partial(read_concatenated, parts, is_transposed)
    if family == "llama" and config.qkv_bias:
        remove_output_biases(source, readers)
    read_head = hf_readers.pop("lm_head.weight", None)
    if read_head and not read_head().equal(readers["wte.weight"]()):
        readers["lm_head.weight"] = read_head
    for hf_name in hf_readers:
        if not hf_name.endswith(BUFFER_SUFFIXES):
            raise ValueError(f"{source} has the tensor {hf_name}, whose feature is not implemented")
    return readers


def read_model(source: str) -> Checkpoint:
    hf_config = read_json(hub.require_file(source, "config.json"))
    config = families.from_hf_config(source, hf_config)
    family = hf_config["model_type"]
    if families.get_sliding_window(hf_config) == config.block_size:
        log_message(
            f"{source} has a sliding window, so block_size is capped at {config.block_size:,}."
        )
    generation = hub.read_json(source, "generation_config.json")
    config_eos = hf_config.get("eos_token_id", families.FAMILIES[family].eos)
    spec = load_model_spec(source, config.vocab_size, config_eos, generation.get("eos_token_id"))
    readers = build_readers(source, config, family)
    config.tie_embeddings = "lm_head.weight" not in readers
    dtype = str(readers["wte.weight"]().dtype).removeprefix("torch.")
    origin = HFMetadata(hf_config, generation, dtype)
    return Checkpoint(config, LazyWeights(readers), Tokenizer(spec), origin=origin)
