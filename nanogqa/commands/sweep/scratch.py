"""Repeat the study of Ainslie et al. (arXiv 2305.13245) with train.py and sample.py.

Every run has its own directory under out_dir. A finished one is reused, and an interrupted one
resumes.
"""

import statistics
from dataclasses import asdict, fields
from pathlib import Path

from nanogqa import sample, train
from nanogqa.commands.sweep import common, legacy, output, runs, scratch_plots, scratch_report
from nanogqa.commands.sweep.arms import Arm, SweepResults, group_runs
from nanogqa.commands.sweep.common import SweepConfig
from nanogqa.commands.sweep.grid import GridPoint, build_grid, merge_layers
from nanogqa.configurator import Settings, build_config
from nanogqa.corpus.prepare import prepare_corpus
from nanogqa.corpus.token_files import Corpus
from nanogqa.model import get_divisors
from nanogqa.utils import hardware
from nanogqa.utils.console import log_message
from nanogqa.utils.files import JSONObject


def check_varied_key(key: str, train_config: train.TrainConfig) -> None:
    if key in ("pool", "fit_iters", "distill", "distill_tokens", "teacher"):
        raise ValueError(f"vary={key} affects only conversions, so it needs --init_from=MODEL")
    if key in ("batch_size", "block_size") and train_config.eval_iters:
        raise ValueError(
            f"vary={key} changes which tokens eval_iters={train_config.eval_iters} evaluates. "
            "Set --eval_iters=0, for the whole validation split."
        )


def resolve_settings(config: SweepConfig, train_settings: Settings, corpus: Corpus) -> Settings:
    """The settings that a rerun must match to reuse runs."""
    train_config = build_config(train.TrainConfig, train_settings)
    mha = train_config.build_model_config(train_settings, corpus.tokenizer.vocab_size)
    settings = asdict(mha) | asdict(train_config)
    for key in ("out_dir", "dataset", "seed"):
        del settings[key]
    return settings | {"data": corpus.fingerprint, "match_parameters": config.match_parameters}


def train_arms(
    config: SweepConfig,
    grid: list[GridPoint],
    head_counts: list[int],
    scratch_runs: list[runs.SweepRun],
    cache_itemsize: int,
) -> SweepResults:
    """Train from scratch, then convert the MHA runs that have the best value."""

    def plan_conversions(mha: Arm) -> list[runs.SweepRun]:
        return [
            run for source in mha.runs for run in runs.plan_conversions(config, source, head_counts)
        ]

    results = SweepResults(config, grid, head_counts, group_runs(scratch_runs, cache_itemsize))
    # The best value is not known yet. Conversions take about as long from any value.
    conversion_plans = map(plan_conversions, results.get_candidates("scratch", head_counts[0]))
    expected_conversions = max(
        conversion_plans, key=lambda plan: sum(run.is_finished() for run in plan)
    )
    runs.log_remaining_time(grid, scratch_runs + expected_conversions)
    runs.train_pending_runs(scratch_runs, "Run")
    mha = results.select_best_arm("scratch", head_counts[0])
    conversions = [] if mha.diverged_count else plan_conversions(mha)
    runs.train_pending_runs(conversions, "Uptraining run")
    results.arms += group_runs(conversions, cache_itemsize)
    return results


def measure_shapes(config: SweepConfig, arms: list[Arm], device: str | None) -> list[JSONObject]:
    """The median of five interleaved measurements. Random weights allow any context length."""
    sample_config = sample.SampleConfig(init_from="scratch", compile=True, device=device)
    block_size = config.decode_context + common.TIMED_STEPS
    models = [
        sample.load_model(sample_config, asdict(arm.model_config) | {"block_size": block_size})[0]
        for arm in arms
    ]
    rounds = [
        [
            common.measure_decoding(model, config.decode_batch, config.decode_context)
            for model in models
        ]
        for _ in range(5)
    ]
    return [
        {"n_kv_head": arm.n_kv_head, "parameters": arm.parameter_count}
        | {key: statistics.median(result[key] for result in results) for key in results[0]}
        for arm, *results in zip(arms, *rounds, strict=True)
    ]


def report_results(results: SweepResults, settings: Settings, directory: Path) -> None:
    """Decode speed comes last: it may exhaust the memory."""
    config = results.config
    contents = {
        "settings": settings | vars(config),
        "runs": [run.read_result() for arm in results.arms for run in arm.runs],
        "best": results.summarize_best_arms(),
    }
    report = output.Report(directory)
    report.add_section(scratch_report.format_report(results), contents)
    best_arms = results.select_best_arms("scratch")
    if all(arm.diverged_count for arm in best_arms):
        raise ValueError("training diverged for every n_kv_head. Lower learning_rate or muon_lr.")
    report.add_plot("loss_vs_cache", scratch_plots.plot_loss_against_cache(results))
    report.add_plot("curves", scratch_plots.plot_curves(results))
    if config.vary:
        report.add_plot("grid", scratch_plots.plot_grid(results))

    log_message(common.TIMING_NOTICE)
    decoding = measure_shapes(config, best_arms, settings["device"])
    speed_section = scratch_report.format_speed_section(config, decoding)
    report.add_section(speed_section, contents | {"decoding": decoding})
    report.add_plot("tradeoff", scratch_plots.plot_loss_against_speed(results, decoding))


def run_sweep(config: SweepConfig, layers: list[Settings]) -> None:
    """`layers` has train.py's settings from each preset, and last from the command line."""
    if legacy.is_legacy_sweep(layers):
        layers = legacy.get_scratch_layers(layers)
    defaults = {field.name: field.default for cls in train.SETTINGS[::-1] for field in fields(cls)}
    grid = build_grid(config, layers, defaults)
    train_settings = merge_layers(layers)
    train_config = build_config(train.TrainConfig, train_settings)
    check_varied_key(config.vary, train_config)
    n_head = train_config.n_head
    head_counts = sorted({n_head, *(config.heads or get_divisors(n_head))}, reverse=True)
    if len(head_counts) < 2:
        raise ValueError(f"a sweep needs a head count below n_head={n_head}")
    device = hardware.select_device(train_config.device)
    cache_itemsize = hardware.select_dtype(None, device, training=False).itemsize

    corpus = prepare_corpus(train_config.dataset, train_config.tokenizer, train_config.text_key)
    directory = Path(train_config.out_dir)
    settings = {directory: resolve_settings(config, train_settings, corpus)}
    scratch_runs = []
    for point in grid:
        settings[point.directory] = resolve_settings(config, point.train_settings, corpus)
        scratch_runs += runs.plan_scratch_runs(
            config, point, head_counts, corpus.tokenizer.vocab_size
        )
    output.record_settings(directory, settings)
    results = train_arms(config, grid, head_counts, scratch_runs, cache_itemsize)
    report_results(results, settings[directory], directory)
