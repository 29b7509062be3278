"""Device and dtype selection, timing, peak throughput and memory allocation."""

import ctypes
import gc
import math
import mmap
import os
import platform
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import torch

from nanogqa.utils.console import format_bytes

# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first key in the GPU's name is used.
PEAK_TFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989,
    "B200": 2250, "A100": 312, "L40S": 362, "RTX 4090": 165,
}  # fmt: skip
MIN_MMAP_BYTES = 2**14  # a smaller mapping would waste too much of its last page


def select_device(name: str | None) -> torch.device:
    is_available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available() and os.environ.get("WORLD_SIZE", "1") == "1",
        "cpu": True,
    }
    available_types = [device_type for device_type in is_available if is_available[device_type]]
    if name is None or name == "auto":
        name = available_types[0]
    device_type, _, index = str(name).partition(":")
    if device_type not in available_types or not (index or "0").isdecimal():
        choices = ", ".join(available_types)
        raise ValueError(f"device {name} is not available here. Choose from: {choices}")
    if device_type != "cuda":
        return torch.device(device_type)
    gpu_index = int(os.environ.get("LOCAL_RANK", index or 0))
    gpu_count = torch.cuda.device_count()
    if gpu_index >= gpu_count:
        raise ValueError(f"there is no GPU {gpu_index}: this machine has {gpu_count}")
    torch.cuda.set_device(gpu_index)
    return torch.device("cuda", gpu_index)


@contextmanager
def avoid_cudnn_attention() -> Iterator[None]:
    """Within this context, SDPA uses the flash or the memory-efficient kernel on CUDA.

    cuDNN builds a plan for each new shape, and has open reports of wrong results with a mask and
    in decoding (PyTorch issues 193893 and 196678).
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def select_dtype(name: str | None, device: torch.device, training: bool) -> torch.dtype:
    """By default 16 bits on a GPU, and for training on a CPU that has bfloat16 instructions."""
    if name is None and device.type == "cuda":
        name = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    elif name is None:
        has_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        name = "bfloat16" if training and has_bfloat16 else "float32"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def create_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    is_16_bit = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_16_bit else None, enabled=is_16_bit)


def get_synchronized_time(device: torch.device) -> float:
    """time.perf_counter(), after all work queued on `device` has finished."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def get_peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak * 1e12 for gpu_name, peak in PEAK_TFLOPS.items() if gpu_name in name), None)


def measure_bandwidth(device: torch.device) -> float:
    """The bytes per second that a CUDA device reads, from the fastest of ten sums over 2 GiB."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    x = torch.ones(min(2**31, free_bytes // 2) // 4, dtype=torch.float32, device=device)
    events = [torch.Event(device, enable_timing=True) for _ in range(11)]
    for event in events:
        x.sum()
        event.record()
    events[-1].synchronize()
    return 1000 * x.nbytes / min(start.elapsed_time(end) for start, end in pairwise(events))


def select_device_for_size(device: torch.device, size: float) -> torch.device:
    """`device`, or the CPU if `device` is a GPU with less than `size` bytes of memory."""
    if device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory < size:
        return torch.device("cpu")
    return device


def get_total_memory(device: torch.device) -> float:
    """The bytes of GPU memory, or of RAM within any cgroup limit. Infinite if unknown."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):
        return math.inf
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cgroup_path = Path("/sys/fs/cgroup/memory.max")
    limit = cgroup_path.read_text().strip() if cgroup_path.exists() else "max"
    return min(physical_bytes, int(limit)) if limit.isdecimal() else physical_bytes


def require_memory(device: torch.device, remedy: str, **sizes: float) -> None:
    """Raise MemoryError if the `sizes`, in bytes, exceed the device's memory together."""
    total = get_total_memory(device)
    if sum(sizes.values()) > total:
        parts = " + ".join(f"{format_bytes(size)} of {name}" for name, size in sizes.items())
        raise MemoryError(f"this needs {parts}, but {device} has {format_bytes(total)}. {remedy}")


def map_across_threads[T](function: Callable[..., T], *iterables: Iterable[object]) -> list[T]:
    """`map` on a thread pool, with PyTorch's intra-op parallelism off in each worker.

    For small tensors this is faster than intra-op parallelism, which moves data between CPU caches.
    """
    thread_count = torch.get_num_threads()
    pool = ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        with pool:
            return list(pool.map(function, *iterables))
    finally:
        torch.set_num_threads(thread_count)


def allocate_huge_pages(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Zeros in Linux's 2 MB transparent huge pages, which reduce page faults and TLB misses.

    Smaller tensors share such pages if they are all allocated before any is written.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < MIN_MMAP_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(shape, dtype=dtype)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel may be built without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(*shape)


def keep_freed_memory() -> None:
    """Stop malloc from returning freed pages, which each training step would fault in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1  # M_TRIM_THRESHOLD in malloc.h
        mmap_threshold = -3  # M_MMAP_THRESHOLD
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)  # larger blocks are still returned


def return_freed_memory() -> None:
    """Return free heap pages to the OS, between stages that allocate tensors of different sizes."""
    gc.collect(1)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
