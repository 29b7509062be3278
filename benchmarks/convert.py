"""The added loss and copy recall of a conversion, and of its distillation, on held-out texts.

Each result is `train.py` in a process of its own. With --out_dir, a second run reuses them.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from benchmarks.common import run_script_with_memory
from nanogqa import configurator, load
from nanogqa.conversion.pooling import Pool
from nanogqa.corpus.batches import Split
from nanogqa.corpus.prepare import prepare_corpus
from nanogqa.evaluation import quality
from nanogqa.formats.sources import load_checkpoint

COPY_DISTANCES = (20, 800)  # in tokens
WINDOW_LENGTH = 1024


@dataclass
class ConvertBenchmark:
    """python -m benchmarks.convert --unseen=wikitext2-valid.txt --unseen=tinyshakespeare.txt"""

    model: str = "gpt2"  # any source
    unseen: tuple[str, ...] = ()  # files or directories, whose last 10% is scored; repeat the flag
    text: str = ""  # a dataset to mix into the calibration, which is scored too
    heads: tuple[int, ...] = (4,)  # the target values of n_kv_head
    pools: tuple[Pool, ...] = ("fit",)  # the methods
    distill_tokens: tuple[int, ...] = ()  # budgets, each distilled from the converted model
    windows: int = 8  # of 1,024 tokens, evenly spaced over each text
    out_dir: str | None = None  # keeps the converted models


def run_training(directory: Path, *flags: str) -> str:
    """Returns the wall time and peak memory, formatted. A finished run is reused."""
    path = directory / "benchmark.txt"
    if not path.exists():
        seconds, peak_bytes, lines = run_script_with_memory(
            "train.py", *flags, f"--out_dir={directory}"
        )
        print(*lines, sep="\n", flush=True)
        path.write_text(f"{seconds:.0f} s, {peak_bytes / 1e9:.1f} GB")
    return path.read_text()


def iter_runs(config: ConvertBenchmark, root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each run's directory and flags."""
    for n_kv_head, pool in product(config.heads, config.pools):
        directory = root / f"kv{n_kv_head}-{pool}"
        flags = [f"--init_from={config.model}", f"--n_kv_head={n_kv_head}", f"--pool={pool}"]
        if config.text:
            flags.append(f"--dataset={config.text}")
        yield directory, [*flags, "--max_iters=0"]
        for token_count in config.distill_tokens:
            flags = [f"--init_from={directory}", f"--teacher={config.model}"]
            yield Path(f"{directory}-{token_count}"), [*flags, f"--distill_tokens={token_count}"]


def main(overrides: configurator.Settings) -> None:
    config = ConvertBenchmark(**overrides)
    tokenizer = load_checkpoint(config.model).tokenizer
    eval_sets = []
    for dataset in filter(None, [config.text, *config.unseen]):
        split = Split(prepare_corpus(dataset, tokenizer.spec), "val", WINDOW_LENGTH)
        eval_sets.append(quality.build_eval_set(tokenizer, split, config.windows, WINDOW_LENGTH, 0))
    recall_set = quality.build_eval_set(tokenizer, None, 1, WINDOW_LENGTH, 4)
    recall_set.recall_tasks = [
        task
        for task in recall_set.recall_tasks
        if task.test == "copy" and task.distance in COPY_DISTANCES
    ]

    def evaluate_source(source: str) -> tuple[list[float], str]:
        """The loss on each text, and the formatted copy recall."""
        model, _ = load(source)
        recall = quality.evaluate_model(model, recall_set).recall
        losses = [quality.evaluate_model(model, eval_set).loss for eval_set in eval_sets]
        return losses, ", ".join(f"{recall['copy', distance]:.2f}" for distance in COPY_DISTANCES)

    source_losses, recall = evaluate_source(config.model)
    cells = ", ".join(f"{loss:.3f}" for loss in source_losses)
    print(f"{config.model}: loss {cells}; copy recall at {COPY_DISTANCES}: {recall}", flush=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(config.out_dir or temporary_directory).resolve()
        for directory, flags in iter_runs(config, root):
            label = f"{directory.name}, {run_training(directory, *flags)}"
            losses, recall = evaluate_source(str(directory))
            pairs = zip(losses, source_losses, strict=True)
            cells = ", ".join(f"{loss - source_loss:+.3f}" for loss, source_loss in pairs)
            print(f"{label}: {cells}; copy recall {recall}", flush=True)


if __name__ == "__main__":
    configurator.run_command(main, ConvertBenchmark)
