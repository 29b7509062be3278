"""Confidence intervals of a mean over seeds, from Student's t distribution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import mean, stdev

CONFIDENCE = 0.95


@dataclass
class Estimate:
    mean: float
    margin: float | None  # half the width of the confidence interval. None for one sample


def compute_t_coverage(t: float, degrees_of_freedom: int) -> float:
    """P(|T| < t), as a finite series in the cosine of atan(t / sqrt(degrees_of_freedom))."""
    angle = math.atan(t / math.sqrt(degrees_of_freedom))
    first_power = degrees_of_freedom % 2
    term = math.sin(angle) * math.cos(angle) ** first_power
    total = 0.0
    for power in range(first_power, degrees_of_freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + total) if first_power else total


@cache
def compute_t_quantile(degrees_of_freedom: int) -> float:
    """The t whose coverage is CONFIDENCE, by bisection."""
    low = 0.0
    high = 100.0
    while high - low > 1e-9:
        middle = (low + high) / 2
        if compute_t_coverage(middle, degrees_of_freedom) < CONFIDENCE:
            low = middle
        else:
            high = middle
    return high


def estimate_mean(samples: Sequence[float]) -> Estimate:
    if len(samples) == 1:
        return Estimate(samples[0], None)
    standard_error = stdev(samples) / math.sqrt(len(samples))
    return Estimate(mean(samples), compute_t_quantile(len(samples) - 1) * standard_error)


def estimate_difference(samples: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """Paired by seed, since runs with one seed train on the same batches."""
    return estimate_mean([a - b for a, b in zip(samples, baseline, strict=True)])


def estimate_sample_count(margin: float, sample_count: int, target_margin: float) -> int:
    """The samples that would shrink `margin` to `target_margin`, if their variance stays."""
    deviation = margin * math.sqrt(sample_count) / compute_t_quantile(sample_count - 1)
    for count in range(sample_count, 100):
        if compute_t_quantile(count - 1) * deviation / math.sqrt(count) <= target_margin:
            return count
    return math.ceil((compute_t_quantile(99) * deviation / target_margin) ** 2)


def describe_method(seed_count: int) -> str:
    if seed_count == 1:
        return "one seed, so no confidence interval"
    return f"mean of {seed_count} seeds, {CONFIDENCE:.0%} confidence interval (Student's t)"
