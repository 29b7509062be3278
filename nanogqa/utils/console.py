"""Console output: results on stdout, progress and warnings on stderr."""

import os
import sys
import threading
from typing import TextIO

from tqdm import tqdm

# tqdm's default lock is a named semaphore, which starts a helper process and outlives a killed job.
tqdm.set_lock(threading.RLock())


def print_result(message: str, file: TextIO | None = None) -> None:
    """Print on rank 0 only, above any progress bar."""
    if os.environ.get("RANK", "0") == "0":
        with tqdm.external_write_mode(file):
            print(message, file=file, flush=True)


def log_message(message: str) -> None:
    print_result(message, sys.stderr)


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def format_rate(per_second: float) -> str:
    """Three significant digits below 100, and otherwise an integer."""
    return f"{per_second:.3g}" if per_second < 100 else f"{per_second:,.0f}"


def format_markdown_table(rows: list[dict[str, str]]) -> str:
    """Each row maps column names to cells. Cells are padded, so that a terminal aligns them."""
    widths = {
        column: max(3, len(column), *(len(row[column]) for row in rows)) for column in rows[0]
    }
    header = {column: column for column in widths}
    separator = {column: "-" * width for column, width in widths.items()}
    lines = []
    for row in (header, separator, *rows):
        cells = [row[column].rjust(width) for column, width in widths.items()]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
