"""Keeps CPU training fast while other programs compete for the cores.

OpenMP threads spin for milliseconds at each barrier, which is fastest on an idle machine. On a busy
one, a spinning thread occupies the core that the awaited thread needs, and a step takes several
times as long. GNU OpenMP stops spinning once it has more threads than there are cores, so during
contention this module adds idle ones. The number of working threads, and so the result, is
unchanged. A fixed low GOMP_SPINCOUNT would also slow an idle machine.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

import torch

POLL_INTERVAL_SECONDS = 0.2
# Seconds that this process's threads wait for a core, per second of wall time.
CONTENDED_WAIT_RATIO = 0.3
UNCONTENDED_WAIT_RATIO = 0.15


def read_run_queue_seconds() -> float:
    """The total time that this process's live threads have waited for a core."""
    nanoseconds = 0
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # the thread has exited
            nanoseconds += int((task / "schedstat").read_text().split()[1])
    return nanoseconds / 1e9


def hold_idle_threads(release: Event, thread_count: int) -> None:
    torch.set_num_threads(thread_count)  # a new thread inherits the last count that any thread set
    torch.zeros(2**20).add_(1)  # each thread that uses OpenMP gets its own workers
    release.wait()


def monitor_contention(stop: Event, thread_count: int) -> None:
    release = None  # an Event while idle threads are held
    previous_wait = read_run_queue_seconds()
    previous_time = time.monotonic()
    while not stop.wait(POLL_INTERVAL_SECONDS):
        wait = read_run_queue_seconds()
        now = time.monotonic()
        wait_ratio = (wait - previous_wait) / (now - previous_time)
        previous_wait = wait
        previous_time = now
        if release is None and wait_ratio > CONTENDED_WAIT_RATIO:
            release = Event()
            for _ in range(len(os.sched_getaffinity(0)) // (thread_count - 1)):
                Thread(target=hold_idle_threads, args=(release, thread_count), daemon=True).start()
        elif release and 0 <= wait_ratio < UNCONTENDED_WAIT_RATIO:  # negative if a thread exited
            release.set()
            release = None
    if release:
        release.set()


@contextmanager
def limit_openmp_spinning() -> Iterator[None]:
    stop = Event()
    thread_count = torch.get_num_threads()
    if thread_count > 1 and Path("/proc/self/schedstat").exists():
        Thread(target=monitor_contention, args=(stop, thread_count), daemon=True).start()
    try:
        yield
    finally:
        stop.set()
