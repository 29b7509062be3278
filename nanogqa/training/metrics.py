"""A run's metrics: metrics.jsonl, its plot, and the wandb run that receives the same records."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nanogqa.configurator import Settings
from nanogqa.training.config import RunConfig
from nanogqa.utils.files import atomic_write

MetricsRecord = dict[str, Any]  # one line of metrics.jsonl


def read_metrics(directory: Path) -> list[MetricsRecord]:
    """A last line that a killed job left incomplete is skipped."""
    path = directory / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def append_metrics(directory: Path, record: MetricsRecord) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "metrics.jsonl").open("a") as file:
        print(json.dumps(record), file=file)


def truncate_metrics(directory: Path, last_step: int) -> None:
    records = [record for record in read_metrics(directory) if record["iter"] <= last_step]
    with atomic_write(directory / "metrics.jsonl") as file:
        file.writelines(f"{json.dumps(record)}\n".encode() for record in records)


def read_losses(directory: Path, key: str) -> dict[int, float]:
    """By step. Records of --eval_only are skipped, because they may be for another dataset."""
    records = [record for record in read_metrics(directory) if not record.get("eval_only")]
    return {record["iter"]: record[key] for record in records if key in record}


def get_validation_losses(directory: Path) -> dict[int, float]:
    return read_losses(directory, "val_loss")


def plot_losses(directory: Path) -> None:
    """Write loss.png, if matplotlib is installed."""
    if not find_spec("matplotlib"):
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4))
    axes = figure.add_subplot(xlabel="step", ylabel="loss (nats per token)")
    for key, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o-")):
        losses = read_losses(directory, key)
        axes.plot(list(losses), list(losses.values()), style, label=label)
    axes.legend()
    figure.savefig(directory / "loss.png")


@contextmanager
def open_wandb_run(
    cfg: RunConfig, run_id: str, settings: Settings
) -> Iterator[Callable[[MetricsRecord], None]]:
    """Yields the function that logs a record. Any exception marks the wandb run as failed."""
    import wandb

    Path(cfg.out_dir).mkdir(parents=True, exist_ok=True)
    try:
        wandb_run = wandb.init(
            project=cfg.wandb_project,
            name=cfg.wandb_run_name,
            id=run_id,
            resume="allow",
            config=settings,
            dir=cfg.out_dir,
        )
    except wandb.errors.Error as error:
        raise ValueError(f"wandb did not start: {error}") from error
    wandb_run.define_metric("*", step_metric="iter")
    exit_code = 1
    try:
        yield wandb_run.log
        exit_code = 0
    finally:
        wandb_run.finish(exit_code=exit_code)
