"""The `sweep` command: loss and decode speed for each n_kv_head, from scratch or by conversion."""

from dataclasses import fields

from nanogqa import train
from nanogqa.commands.sweep import pretrained, scratch
from nanogqa.commands.sweep.common import SweepConfig
from nanogqa.configurator import Overrides, Settings, build_config
from nanogqa.utils.optional import require_package

SETTINGS = (SweepConfig, *train.SETTINGS)


def main(overrides: Settings) -> None:
    require_package("matplotlib", "The sweep's plot")
    init_from = overrides.get("init_from", "scratch")
    if init_from == "resume" or overrides.get("eval_only"):
        raise ValueError("sweep takes neither eval_only nor init_from=resume: rerun it to resume")
    sweep_keys = {field.name for field in fields(SweepConfig)} | {"n_kv_head"}
    train_layers: list[Settings] = [{"out_dir": "out/sweep"}]
    for layer in overrides.layers if isinstance(overrides, Overrides) else [overrides]:
        train_layers.append({key: value for key, value in layer.items() if key not in sweep_keys})
    run_sweep = scratch.run_sweep if init_from == "scratch" else pretrained.run_sweep
    run_sweep(build_config(SweepConfig, overrides), train_layers)
