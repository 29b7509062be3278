"""The style of a sweep's figures, and the parts that both sweeps draw."""

import io
from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING

from nanogqa.commands.sweep.intervals import Estimate
from nanogqa.commands.sweep.output import PLOT_FORMATS
from nanogqa.utils.console import format_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PANEL_WIDTH = 3.4  # inches: one column of a two-column paper
PANEL_HEIGHT = 2.8
LOSS_LABEL = "Validation loss (nats per token)"
# The palette of Okabe and Ito, for color-blind readers. Markers tell series apart in grayscale.
COLORS = ("#000000", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "osD^vPX*"


def render_figure[**P](plot: Callable[P, "Figure"]) -> Callable[P, dict[str, bytes]]:
    """Decorator: call `plot` with the style applied, and return its figure in each format."""

    @wraps(plot)
    def render_images(*args: P.args, **kwargs: P.kwargs) -> dict[str, bytes]:
        import matplotlib

        with matplotlib.rc_context():
            matplotlib.rc("font", size=8)
            matplotlib.rc("axes", titlesize=8, grid=True, axisbelow=True, linewidth=0.6)
            matplotlib.rc("axes.formatter", useoffset=False)
            matplotlib.rc("grid", color="0.9", linewidth=0.5)
            matplotlib.rc("lines", linewidth=1.1, markersize=3.5)
            matplotlib.rc("legend", frameon=False, fontsize=7, title_fontsize=7)
            matplotlib.rc("pdf", fonttype=42)  # TrueType, since publishers reject Type 3 fonts
            matplotlib.rc("text", parse_math=False)  # a model's path may contain $
            figure = plot(*args, **kwargs)
            images = {}
            for suffix in PLOT_FORMATS:
                image = io.BytesIO()
                figure.savefig(image, format=suffix, dpi=300)
                images[suffix] = image.getvalue()
        return images

    return render_images


def create_panels(column_count: int, note: str) -> tuple["Figure", list["Axes"]]:
    """A row of panels, with `note` in small type below them."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(column_count * PANEL_WIDTH, PANEL_HEIGHT), layout="constrained")
    figure.supxlabel(note, fontsize=6, color="0.35")
    return figure, [figure.add_subplot(1, column_count, 1 + i) for i in range(column_count)]


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def get_marker(index: int) -> str:
    return MARKERS[index % len(MARKERS)]


def draw_error_bars(
    axes: "Axes", x: Sequence[float], estimates: list[Estimate], label: str, style_index: int
) -> None:
    margins = [estimate.margin or 0 for estimate in estimates]
    axes.errorbar(
        x,
        [estimate.mean for estimate in estimates],
        margins if any(margins) else None,
        color=get_color(style_index),
        marker=get_marker(style_index),
        elinewidth=0.7,
        capsize=2,
        capthick=0.7,
        label=label,
    )


def separate_error_bars(axes: "Axes") -> None:
    """Shift the series 2 points apart horizontally, so that no bar hides another."""
    from matplotlib.transforms import ScaledTranslation

    for index, container in enumerate(axes.containers):
        inches = (index - (len(axes.containers) - 1) / 2) * 2 / 72
        shift = ScaledTranslation(inches, 0, axes.figure.dpi_scale_trans)
        for artist in container.get_children():
            artist.set_transform(axes.transData + shift)


def draw_curve(axes: "Axes", curve: dict[int, Estimate], label: str, style_index: int) -> None:
    """A line through the means by step, in a band that is their confidence interval."""
    color = get_color(style_index)
    axes.plot(
        list(curve),
        [estimate.mean for estimate in curve.values()],
        color=color,
        marker=get_marker(style_index),
        markersize=2.5,
        markevery=max(1, len(curve) // 10),
        label=label,
    )
    lower_bounds = [estimate.mean - (estimate.margin or 0) for estimate in curve.values()]
    upper_bounds = [estimate.mean + (estimate.margin or 0) for estimate in curve.values()]
    axes.fill_between(list(curve), lower_bounds, upper_bounds, color=color, alpha=0.15, linewidth=0)
    axes.set_xlabel("Training step")
    axes.locator_params(axis="x", integer=True, nbins=5)


def set_cache_axis(axes: "Axes", byte_counts: Sequence[int]) -> None:
    """A logarithmic x axis, with a tick at each size that leaves room for its label."""
    sizes = sorted(set(byte_counts))
    min_ratio = (sizes[-1] / sizes[0]) ** (1 / 7)
    ticks = sizes[:1]
    for size in sizes[1:]:
        if size / ticks[-1] >= min_ratio:
            ticks.append(size)
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [format_bytes(size) for size in ticks])
    axes.minorticks_off()
    axes.set_xlabel("KV cache per token")
    axes.margins(x=0.08)


def add_head_axis(axes: "Axes", x: Sequence[float], head_counts: Sequence[int]) -> None:
    """Label each x with its n_kv_head, along the top. Call it once the x axis has its scale.

    Labels that would overlap are joined.
    """
    axes.autoscale_view()
    to_axes_fraction = axes.transData + axes.transAxes.inverted()
    labels: dict[float, str] = {}
    previous_fraction = -1.0
    for coordinate, n_kv_head in sorted(zip(x, head_counts, strict=True)):
        fraction = to_axes_fraction.transform((coordinate, 0))[0]
        if fraction - previous_fraction < 0.05:
            labels[max(labels)] += f", {n_kv_head}"
        else:
            labels[coordinate] = str(n_kv_head)
        previous_fraction = fraction
    top_axes = axes.twiny()
    top_axes.set(xscale=axes.get_xscale(), xlim=axes.get_xlim(), xlabel="K/V heads")
    top_axes.set_xticks(list(labels), list(labels.values()))
    top_axes.minorticks_off()
    top_axes.grid(visible=False)
