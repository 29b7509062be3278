"""A pretrained model's sweep as tables, figures and a recommendation."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from nanogqa.commands.sweep import plotting
from nanogqa.commands.sweep.common import SweepConfig
from nanogqa.commands.sweep.grid import format_choice, format_edge_warnings, format_value
from nanogqa.commands.sweep.intervals import Estimate
from nanogqa.configurator import Settings
from nanogqa.training.metrics import get_validation_losses
from nanogqa.utils.console import format_bytes, format_markdown_table, format_rate
from nanogqa.utils.files import JSONObject

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CACHE_LABELS = {"float16": "16-bit", "int8": "8-bit"}
METHOD_NOTE = "One conversion each, so no confidence interval."
Row = JSONObject  # an entry of "runs" or "grid" in results.json. The source's rows come first


def get_added_loss(row: Row) -> float:
    return row["loss"] - row["source_loss"]


def get_recall(row: Row) -> float:
    return row["recall"]


def format_recommendation(rows: list[Row], tolerance: float) -> str:
    candidates = [row for row in rows if get_added_loss(row) <= tolerance] or rows[:1]
    best = min(candidates, key=lambda row: row["kv_bytes_per_token"])
    return (
        f"The smallest cache within {tolerance} nats of the source is "
        f"n_kv_head={best['n_kv_head']} with the {CACHE_LABELS[best['cache']]} cache: "
        f"{best['kv_bytes_per_token'] / rows[0]['kv_bytes_per_token']:.0%} of the bytes, and "
        f"recall {best['recall']:.2f} against {best['source_recall']:.2f}. "
        "--tolerance sets that limit."
    )


def format_grid_paragraphs(rows: list[Row], candidates: list[Row], key: str) -> list[str]:
    cells_by_value: dict[str, dict[str, str]] = defaultdict(dict)
    for candidate in candidates:
        loss = candidate["loss"]
        cell = "diverged" if loss is None else f"{loss - rows[0]['source_loss']:+.3f}"
        value = format_value(candidate["value"])
        cells_by_value[value][f"n_kv_head={candidate['n_kv_head']}"] = cell
    return [
        *format_edge_warnings(key, {row["n_kv_head"]: row.get("grid_edge") for row in rows}),
        f"## Each {key}",
        "Each n_kv_head takes the value with the lowest added loss, with the 16-bit cache.",
        format_markdown_table([{key: value} | cells for value, cells in cells_by_value.items()]),
    ]


def format_report(rows: list[Row], candidates: list[Row], settings: Settings) -> str:
    key = settings["vary"]
    table = []
    for row in rows:
        cells = {"K/V heads": str(row["n_kv_head"])}
        if key:
            cells[key] = format_choice(row["value"], row["grid_edge"]) if "value" in row else ""
        cells |= {
            "Cache": CACHE_LABELS[row["cache"]],
            "Cache/token": format_bytes(row["kv_bytes_per_token"]),
            "Added loss": f"{get_added_loss(row):+.3f}",
            "KL": f"{row['kl']:.3f}",
            "Agreement": f"{row['agreement']:.0%}",
            "Recall": f"{row['recall']:.2f}",
        }
        table.append(cells)
    paragraphs = [
        f"# How many K/V heads for {settings['init_from']}?",
        format_recommendation(rows, settings["tolerance"]),
        format_markdown_table(table),
        f"Loss and KL are nats per token of {settings['text']}. {METHOD_NOTE}",
    ]
    if key:
        paragraphs += format_grid_paragraphs(rows, candidates, key)
    else:
        diverged = [candidate for candidate in candidates if candidate["loss"] is None]
        paragraphs += [f"n_kv_head={candidate['n_kv_head']} diverged." for candidate in diverged]
    return "\n\n".join(paragraphs)


def format_speed_section(rows: list[Row], config: SweepConfig) -> str:
    table = [
        {
            "K/V heads": str(row["n_kv_head"]),
            "Cache": CACHE_LABELS[row["cache"]],
            "Bytes": format_bytes(row["kv_cache_bytes"]),
            "Tokens/sec": format_rate(row["decode_tokens_per_s"]),
            "Speedup": f"{row['decode_tokens_per_s'] / rows[0]['decode_tokens_per_s']:.1f}x",
        }
        for row in rows
    ]
    return f"## Decode speed at {config.format_workload()}\n\n{format_markdown_table(table)}"


def draw_quality(rows: list[Row], settings: Settings, x_key: str) -> tuple["Figure", list["Axes"]]:
    """Added loss and recall against `x_key`."""
    note = f"{settings['init_from']}, with each point's number of K/V heads. {METHOD_NOTE}"
    figure, panels = plotting.create_panels(2, note)
    metrics = {"Added loss (nats per token)": get_added_loss, "Recall": get_recall}
    for axes, (y_label, get_y) in zip(panels, metrics.items(), strict=True):
        for index, (cache_dtype, label) in enumerate(CACHE_LABELS.items(), start=1):
            series = [row for row in rows if row["cache"] == cache_dtype]
            x = [row[x_key] for row in series]
            y = [Estimate(get_y(row), None) for row in series]
            plotting.draw_error_bars(axes, x, y, f"{label} cache", index)
            for row in series:
                axes.annotate(
                    str(row["n_kv_head"]),
                    (row[x_key], get_y(row)),
                    xytext=(3, 3) if cache_dtype == "float16" else (-7, -8),
                    textcoords="offset points",
                    color=plotting.get_color(index),
                    fontsize=7,
                )
        axes.set_ylabel(y_label)
        axes.margins(0.1)
    panels[0].legend()
    panels[1].set_ylim(-0.08, 1.08)
    return figure, panels


@plotting.render_figure
def plot_against_cache(rows: list[Row], settings: Settings) -> "Figure":
    figure, panels = draw_quality(rows, settings, "kv_bytes_per_token")
    byte_counts = [row["kv_bytes_per_token"] for row in rows if row["cache"] == "float16"]
    for axes in panels:
        plotting.set_cache_axis(axes, byte_counts)
    return figure


@plotting.render_figure
def plot_against_speed(rows: list[Row], settings: Settings, config: SweepConfig) -> "Figure":
    figure, panels = draw_quality(rows, settings, "decode_tokens_per_s")
    for axes in panels:
        axes.set_xlabel(f"Decode tokens/sec ({config.format_workload()})")
        axes.locator_params(axis="x", nbins=5)
    return figure


def read_curves(rows: list[Row], key: str) -> dict[str, dict[int, float]]:
    """The validation losses of each conversion that was uptrained, by its legend entry."""
    curves = {}
    for row in rows[len(CACHE_LABELS) :]:
        losses = get_validation_losses(Path(row["model"]))
        if len(losses) > 1:
            choice = f" ({key}={format_value(row['value'])})" if key else ""
            curves[f"{row['n_kv_head']}{choice}"] = losses
    return curves


@plotting.render_figure
def plot_curves(curves: dict[str, dict[int, float]]) -> "Figure":
    figure, (axes,) = plotting.create_panels(1, METHOD_NOTE)
    for index, (label, losses) in enumerate(curves.items(), start=1):
        curve = {step: Estimate(loss, None) for step, loss in losses.items()}
        plotting.draw_curve(axes, curve, label, index)
    axes.set_ylabel(plotting.LOSS_LABEL)
    axes.legend(title="K/V heads")
    return figure
