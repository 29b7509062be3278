"""The runs of a sweep from scratch: their settings, their estimated duration and their losses."""

import io
import math
import tempfile
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from nanogqa import train
from nanogqa.commands.sweep import common
from nanogqa.commands.sweep.common import SweepConfig
from nanogqa.commands.sweep.grid import GridPoint
from nanogqa.configurator import Settings, build_config
from nanogqa.conversion.budget import get_default_fit_steps
from nanogqa.formats.sources import build_uninitialized_model, read_checkpoint
from nanogqa.model import GPT, GPTConfig
from nanogqa.training.init_from import get_uptraining_steps
from nanogqa.training.metrics import get_validation_losses, read_metrics
from nanogqa.utils.console import log_message
from nanogqa.utils.files import JSONObject
from nanogqa.utils.sizes import count_matrix_parameters

# Settings that an uptraining run derives from its source checkpoint.
DERIVED_KEYS = (
    "seed", "max_iters", "learning_rate", "muon_lr", "min_lr", "warmup_iters", "lr_decay_iters",
    "batch_warmup",
)  # fmt: skip


@dataclass
class SweepRun:
    seed: int
    method: str  # scratch, a value of --pool, or control: MHA, uptrained like a converted model
    steps: int
    model_config: GPTConfig
    point: GridPoint
    settings: Settings  # for train.main, without n_kv_head and out_dir
    source: "SweepRun | None" = None  # the MHA run that a conversion or a control starts from

    @property
    def directory(self) -> Path:
        name = f"kv{self.model_config.n_kv_head}-{self.method}"
        return self.point.directory / f"seed{self.seed}" / name

    def is_finished(self) -> bool:
        """True also if the run diverged, or was later trained past `steps`."""
        if common.has_divergence_marker(self.directory):
            return True
        path = self.directory / "ckpt.pt"
        saved_step = read_checkpoint(path).iter if path.exists() else 0
        is_logged = self.steps in get_validation_losses(self.directory)
        return is_logged and (saved_step or 0) >= self.steps

    def train_model(self) -> None:
        overrides = {"n_kv_head": self.model_config.n_kv_head, "out_dir": str(self.directory)}
        if self.source:
            path = self.source.directory / "ckpt.pt"
            if read_checkpoint(path).iter != self.source.steps:
                raise ValueError(
                    f"{path} was trained past max_iters={self.source.steps}, "
                    "so this sweep cannot convert it"
                )
            overrides["init_from"] = str(path)
        common.run_or_resume(self.settings | overrides)

    @cached_property
    def curve(self) -> dict[int, float]:
        """The validation loss by step, of a finished run."""
        losses = get_validation_losses(self.directory)
        return {step: loss for step, loss in losses.items() if step <= self.steps}

    @property
    def has_diverged(self) -> bool:
        """With a NaN, or from scratch with twice the loss of a uniform prediction."""
        if common.has_divergence_marker(self.directory):
            return True
        uniform_loss = math.log(self.model_config.vocab_size)
        return self.method == "scratch" and self.curve[self.steps] > 2 * uniform_loss

    def read_result(self) -> JSONObject:
        """This run's entry in results.json."""
        val_loss = None if self.has_diverged else self.curve[self.steps]
        result: JSONObject = {
            "seed": self.seed,
            "n_kv_head": self.model_config.n_kv_head,
            "method": self.method,
            "value": self.point.value,
            "out_dir": str(self.directory),
            "steps": self.steps,
            "parameters": count_model_parameters(self.model_config),
            "diverged": self.has_diverged,
            "val_loss": val_loss,
            "perplexity": None if val_loss is None else math.exp(val_loss),
        }
        if self.method not in ("scratch", "control"):
            result["pooled_val_loss"] = self.curve.get(0)
        return result


def count_model_parameters(config: GPTConfig) -> int:
    return count_matrix_parameters(build_uninitialized_model(GPT, config))


def match_parameter_count(config: GPTConfig, target: GPTConfig) -> GPTConfig:
    """Widen the MLP of `config` until it has the parameter count of `target`, as Shazeer did."""
    parameter_count = count_model_parameters(config)
    wider = replace(config, n_hidden=config.n_hidden + 1)
    parameters_per_unit = count_model_parameters(wider) - parameter_count
    deficit = count_model_parameters(target) - parameter_count
    return replace(config, n_hidden=config.n_hidden + round(deficit / parameters_per_unit))


def plan_scratch_runs(
    config: SweepConfig, point: GridPoint, head_counts: list[int], vocab_size: int
) -> list[SweepRun]:
    train_config = build_config(train.TrainConfig, point.train_settings)
    if not train_config.max_iters:
        raise ValueError("a sweep from scratch needs max_iters above 0")
    mha = train_config.build_model_config(point.train_settings, vocab_size)
    model_configs = [replace(mha, n_kv_head=n_kv_head) for n_kv_head in head_counts]
    if config.match_parameters:
        model_configs = [match_parameter_count(variant, mha) for variant in model_configs]
    runs = []
    for seed in range(train_config.seed, train_config.seed + config.seeds):
        for variant in model_configs:
            settings = point.train_settings | {"seed": seed, "n_hidden": variant.n_hidden}
            runs.append(SweepRun(seed, "scratch", train_config.max_iters, variant, point, settings))
    return runs


def plan_conversions(
    config: SweepConfig, source: SweepRun, head_counts: list[int]
) -> list[SweepRun]:
    """The control, and each pooling method at each smaller n_kv_head, from one MHA run."""
    if not config.pools:
        return []
    settings = {
        key: value for key, value in source.point.train_settings.items() if key not in DERIVED_KEYS
    }
    steps = get_uptraining_steps(source.steps)
    control = replace(source, method="control", steps=steps, settings=settings, source=source)
    runs = [control]
    for n_kv_head in head_counts[1:]:
        variant = replace(source.model_config, n_kv_head=n_kv_head)
        runs += [
            replace(control, method=pool, model_config=variant, settings=settings | {"pool": pool})
            for pool in dict.fromkeys(config.pools)
        ]
    return runs


def estimate_seconds(point: GridPoint, runs: list[SweepRun]) -> float:
    """Extrapolate from the throughput of ten training steps of MHA. 0 if those diverge."""
    config = build_config(train.TrainConfig, point.train_settings)
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        overrides: Settings = {
            "max_iters": 10,
            "log_interval": 5,
            "eval_iters": 1,
            "eval_interval": 10,
        }
        overrides |= {"out_dir": directory, "compile": False, "wandb_log": False}
        try:
            train.main(point.train_settings | overrides)
        except ValueError as error:
            if not common.is_divergence_error(error):
                raise
            return 0
        records = [record for record in read_metrics(Path(directory)) if "loss" in record]
    # Each cost is in training tokens. An evaluation token costs about half of one.
    batch_tokens = config.batch_size * config.block_size
    step_cost = batch_tokens * config.gradient_accumulation_steps
    evaluation_cost = (config.eval_iters or 200) * batch_tokens / 2
    fit_cost = 400 * (config.fit_iters or get_default_fit_steps(config.n_embd)) + 100_000
    total_cost = 0.0
    for run in runs:
        evaluation_count = 2 + run.steps // config.eval_interval
        total_cost += run.steps * step_cost + evaluation_count * evaluation_cost
        if run.method == "fit":
            total_cost += fit_cost
    return float(total_cost / records[-1]["tokens_per_s"])


def log_remaining_time(grid: list[GridPoint], runs: list[SweepRun]) -> None:
    pending_runs = [run for run in runs if not run.is_finished()]
    seconds = 0.0
    for point in grid:
        point_runs = [run for run in pending_runs if run.point is point]
        if point_runs:
            seconds += estimate_seconds(point, point_runs)
    log_message(
        f"{len(pending_runs)} of {len(runs)} runs remain: about {seconds / 60:.0f} minutes."
    )


def train_pending_runs(runs: list[SweepRun], label: str) -> None:
    pending_runs = [run for run in runs if not run.is_finished()]
    for number, run in enumerate(pending_runs, start=1):
        log_message(f"{label} {number} of {len(pending_runs)}")
        run.train_model()
