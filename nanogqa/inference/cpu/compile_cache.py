"""Markers for what this machine has already done: built the CPU kernels, or verified a trace."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from nanogqa.utils.files import get_cache_directory

PACKAGE_DIRECTORY = Path(__file__).parent
SOURCES = sorted([*PACKAGE_DIRECTORY.glob("*.py"), PACKAGE_DIRECTORY.parent / "quantization.py"])
DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in SOURCES)).hexdigest()[:16]
BUILT = f"built in {PACKAGE_DIRECTORY.resolve()}"  # Numba's cache is beside the source
process_markers: set[str] = set()  # in case the cache directory is not writable


def get_marker_path(key: str) -> Path:
    return get_cache_directory("kernels") / DIGEST / hashlib.sha256(key.encode()).hexdigest()[:16]


def has_marker(key: str) -> bool:
    return key in process_markers or os.path.exists(get_marker_path(key))


def set_marker(key: str) -> None:
    if key not in process_markers:
        process_markers.add(key)
        with suppress(OSError):
            get_marker_path(key).parent.mkdir(parents=True, exist_ok=True)
            get_marker_path(key).touch()
