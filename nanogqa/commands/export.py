"""The `export` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nanogqa.configurator import Settings
from nanogqa.formats.export import GGUF_FILENAME, export_checkpoint
from nanogqa.formats.sources import load_checkpoint


@dataclass
class ExportConfig:
    """Write a model for transformers or llama.cpp: export --init_from=SOURCE --out_dir=DIR"""

    init_from: str = ""  # a run directory, a checkpoint, gpt2*, a hub id or its directory
    out_dir: str = ""  # for hf, a new or empty directory. gguf writes model.gguf in it
    format: Literal["hf", "gguf"] = "hf"  # hf is for transformers, and gguf for llama.cpp
    dtype: Literal["float32", "bfloat16", "float16", "q8_0"] | None = None  # auto: lossless


SETTINGS = (ExportConfig,)


def main(overrides: Settings) -> None:
    config = ExportConfig(**overrides)
    if not (config.init_from and config.out_dir):
        raise ValueError("export needs --init_from=SOURCE and --out_dir=DIR")
    directory = Path(config.out_dir)
    gguf_path = directory / GGUF_FILENAME
    as_gguf = config.format == "gguf"
    if config.dtype == "q8_0" and not as_gguf:
        raise ValueError("dtype=q8_0 requires --format=gguf")
    if as_gguf and gguf_path.exists():
        raise ValueError(f"{gguf_path} exists already. Change --out_dir.")
    if not as_gguf and any(path.name != ".partial" for path in directory.glob("*")):
        raise ValueError(f"{config.out_dir} is not empty. Change --out_dir.")
    export_checkpoint(load_checkpoint(config.init_from), directory, as_gguf, config.dtype)
    print(gguf_path if as_gguf else config.out_dir)
