"""Reading text and JSON files, and writing files and directories atomically."""

import bz2
import gzip
import hashlib
import io
import json
import lzma
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO, TextIO

from filelock import FileLock, Timeout

from nanogqa.utils.optional import require_package

JSONObject = dict[str, Any]
REPORT_MANIFEST = ".nanogqa-written"  # the SHA-256 of each report written to its directory


def get_cache_directory(name: str) -> Path:
    """The subdirectory `name` of the cache. It may not exist, and may not be writable."""
    return Path(os.environ.get("NANOGQA_CACHE") or Path.home() / ".cache/nanogqa") / name


def require_version(path: Path, version: object, max_version: int) -> None:
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"{path} has no valid format_version: expected 1 or more, got {version!r}")
    if version > max_version:
        raise ValueError(
            f"{path} has format_version {version}, and this nanogqa reads up to {max_version}. "
            "Upgrade nanogqa."
        )


def open_zstd(path: Path) -> IO[bytes]:
    return require_package("pyarrow", "Reading .zst").input_stream(path, compression="zstd")


DECOMPRESSORS: dict[str, Callable[[Path], IO[bytes] | gzip.GzipFile]] = {
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
    ".zst": open_zstd,
}


def get_uncompressed_suffix(path: Path) -> str:
    """The lowercase suffix, ignoring a compression suffix: .jsonl for a.JSONL.gz."""
    return (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8 file, decompressing it, removing its BOM and normalizing its line endings."""
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    try:
        stream = decompress(path) if decompress else path.open("rb")
        with io.TextIOWrapper(stream, "utf-8-sig") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if not decompress:
            raise
        raise ValueError(f"{path} is not a valid {path.suffix} file: {error}") from error
    except UnicodeDecodeError as error:
        cause = f"byte 0x{error.object[error.start]:02x}: {error.reason}"
        raise ValueError(f"{path} is not UTF-8 text ({cause}). Save it as UTF-8.") from error


def read_json(path: Path) -> JSONObject:
    with open_text(path) as file:
        try:
            contents = json.load(file)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(contents, dict):
        raise ValueError(f"{path} must contain a JSON object, not a {type(contents).__name__}")
    return contents


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """After a crash or a full disk, `path` has either its old or its complete new contents."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        cause: BaseException = error
        while not isinstance(cause, OSError) and cause.__context__:  # torch.save wraps OSError
            cause = cause.__context__
        raise OSError(f"could not write {path}: {cause}") from error
    finally:
        partial.unlink(missing_ok=True)


def link_or_copy(source: Path, path: Path) -> None:
    """Hard-link `source` to `path`, or copy it if the file system has no hard links."""
    partial = path.with_name(f"{path.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        partial.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, partial)
    partial.replace(path)


def check_safe_to_overwrite(path: Path) -> None:
    """Raise if `path` exists, unless `write_report` wrote it and it is unmodified."""
    manifest = path.with_name(REPORT_MANIFEST)
    digests = manifest.read_text().split() if manifest.exists() else []
    if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() not in digests:
        raise ValueError(
            f"refusing to overwrite {path}: its SHA-256 is not listed in {manifest}. "
            "Move the file, or change --out_dir or --plot."
        )


def write_report(path: Path, content: bytes) -> None:
    check_safe_to_overwrite(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(REPORT_MANIFEST).open("a") as manifest:
        print(hashlib.sha256(content).hexdigest(), file=manifest)
    with atomic_write(path) as file:
        file.write(content)


@contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """Yield a hidden staging directory, whose files move to `directory` if no exception occurs.

    The next call removes the staging files of a killed job.
    """
    directory = directory.resolve()
    existed = directory.exists()
    staging = (
        directory / ".partial" if existed else directory.with_name(f".{directory.name}.partial")
    )
    staging.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(staging / ".lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another job is writing {directory}") from None
    with lock:
        try:
            shutil.rmtree(staging / "files", ignore_errors=True)
            (staging / "files").mkdir()
            yield staging / "files"
            if not existed:
                (staging / "files").rename(directory)
            # config.json is moved last, because no loader accepts a directory without it.
            for file in sorted(staging.glob("files/*"), key=lambda f: f.name == "config.json"):
                file.rename(directory / file.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
