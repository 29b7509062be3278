"""The tables and the plot of `compare`, from the object that --json prints."""

import io

from nanogqa.utils.console import format_bytes, format_markdown_table
from nanogqa.utils.files import JSONObject
from nanogqa.utils.optional import require_package


def format_task_name(task: JSONObject) -> str:
    return f"{task['task']}: {task['metric']}, {task['examples']:,} examples"


def format_score(score: float, stderr: float | None) -> str:
    return f"{score:.3f}" if stderr is None else f"{score:.3f} ± {stderr:.3f}"


def format_single_model_table(report: JSONObject) -> str:
    rows = [
        {"": format_task_name(task), "Model": format_score(task["score"], task["stderr"])}
        for task in report["tasks"]
    ]
    return format_markdown_table(rows)


def format_table(report: JSONObject) -> str:
    def format_change(name: str, before: float, after: float, digits: int) -> tuple[str, ...]:
        return name, f"{before:.{digits}f}", f"{after:.{digits}f}", f"{after - before:+.{digits}f}"

    rows = [
        format_change("Loss (nats per token)", report["source_loss"], report["loss"], 3),
        ("KL divergence (nats per token)", "", "", f"{report['kl']:.3f}"),
        ("Top-1 agreement", "", "", f"{report['agreement']:.1%}"),
    ]
    for task in report["recall_by_distance"]:
        name = f"Recall: {task['test']}, {task['distance']} tokens back"
        rows.append(format_change(name, task["source_recall"], task["recall"], 2))
    source_bytes = report["source_kv_bytes_per_token"]
    model_bytes = report["kv_bytes_per_token"]
    ratio = f"{model_bytes / source_bytes:.2f}x"
    rows.append(
        ("KV cache per token", format_bytes(source_bytes), format_bytes(model_bytes), ratio)
    )
    for task in report["tasks"]:
        source_cell = format_score(task["source_score"], task["source_stderr"])
        model_cell = format_score(task["score"], task["stderr"])
        change = f"{task['score'] - task['source_score']:+.3f}"
        rows.append((format_task_name(task), source_cell, model_cell, change))
    columns = ("", "Source", "Model", "Change")
    return format_markdown_table([dict(zip(columns, row, strict=True)) for row in rows])


def plot_recall(report: JSONObject) -> bytes:
    """A PNG image."""
    figure_class = require_package("matplotlib.figure", "The plot").Figure
    figure = figure_class(figsize=(6.5, 4), layout="constrained")
    axes = figure.add_subplot(
        xlabel="distance (tokens)", ylabel="recall", xscale="log", ylim=(-0.03, 1.03)
    )
    added_loss = report["loss"] - report["source_loss"]
    axes.set_title(f"loss {added_loss:+.3f} nats, top-1 agreement {report['agreement']:.0%}")
    for test, color in (("copy", "C0"), ("passkey", "C1")):
        tasks = [task for task in report["recall_by_distance"] if task["test"] == test]
        if not tasks:
            continue
        distances = [task["distance"] for task in tasks]
        for key, style, label in (("source_recall", "o--", "source"), ("recall", "s-", "model")):
            recalls = [task[key] for task in tasks]
            axes.plot(distances, recalls, style, color=color, label=f"{test}, {label}")
    axes.legend()
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
