"""Convert a model to each n_kv_head, and evaluate each with a 16-bit and an 8-bit KV cache."""

import json
import math
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from nanogqa import train
from nanogqa.commands import compare
from nanogqa.commands.sweep import common, legacy, output, pretrained_report
from nanogqa.commands.sweep.common import SweepConfig
from nanogqa.commands.sweep.grid import GridPoint, build_grid, find_grid_edge, merge_layers
from nanogqa.commands.sweep.pretrained_report import CACHE_LABELS, Row
from nanogqa.configurator import Settings, build_config
from nanogqa.corpus.prepare import prepare_corpus
from nanogqa.evaluation.quality import EvalSet
from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.formats.sources import (
    CONVERSION_MARKER,
    compute_weights_digest,
    load_checkpoint,
    read_checkpoint,
)
from nanogqa.inference.loading import load
from nanogqa.model import get_divisors
from nanogqa.training.init_from import get_fixed_settings
from nanogqa.utils.console import log_message
from nanogqa.utils.files import read_json, write_report

# The keys that affect a conversion without uptraining, and the one that turns uptraining on.
CONVERSION_KEYS = ("pool", "fit_iters", "block_size", "max_iters")


@dataclass
class Evaluator:
    """Compares models with the source. Results are saved, and reused by a rerun."""

    source_name: str
    eval_set: EvalSet
    device: str | None

    @cached_property
    def source_result(self) -> compare.ModelEvalResult:
        return compare.run_evaluation(load(self.source_name, self.device)[0], self.eval_set)

    def evaluate_model(self, name: str, n_kv_head: int, cache_dtype: str, directory: Path) -> Row:
        path = directory / f"kv{n_kv_head}-{cache_dtype}.json"
        if not path.exists():
            log_message(f"Evaluating {name} with the {CACHE_LABELS[cache_dtype]} cache")
            model, _ = load(name, self.device, cache=cache_dtype)
            result = compare.run_evaluation(model, self.eval_set)
            del model  # so that only one model is in memory
            comparison = compare.compare_results(result, self.source_result)
            write_report(path, json.dumps(comparison).encode())
        return {"n_kv_head": n_kv_head, "cache": cache_dtype, "model": name} | read_json(path)


def is_run_finished(directory: Path) -> bool:
    if common.has_divergence_marker(directory):
        return True
    if (directory / CONVERSION_MARKER).exists() or not (directory / "ckpt.pt").exists():
        return False
    saved = read_checkpoint(directory / "ckpt.pt")
    return bool(saved.iter == saved.settings["max_iters"])


def check_varied_key(key: str, source: Checkpoint, train_settings: Settings) -> None:
    if key in get_fixed_settings(source):
        raise ValueError(
            f"vary={key} has no effect, because {train_settings['init_from']} fixes it"
        )
    if key and key not in CONVERSION_KEYS and train_settings.get("max_iters") == 0:
        raise ValueError(
            f"vary={key} affects only uptraining: set --max_iters and --dataset, or "
            "--distill_tokens"
        )


def resolve_settings(train_settings: Settings, fingerprints: Settings) -> Settings:
    """The settings that a rerun must match to reuse runs."""
    settings = asdict(build_config(train.TrainConfig, train_settings)) | fingerprints
    return {key: value for key, value in settings.items() if key not in ("out_dir", "dataset")}


def convert_models(grid: list[GridPoint], head_counts: list[int]) -> None:
    conversions: list[Settings] = [
        point.train_settings | {"n_kv_head": heads, "out_dir": str(point.directory / f"kv{heads}")}
        for point in grid
        for heads in head_counts
    ]
    for number, settings in enumerate(conversions, start=1):
        if not is_run_finished(Path(settings["out_dir"])):
            log_message(f"Conversion {number} of {len(conversions)}: {settings['out_dir']}")
            common.run_or_resume(settings)


def evaluate_grid(evaluator: Evaluator, grid: list[GridPoint], n_kv_head: int) -> list[Row]:
    """Each value's loss with the 16-bit cache. It is None if the run diverged."""
    candidates = []
    for point in grid:
        directory = point.directory / f"kv{n_kv_head}"
        loss = None
        if not common.has_divergence_marker(directory):
            row = evaluator.evaluate_model(str(directory), n_kv_head, "float16", point.directory)
            loss = row["loss"] if math.isfinite(row["loss"]) else None
        candidates.append(
            {"n_kv_head": n_kv_head, "value": point.value, "model": str(directory), "loss": loss}
        )
    return candidates


def evaluate_best(evaluator: Evaluator, grid: list[GridPoint], candidates: list[Row]) -> list[Row]:
    """A row for each cache dtype, of the candidate with the lowest loss. Empty if all diverged."""
    finite_candidates = [candidate for candidate in candidates if candidate["loss"] is not None]
    if not finite_candidates:
        return []
    best = min(finite_candidates, key=lambda candidate: candidate["loss"])
    choice = {"value": best["value"], "grid_edge": find_grid_edge(best["value"], grid)}
    directory = Path(best["model"]).parent
    return [
        evaluator.evaluate_model(best["model"], best["n_kv_head"], cache_dtype, directory) | choice
        for cache_dtype in CACHE_LABELS
    ]


def report_results(
    config: SweepConfig, settings: Settings, rows: list[Row], candidates: list[Row], directory: Path
) -> None:
    """Decode speed comes last: it may exhaust the memory."""
    contents = {"settings": settings, "runs": rows, "grid": candidates}
    report = output.Report(directory)
    report.add_section(pretrained_report.format_report(rows, candidates, settings), contents)
    if all(candidate["loss"] is None for candidate in candidates):
        raise ValueError("training diverged for every n_kv_head. Lower learning_rate or muon_lr.")
    report.add_plot("loss_vs_cache", pretrained_report.plot_against_cache(rows, settings))
    curves = pretrained_report.read_curves(rows, config.vary)
    if curves:
        report.add_plot("curves", pretrained_report.plot_curves(curves))

    log_message(common.TIMING_NOTICE)
    for row in rows:
        model, _ = load(row["model"], settings["device"], compile=True, cache=row["cache"])
        step_count = min(common.TIMED_STEPS, model.config.block_size // 2)
        config.decode_context = min(config.decode_context, model.config.block_size - step_count)
        row |= common.measure_decoding(
            model, config.decode_batch, config.decode_context, step_count
        )
    settings["decode_context"] = config.decode_context
    report.add_section(pretrained_report.format_speed_section(rows, config), contents)
    report.add_plot("tradeoff", pretrained_report.plot_against_speed(rows, settings, config))


def run_sweep(config: SweepConfig, layers: list[Settings]) -> None:
    """`layers` has train.py's settings from each preset, and last from the command line."""
    if config.vary != "distill_tokens" and merge_layers(layers).get("distill_tokens", 0) == 0:
        layers = [{"max_iters": 0}, *layers]
    train_settings = merge_layers(layers)
    source_name = train_settings["init_from"]
    directory = Path(train_settings["out_dir"])
    source = load_checkpoint(source_name)
    source_kv_heads = source.config.n_kv_head
    divisors = get_divisors(source_kv_heads)
    head_counts = sorted(set(config.heads or divisors) - {source_kv_heads}, reverse=True)
    if not head_counts or not set(head_counts) <= set(divisors):
        raise ValueError(
            f"{source_name} has {source_kv_heads} K/V heads. --heads needs smaller divisors of it."
        )
    is_legacy = legacy.is_legacy_sweep(layers)
    run_layers = legacy.get_conversion_layers(layers, source) if is_legacy else layers
    grid = build_grid(config, run_layers, {"pool": train.TrainConfig.pool})
    for point in grid:
        if point.train_settings.get("distill_tokens") == 0:  # or a dataset would uptrain it
            point.train_settings.setdefault("max_iters", 0)
    check_varied_key(config.vary, source, train_settings)

    compare_config = build_config(compare.CompareConfig, train_settings | {"source": source_name})
    eval_set, text_name = compare.prepare_eval_set(source, compare_config, source.config.block_size)
    fingerprints = {"weights": compute_weights_digest(source), "data": "none"}
    dataset = train_settings.get("dataset")
    if dataset:
        corpus = prepare_corpus(dataset, source.tokenizer.spec, compare_config.text_key)
        fingerprints["data"] = corpus.fingerprint
    settings = {
        point.directory: resolve_settings(point.train_settings, fingerprints) for point in grid
    }
    if is_legacy:
        train_settings = merge_layers(legacy.get_scratch_layers(layers))
        fingerprints["weights"] = legacy.compute_sampled_digest(source)
    settings[directory] = resolve_settings(train_settings, fingerprints)
    output.record_settings(directory, settings)
    convert_models(grid, head_counts)

    evaluator = Evaluator(source_name, eval_set, train_settings.get("device"))
    rows = [
        evaluator.evaluate_model(source_name, source_kv_heads, cache_dtype, directory)
        for cache_dtype in CACHE_LABELS
    ]
    candidates = []
    for n_kv_head in head_counts:
        head_candidates = evaluate_grid(evaluator, grid, n_kv_head)
        rows += evaluate_best(evaluator, grid, head_candidates)
        candidates += head_candidates
    report_settings = settings[directory] | vars(config) | {"text": text_name}
    report_settings |= {"out_dir": str(directory), "dataset": dataset}
    report_results(config, report_settings, rows, candidates, directory)
