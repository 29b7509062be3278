"""The figures of a sweep from scratch. An arm with a diverged seed has no point."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from nanogqa.commands.sweep import plotting
from nanogqa.commands.sweep.arms import Arm, SweepResults
from nanogqa.commands.sweep.grid import format_value, get_numbers
from nanogqa.commands.sweep.intervals import describe_method, estimate_difference, estimate_mean
from nanogqa.utils.files import JSONObject

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def create_panels(results: SweepResults, column_count: int) -> tuple["Figure", list["Axes"]]:
    method = describe_method(results.config.seeds)
    figure, panels = plotting.create_panels(column_count, f"{method[0].upper()}{method[1:]}.")
    for axes in panels:
        axes.set_ylabel(plotting.LOSS_LABEL)
    return figure, panels


def draw_methods(
    results: SweepResults, axes: "Axes", methods: list[str], get_x: Callable[[Arm], float]
) -> None:
    """A series for each method, through the best arm of each n_kv_head."""
    for index, method in enumerate(methods, start=0 if methods == ["scratch"] else 1):
        arms = [arm for arm in results.select_best_arms(method) if arm.losses]
        estimates = [estimate_mean(arm.losses) for arm in arms]
        plotting.draw_error_bars(axes, list(map(get_x, arms)), estimates, method, index)
    plotting.separate_error_bars(axes)
    if methods == ["scratch"]:
        choice = f", tuned {results.config.vary}" if results.config.vary else ""
        axes.set_title(f"Trained from scratch{choice}", fontweight="bold")
    else:
        axes.set_title(f"Converted from {results.baseline_name}, 5% uptraining", fontweight="bold")
        axes.legend(title="Pooling")


@plotting.render_figure
def plot_loss_against_cache(results: SweepResults) -> "Figure":
    method_groups = [["scratch"], results.pools] if results.pools else [["scratch"]]
    figure, panels = create_panels(results, len(method_groups))
    for axes, methods in zip(panels, method_groups, strict=True):
        arms = results.select_best_arms(methods[0])
        byte_counts = [arm.kv_bytes_per_token for arm in arms]
        draw_methods(results, axes, methods, lambda arm: arm.kv_bytes_per_token)
        mha_bytes = arms[0].mha_kv_bytes_per_token
        if mha_bytes != byte_counts[0]:
            axes.axvline(mha_bytes, color="0.5", linestyle=":", label="MHA's cache")
            axes.legend()
        plotting.set_cache_axis(axes, [*byte_counts, mha_bytes])
        axes.set_xlabel(f"KV cache per token ({8 * arms[0].cache_itemsize}-bit)")
        plotting.add_head_axis(axes, byte_counts, results.head_counts)
    return figure


@plotting.render_figure
def plot_loss_against_speed(results: SweepResults, decoding: list[JSONObject]) -> "Figure":
    """Only the shapes trained from scratch are timed, so conversions appear if theirs match."""
    speeds = {row["n_kv_head"]: row["decode_tokens_per_s"] for row in decoding}
    timed_shapes = [row["parameters"] for row in decoding]
    method_groups = [["scratch"]]
    for pool in results.pools[:1]:
        if [arm.parameter_count for arm in results.select_best_arms(pool)] == timed_shapes:
            method_groups.append(results.pools)
    figure, panels = create_panels(results, len(method_groups))
    for axes, methods in zip(panels, method_groups, strict=True):
        draw_methods(results, axes, methods, lambda arm: speeds[arm.n_kv_head])
        axes.set_xlabel(f"Decode tokens/sec ({results.config.format_workload()})")
        axes.locator_params(axis="x", nbins=5)
        plotting.add_head_axis(axes, list(speeds.values()), list(speeds))
    return figure


def get_losses_by_step(arm: Arm) -> dict[int, list[float]]:
    """Each seed's loss. Step 0 would compress the y axis, so it is kept only to make a line."""
    steps = sorted(set.intersection(*(set(run.curve) for run in arm.runs)))
    if len(steps) > 2:
        steps = [step for step in steps if step > 0]
    return {step: [run.curve[step] for run in arm.runs] for step in steps}


@plotting.render_figure
def plot_curves(results: SweepResults) -> "Figure":
    """The curves nearly coincide, so a second panel has each one's difference from MHA's."""
    arms = results.select_best_arms("scratch")
    baseline = get_losses_by_step(arms[0]) if arms[0].losses else {}
    figure, panels = create_panels(results, 2 if baseline else 1)
    for index, arm in enumerate(arms):
        if arm.diverged_count:
            continue
        label = str(arm.n_kv_head)
        if results.config.vary:
            label += f" ({format_value(arm.value)})"
        losses = get_losses_by_step(arm)
        curve = {step: estimate_mean(losses[step]) for step in losses}
        plotting.draw_curve(panels[0], curve, label, index)
        if baseline:
            steps = sorted(losses.keys() & baseline.keys())
            differences = {i: estimate_difference(losses[i], baseline[i]) for i in steps}
            plotting.draw_curve(panels[1], differences, label, index)
            panels[1].set_ylabel(f"Added loss over {results.baseline_name} (nats)")
    choice = f" ({results.config.vary})" if results.config.vary else ""
    panels[0].legend(title=f"K/V heads{choice}", ncols=1 + len(arms) // 6)
    return figure


@plotting.render_figure
def plot_grid(results: SweepResults) -> "Figure":
    """Positive numbers lie on a logarithmic axis, and any other values are evenly spaced."""
    figure, (axes,) = create_panels(results, 1)
    values = [point.value for point in results.grid]
    numbers = get_numbers(values)
    is_logarithmic = len(numbers) == len(values) and min(numbers) > 0
    ticks = [math.log(number) for number in numbers] if is_logarithmic else range(len(values))
    x_by_value = dict(zip(values, ticks, strict=True))
    for index, best in enumerate(results.select_best_arms("scratch")):
        if best.diverged_count:
            continue
        arms = [arm for arm in results.get_candidates("scratch", best.n_kv_head) if arm.losses]
        x = [x_by_value[arm.value] for arm in arms]
        estimates = [estimate_mean(arm.losses) for arm in arms]
        plotting.draw_error_bars(axes, x, estimates, str(best.n_kv_head), index)
    plotting.separate_error_bars(axes)
    plotted_values = {arm.value for arm in results.arms if arm.losses}
    for value in values:  # an axis that reached the diverged values would compress the others
        if value not in plotted_values:
            del x_by_value[value]
    axes.set_xticks(list(x_by_value.values()), list(map(format_value, x_by_value)))
    axes.set_xlabel(results.config.vary)
    axes.legend(title="K/V heads", ncols=1 + len(results.head_counts) // 4)
    return figure
