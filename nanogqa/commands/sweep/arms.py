"""The results of a sweep from scratch, grouped over seeds, with the best value of --vary."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from statistics import mean

from nanogqa.commands.sweep.common import SweepConfig
from nanogqa.commands.sweep.grid import GridPoint, Value, find_grid_edge
from nanogqa.commands.sweep.intervals import Estimate, estimate_difference, estimate_mean
from nanogqa.commands.sweep.runs import SweepRun, count_model_parameters
from nanogqa.formats.sources import build_uninitialized_model
from nanogqa.model import GPT, GPTConfig
from nanogqa.utils.files import JSONObject
from nanogqa.utils.sizes import count_mha_cache_vectors


@dataclass
class Arm:
    """Runs that differ only in their seed."""

    runs: list[SweepRun]
    cache_itemsize: int  # the bytes of one KV cache element, in decoding

    @property
    def method(self) -> str:
        return self.runs[0].method

    @property
    def value(self) -> Value:
        return self.runs[0].point.value

    @property
    def model_config(self) -> GPTConfig:
        return self.runs[0].model_config

    @property
    def n_kv_head(self) -> int:
        return self.model_config.n_kv_head

    @cached_property
    def diverged_count(self) -> int:
        return sum(run.has_diverged for run in self.runs)

    @property
    def losses(self) -> list[float]:
        """The last validation loss of each seed. Empty if any diverged: the rest are biased."""
        return [] if self.diverged_count else [run.curve[run.steps] for run in self.runs]

    @cached_property
    def parameter_count(self) -> int:
        return count_model_parameters(self.model_config)

    @cached_property
    def kv_bytes_per_token(self) -> int:
        """From the shapes that model.py allocates, so that an edit counts."""
        shapes = build_uninitialized_model(GPT, self.model_config).get_layer_cache_shapes(1, 1)
        return self.cache_itemsize * sum(math.prod(shape) for shape in shapes if shape)

    @property
    def mha_kv_bytes_per_token(self) -> int:
        config = self.model_config
        return self.cache_itemsize * count_mha_cache_vectors(config) * config.head_dim

    def estimate_added_loss(self, baseline: "Arm") -> Estimate | None:
        if self.diverged_count or baseline.diverged_count:
            return None
        return estimate_difference(self.losses, baseline.losses)


def group_runs(runs: list[SweepRun], cache_itemsize: int) -> list[Arm]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.method, run.model_config.n_kv_head, run.point.value].append(run)
    return [Arm(group, cache_itemsize) for group in groups.values()]


@dataclass
class SweepResults:
    config: SweepConfig
    grid: list[GridPoint]
    head_counts: list[int]  # descending, from n_head
    arms: list[Arm]

    def get_candidates(self, method: str, n_kv_head: int) -> list[Arm]:
        """An arm for each value. MHA is never pooled, so the control stands for its conversion."""
        if n_kv_head == self.head_counts[0] and method != "scratch":
            method = "control"
        return [arm for arm in self.arms if (arm.method, arm.n_kv_head) == (method, n_kv_head)]

    def select_best_arm(self, method: str, n_kv_head: int) -> Arm:
        """The arm with the lowest mean loss."""
        candidates = self.get_candidates(method, n_kv_head)
        return min(candidates, key=lambda arm: mean(arm.losses or [math.inf]))

    def select_best_arms(self, method: str) -> list[Arm]:
        return [self.select_best_arm(method, n_kv_head) for n_kv_head in self.head_counts]

    @property
    def pools(self) -> list[str]:
        """Empty if MHA diverged, which leaves nothing to convert."""
        methods = dict.fromkeys(arm.method for arm in self.arms)
        return [method for method in methods if method not in ("scratch", "control")]

    @property
    def baseline_name(self) -> str:
        """With an edited KV cache, the model with n_kv_head=n_head may not be MHA."""
        arm = self.select_best_arms("scratch")[0]
        is_mha = arm.kv_bytes_per_token == arm.mha_kv_bytes_per_token
        return "MHA" if is_mha else f"n_kv_head={arm.n_kv_head}"

    def find_grid_edge(self, arm: Arm) -> str | None:
        is_chosen = arm.method == "scratch" and not arm.diverged_count
        return find_grid_edge(arm.value, self.grid) if is_chosen else None

    def summarize_arm(self, arm: Arm) -> JSONObject:
        """An entry of "best" in results.json."""
        loss = estimate_mean(arm.losses) if arm.losses else None
        added_loss = arm.estimate_added_loss(self.select_best_arm(arm.method, self.head_counts[0]))
        return {
            "n_kv_head": arm.n_kv_head,
            "method": arm.method,
            "value": None if arm.diverged_count else arm.value,
            "grid_edge": self.find_grid_edge(arm),
            "parameters": arm.parameter_count,
            "kv_bytes_per_token": arm.kv_bytes_per_token,
            "mha_kv_bytes_per_token": arm.mha_kv_bytes_per_token,
            "val_loss": loss and vars(loss),
            "added_loss": added_loss and vars(added_loss),
        }

    def summarize_best_arms(self) -> list[JSONObject]:
        conversions = [arm for arm in self.arms if arm.method != "scratch"]
        return [self.summarize_arm(arm) for arm in self.select_best_arms("scratch") + conversions]
