"""The ranks of a torchrun job, and their collective operations. Without torchrun there is one."""

import gc
import math
import os
import signal
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Self, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from nanogqa.utils import hardware


def get_env_int(name: str) -> int:
    return int(os.environ.get(name, 0))


def create_group(backend: str, timeout: timedelta) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend=backend, timeout=timeout))


class StopRequest(Exception):
    """Raised on every rank once any rank has received SIGINT or SIGTERM."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


class DistributedContext:
    """Every rank must call each method, in the same order."""

    def __init__(self) -> None:
        self.rank = 0
        self.world_size = 1
        self.device = torch.device("cpu")
        # For Python objects and the stop signal. It uses gloo, so it never waits for a GPU.
        self.control_group: dist.ProcessGroup | None = None
        self.device_group: dist.ProcessGroup | None = None  # for tensors on self.device
        self.pending_signal = 0
        self.is_in_rank_zero_call = False

    def __enter__(self) -> Self:
        if get_env_int("WORLD_SIZE") > 1:
            store, self.rank, self.world_size = next(rendezvous("env://"))
            store = PrefixStore(self.exchange_attempt_id(store), store)
            try:
                dist.init_process_group(
                    "gloo", store=store, rank=self.rank, world_size=self.world_size
                )
            except RuntimeError as error:
                raise ConnectionError(
                    f"rank {self.rank} could not connect over gloo, which every job needs, with or "
                    "without NCCL. On each node, set GLOO_SOCKET_IFNAME to a network interface "
                    f"that the other nodes can reach. The cause: {error}"
                ) from error
            # The other ranks wait while rank 0 tokenizes a corpus or converts a model.
            self.control_group = create_group("gloo", timedelta(days=1))
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        # After an error, other ranks may be blocked in a collective, and destroying would hang.
        if self.world_size > 1 and error_type in (None, SystemExit):
            # Free the groups now: a gloo thread that is still running at exit aborts the process.
            self.control_group = None
            self.device_group = None
            dist.destroy_process_group()
            gc.collect()

    def exchange_attempt_id(self, store: Store) -> str:
        """A key prefix that is the same on all ranks, and new after each restart.

        torchrun's store keeps the addresses of dead workers, and its restart count can differ
        between nodes.
        """
        own_id = uuid.uuid4().hex
        if self.rank != 0:
            store.set(f"requests/{self.rank}", own_id)
            attempt_id = store.get(f"responses/{own_id}").decode()
            store.add(f"{attempt_id}/joined", 1)
            return attempt_id
        while store.add(f"{own_id}/joined", 0) < self.world_size - 1:
            for rank in range(1, self.world_size):
                request_id = store.get(f"requests/{rank}").decode()
                store.set(f"responses/{request_id}", own_id)
            time.sleep(0.02)
        return own_id

    def init_device(self, device_name: str | None, backend: str | None) -> torch.device:
        """Select this rank's device, and create the process group for tensors on it."""
        self.device = hardware.select_device(device_name)
        if self.world_size > 1:
            backend = backend or ("nccl" if self.device.type == "cuda" else "gloo")
            if backend == "nccl" and self.device.type != "cuda":
                raise ValueError("backend=nccl needs CUDA. Use gloo, or leave backend unset.")
            self.device_group = create_group(backend, timedelta(minutes=30))
        return self.device

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Return rank 0's `function()` on every rank. If it raises, every rank exits. Reentrant."""
        if self.world_size == 1 or self.is_in_rank_zero_call:
            return function()
        results: list[T] = []  # stays empty if `function` raises
        self.is_in_rank_zero_call = True
        try:
            if self.rank == 0:
                results.append(function())
        finally:
            self.is_in_rank_zero_call = False
            message = [results]
            dist.broadcast_object_list(message, src=0, group=self.control_group)
        if not message[0]:
            raise SystemExit(1)
        return results[0] if self.rank == 0 else message[0][0]

    def reduce_max(self, value: int) -> int:
        if self.world_size == 1:
            return value
        tensor = torch.tensor(value)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.control_group)
        return int(tensor)

    def reduce_sum(self, value: Tensor) -> float:
        if self.world_size > 1:
            dist.all_reduce(value, group=self.device_group)
        return value.item()

    def map_across_ranks(self, function: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        """`function(batch)`, with each rank computing one slice of the first dimension."""
        if self.world_size == 1:
            return function(batch)
        slice_size = math.ceil(len(batch) / self.world_size)
        local = function(batch[self.rank * slice_size : (self.rank + 1) * slice_size])
        padded = torch.cat([local, local.new_zeros(slice_size - len(local), *local.shape[1:])])
        gathered = padded.new_empty(self.world_size, *padded.shape)
        dist.all_gather(list(gathered), padded, group=self.device_group)
        return gathered.flatten(0, 1)[: len(batch)]

    def may_be_restart(self) -> bool:
        """Whether torchrun or SLURM may be running this command again."""
        # torchrun does not count a node's return as a restart, so any multi-node launch may be one.
        is_multi_node = get_env_int("GROUP_WORLD_SIZE") > 1
        is_elastic = is_multi_node and get_env_int("TORCHELASTIC_MAX_RESTARTS") > 0
        count = get_env_int("TORCHELASTIC_RESTART_COUNT") + get_env_int("SLURM_RESTART_COUNT")
        return self.reduce_max(count + is_elastic) > 0

    def check_stop_signal(self) -> None:
        """Raise StopRequest if any rank has a deferred signal."""
        signal_number = self.reduce_max(self.pending_signal)
        if signal_number:
            raise StopRequest(signal_number)

    @contextmanager
    def defer_stop_signals(self) -> Iterator[None]:
        """Hold SIGINT and SIGTERM until `check_stop_signal`, so that the caller can save first."""

        def record_signal(signal_number: int, _frame: object) -> None:
            self.pending_signal = signal_number

        previous_handlers = {
            signal_number: signal.signal(signal_number, record_signal)
            for signal_number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)
