"""A fit's intermediate results on disk, from which the same command resumes after a kill."""

import hashlib
import shutil
import time
from pathlib import Path

import torch
from torch import Tensor

from nanogqa.formats.architecture import is_close
from nanogqa.formats.checkpoint import load_plain_data
from nanogqa.utils.files import atomic_write


class ResumeState:
    def __init__(
        self, run_directory: Path, key: object, signature: Tensor, save_interval: float = 0
    ) -> None:
        """`key` holds every input of the fit, and `signature` identifies model.py's behavior.

        The signature is not hashed with the key, because its rounding differs between machines.
        """
        self.save_interval = save_interval
        self.last_due_time = time.monotonic()
        digest = hashlib.sha256(repr(key).encode()).hexdigest()
        self.directory = run_directory / f".fit-{digest[:16]}"
        if "signature" in self and is_close(signature, self.load("signature", Tensor)):
            return
        if self.directory.exists():
            self.get_path("signature").unlink(missing_ok=True)  # first, in case of a kill
            shutil.rmtree(self.directory)
        self.save("signature", signature)

    def get_path(self, name: str) -> Path:
        return self.directory / f"{name}.pt"

    def __contains__(self, name: str) -> bool:
        return self.get_path(name).exists()

    def load[Data](self, name: str, data_type: type[Data]) -> Data:
        """`data_type` is for the type checker."""
        return load_plain_data(self.get_path(name), mmap=False)

    def is_save_due(self) -> bool:
        """For large states. True at most once in `save_interval` seconds."""
        if time.monotonic() - self.last_due_time < self.save_interval:
            return False
        self.last_due_time = time.monotonic()
        return True

    def save(self, name: str, data: object) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        with atomic_write(self.get_path(name)) as file:
            torch.save(data, file)


def remove_resume_states(run_directory: Path) -> None:
    """Delete the resume state of every fit in `run_directory`, whichever job wrote it."""
    for directory in run_directory.glob(".fit-" + "[0-9a-f]" * 16):
        shutil.rmtree(directory, ignore_errors=True)
