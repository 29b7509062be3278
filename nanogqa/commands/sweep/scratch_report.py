"""A from-scratch sweep's results as tables and a recommendation."""

import math

from nanogqa.commands.sweep import intervals
from nanogqa.commands.sweep.arms import Arm, SweepResults
from nanogqa.commands.sweep.common import SweepConfig
from nanogqa.commands.sweep.grid import format_choice, format_edge_warnings, format_value
from nanogqa.utils.console import format_bytes, format_markdown_table, format_rate
from nanogqa.utils.files import JSONObject


def format_estimate(estimate: intervals.Estimate, sign: str = "") -> str:
    margin = "" if estimate.margin is None else f" ±{estimate.margin:.3f}"
    return f"{estimate.mean:{sign}.3f}{margin}"


def format_losses(losses: list[float]) -> str:
    """The mean over the seeds, its margin, and the perplexity."""
    estimate = intervals.estimate_mean(losses)
    return f"{format_estimate(estimate)} ({math.exp(estimate.mean):.2f})"


def format_final_loss(arm: Arm) -> str:
    if arm.diverged_count:
        return f"diverged ({arm.diverged_count} of {len(arm.runs)})"
    return format_losses(arm.losses)


def format_pooled_loss(arm: Arm) -> str:
    losses = [run.curve.get(0, math.nan) for run in arm.runs]
    return format_losses(losses) if all(map(math.isfinite, losses)) else "not finite"


def format_recommendation(
    losses: dict[int, list[float]], tolerance: float, baseline_name: str
) -> str:
    """The smallest n_kv_head whose added loss is within `tolerance`, if the seeds can resolve it.

    `losses` has each seed's loss by n_kv_head, from n_head down. A diverged arm's list is empty.
    """
    mha_heads = max(losses)
    seed_count = len(losses[mha_heads])
    if seed_count == 0:
        return f"inconclusive. {baseline_name} diverged."
    if seed_count == 1:
        return "inconclusive. One seed gives no estimate of the variance: use --seeds=3."
    added_losses = {
        heads: intervals.estimate_difference(losses[heads], losses[mha_heads])
        for heads in losses
        if losses[heads]
    }
    best = min(heads for heads, added in added_losses.items() if added.mean <= tolerance)
    # The margins of `best`, and of any smaller count that could be within the tolerance.
    margins = [
        added.margin
        for heads, added in added_losses.items()
        if heads <= best and added.margin and added.mean - added.margin <= tolerance
    ]
    max_margin = max(margins, default=0)
    if max_margin > tolerance:
        seeds = intervals.estimate_sample_count(max_margin, seed_count, max(tolerance, 1e-4))
        return (
            f"inconclusive. The confidence interval of an added loss is ±{max_margin:.3f} nats, "
            f"more than tolerance={tolerance}. About --seeds={seeds} would resolve it, "
            "or longer runs, or a larger --tolerance."
        )
    if best == mha_heads:
        return f"keep {baseline_name}. No smaller n_kv_head is within {tolerance} nats of it."
    return (
        f"n_kv_head={best} is the fewest within {tolerance} nats of {baseline_name} "
        f"({format_estimate(added_losses[best], '+')})."
    )


def format_scratch_table(results: SweepResults) -> str:
    arms = results.select_best_arms("scratch")
    table = []
    for arm in arms:
        cells = {"K/V heads": str(arm.n_kv_head)}
        if results.config.vary:
            choice = format_choice(arm.value, results.find_grid_edge(arm))
            cells[results.config.vary] = "" if arm.diverged_count else choice
        added_loss = None if arm is arms[0] else arm.estimate_added_loss(arms[0])
        cells |= {
            "Parameters": f"{arm.parameter_count:,}",
            "Cache/token": format_bytes(arm.kv_bytes_per_token),
            "Of MHA's": f"{arm.kv_bytes_per_token / arm.mha_kv_bytes_per_token:.1%}",
            "Loss": format_final_loss(arm),
            "Added loss": format_estimate(added_loss, "+") if added_loss else "",
        }
        table.append(cells)
    return format_markdown_table(table)


def format_grid_paragraphs(results: SweepResults) -> list[str]:
    key = results.config.vary
    table = []
    for index, point in enumerate(results.grid):
        cells = {key: format_value(point.value)}
        for heads in results.head_counts:
            arm = results.get_candidates("scratch", heads)[index]
            cells[f"n_kv_head={heads}"] = format_final_loss(arm)
        table.append(cells)
    best_arms = results.select_best_arms("scratch")
    grid_edges = {arm.n_kv_head: results.find_grid_edge(arm) for arm in best_arms}
    return [
        *format_edge_warnings(key, grid_edges),
        f"## Each {key}",
        "Each n_kv_head takes the value with the lowest mean loss at which no seed diverged.",
        format_markdown_table(table),
    ]


def format_conversion_paragraphs(results: SweepResults) -> list[str]:
    pooled_table = []
    uptrained_table = []
    for heads in results.head_counts:
        arms = {pool: results.select_best_arm(pool, heads) for pool in results.pools}
        cells = {"K/V heads": str(heads)}
        uptrained_table.append(cells | {pool: format_final_loss(arms[pool]) for pool in arms})
        if heads != results.head_counts[0]:
            pooled_table.append(cells | {pool: format_pooled_loss(arms[pool]) for pool in arms})
    source_name = results.baseline_name
    if results.config.vary:
        source = results.select_best_arms("scratch")[0]
        source_name += f" with {results.config.vary}={format_value(source.value)}"
    return [
        f"## Converted from {source_name}",
        format_markdown_table(pooled_table),
        "## Converted, then uptrained for 5%",
        f"The first row is the control: {results.baseline_name} trained for the same extra steps.",
        format_markdown_table(uptrained_table),
    ]


def format_report(results: SweepResults) -> str:
    config = results.config
    labels = {"scratch": "Training from scratch"}
    labels |= {pool: f"Converting by {pool}" for pool in results.pools[:1]}
    recommendations = []
    for method, label in labels.items():
        losses = {arm.n_kv_head: arm.losses for arm in results.select_best_arms(method)}
        recommendation = format_recommendation(losses, config.tolerance, results.baseline_name)
        recommendations.append(f"- {label}: {recommendation}")
    paragraphs = [
        "# How many K/V heads?",
        "\n".join(recommendations),
        "Losses are the last step's validation loss in nats per token, with perplexity in "
        f"parentheses: {intervals.describe_method(config.seeds)}. Added loss is over "
        f"{results.baseline_name}, paired by seed.",
        "## Trained from scratch",
        format_scratch_table(results),
    ]
    if config.vary:
        paragraphs += format_grid_paragraphs(results)
    if results.pools:
        paragraphs += format_conversion_paragraphs(results)
    return "\n\n".join(paragraphs)


def format_speed_section(config: SweepConfig, decoding: list[JSONObject]) -> str:
    table = [
        {
            "K/V heads": str(row["n_kv_head"]),
            "Cache": format_bytes(row["kv_cache_bytes"]),
            "Tokens/sec": format_rate(row["decode_tokens_per_s"]),
            "Speedup": f"{row['decode_tokens_per_s'] / decoding[0]['decode_tokens_per_s']:.1f}x",
        }
        for row in decoding
    ]
    return f"## Decode speed at {config.format_workload()}\n\n{format_markdown_table(table)}"
