"""The files of a run directory: its lock, best.pt and ckpt.pt, and archiving a previous run."""

import math
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import Tensor
from torch.utils._pytree import tree_leaves

from nanogqa.conversion.resume_state import remove_resume_states
from nanogqa.formats.checkpoint import Checkpoint, PlainData, move_to_cpu, to_plain_data
from nanogqa.formats.sources import CONVERSION_MARKER, read_checkpoint
from nanogqa.utils.console import log_message
from nanogqa.utils.files import atomic_write, link_or_copy
from nanogqa.utils.hardware import get_total_memory

# In the order that they are archived. A new run's files are moved in, in the reverse order.
RUN_FILENAMES = ("ckpt.pt", "best.pt", "metrics.jsonl", "loss.png", CONVERSION_MARKER)
MAX_COPY_FRACTION = 1 / 8  # of the host's memory. A larger checkpoint is written without a copy
Files = dict[Path, PlainData]


def can_hold_copy(files: Files) -> bool:
    sizes = {x.data_ptr(): x.nbytes for x in tree_leaves(files) if isinstance(x, Tensor)}
    return sum(sizes.values()) < MAX_COPY_FRACTION * get_total_memory(torch.device("cpu"))


class CheckpointManager:
    """For rank 0 only."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.best_loss = math.inf
        self.staging_directory = path / ".new-run"
        self.write_directory = path  # staging_directory, from stage_new_run() until the first save
        self.archive_directory: Path | None = None  # where the previous run was moved
        self.writer = ThreadPoolExecutor(1)
        self.pending_write: Future[None] | None = None

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Exclude other jobs. If the run finishes, remove a conversion's resume state."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise ValueError(f"another job is training in {self.path}. Set --out_dir.") from None
        with lock:
            shutil.rmtree(self.staging_directory, ignore_errors=True)  # left by a killed job
            try:
                yield
            finally:
                self.writer.shutdown()  # the lock is held until the last write has ended
                shutil.rmtree(self.staging_directory, ignore_errors=True)
                self.wait_for_write()
            remove_resume_states(self.path)
            (self.path / CONVERSION_MARKER).unlink(missing_ok=True)

    def stage_new_run(self) -> None:
        """A previous run's files are not moved until the first `save` succeeds."""
        self.staging_directory.mkdir()
        self.write_directory = self.staging_directory

    def commit_staged_run(self) -> None:
        """Move a previous run to the first free numbered sibling, and the staged run to `path`."""
        previous_names = [name for name in RUN_FILENAMES if (self.path / name).exists()]
        if previous_names:
            siblings = (Path(f"{self.path.resolve()}.{number}") for number in count(1))
            self.archive_directory = next(path for path in siblings if not path.exists())
            self.archive_directory.mkdir()
            for name in previous_names:
                (self.path / name).rename(self.archive_directory / name)
        for name in reversed(RUN_FILENAMES):
            if (self.staging_directory / name).exists():
                (self.staging_directory / name).rename(self.path / name)
        self.staging_directory.rmdir()
        self.write_directory = self.path
        if previous_names:
            log_message(f"The earlier run in {self.path} is kept as {self.archive_directory}")

    def restore_best_loss(self) -> None:
        if (self.path / "best.pt").exists():
            best_loss = read_checkpoint(self.path / "best.pt").val_loss
            self.best_loss = math.inf if best_loss is None else best_loss

    def save(
        self, checkpoint: Checkpoint, only_if_best: bool = False, may_defer: bool = False
    ) -> None:
        """Write best.pt if the loss is the lowest so far, then ckpt.pt, with the training state.

        With `may_defer`, a thread may write a copy of the tensors after this returns.
        """
        self.wait_for_write()
        best_path = self.write_directory / "best.pt"
        latest_path = self.write_directory / "ckpt.pt"
        loss = math.inf if checkpoint.val_loss is None else checkpoint.val_loss
        is_best = loss < self.best_loss or not best_path.exists()
        self.best_loss = min(loss, self.best_loss)
        if only_if_best and not is_best:
            return
        state = checkpoint.progress
        is_linked = is_best and state and not (state.optimizer or state.teacher)
        # to_plain_data seeds the global generator for its probe, so it must run in this thread.
        files = {latest_path: to_plain_data(checkpoint)}
        if is_linked:  # the two files would be almost identical
            files = {best_path: files[latest_path]}
        elif is_best:
            files = {best_path: to_plain_data(replace(checkpoint, progress=None))} | files

        # A new run's first save also moves metrics.jsonl, to which this thread appends.
        is_staged = self.write_directory == self.staging_directory
        is_deferred = may_defer and not is_staged and can_hold_copy(files)
        files = move_to_cpu(files, copy=is_deferred)

        def write_files() -> None:
            for path, data in files.items():
                with atomic_write(path) as file:
                    torch.save(data, file)
            if is_linked:
                link_or_copy(best_path, latest_path)

        if is_deferred:
            self.pending_write = self.writer.submit(write_files)
        else:
            write_files()
        if is_staged:
            self.commit_staged_run()

    def wait_for_write(self) -> None:
        """Wait for the deferred write, if there is one, and raise its error."""
        pending_write = self.pending_write
        self.pending_write = None
        if pending_write:
            pending_write.result()

    def check_write(self) -> None:
        """Raise the error of a deferred write that has failed, without waiting for one."""
        if self.pending_write and self.pending_write.done():
            self.wait_for_write()
