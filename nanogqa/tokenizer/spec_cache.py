"""A disk cache of Hugging Face models' tokenizer specs.

Building a spec imports transformers, which takes several times longer than loading a small model.
The cache is optional: an unreadable entry is a miss, and a failed write is ignored.
"""

import hashlib
import json
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from nanogqa.tokenizer import Spec
from nanogqa.utils.files import atomic_write, get_cache_directory

CACHE_VERSION = 1  # increment it when hf.build_model_spec changes its result
PACKAGES = ("transformers", "tokenizers", "sentencepiece")  # their versions can change a spec


def get_package_versions() -> dict[str, list[str]]:
    """Imports nothing. A package that is not installed has an empty list."""
    return {
        name: [distribution.version for distribution in metadata.distributions(name=name)]
        for name in PACKAGES
    }


def get_entry_path(paths: dict[str, Path], arguments: list[object]) -> Path:
    """The key covers the files' contents, the package versions and the other `arguments`."""
    digests = {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in paths.items()}
    key = json.dumps([CACHE_VERSION, get_package_versions(), digests, arguments])
    return get_cache_directory("tokenizers") / f"{hashlib.sha256(key.encode()).hexdigest()}.json"


def read_entry(path: Path) -> tuple[Spec, list[str]] | None:
    """The arguments of `write_entry`, or None on a miss."""
    try:
        entry = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return entry["spec"], entry["removed_tokens"]


def write_entry(path: Path, spec: Spec, removed_tokens: list[str]) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps({"spec": spec, "removed_tokens": removed_tokens}).encode())
