"""Continuing a sweep that release 0.2.0 began. All runs of one sweep must have one recipe."""

import hashlib
from pathlib import Path

from nanogqa.commands.sweep.grid import merge_layers
from nanogqa.configurator import Settings
from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.training.init_from import get_fine_tune_defaults
from nanogqa.utils.files import read_json

# That release's value of each setting whose default is now different, or is now derived.
LEGACY_DEFAULTS: Settings = {
    "learning_rate": 3e-3,
    "muon_lr": 0.02,
    "muon_momentum": 0.9,
    "embedding_lr_scale": 1.0,
}


def is_legacy_sweep(layers: list[Settings]) -> bool:
    path = Path(merge_layers(layers)["out_dir"], "settings.json")
    return path.exists() and "format_version" not in read_json(path)


def flatten_layers(layers: list[Settings]) -> Settings:
    """Merge as that release did, where learning_rate did not scale muon_lr."""
    return {key: value for layer in layers for key, value in layer.items()}


def get_scratch_layers(layers: list[Settings]) -> list[Settings]:
    """The empty last layer receives the value of --vary, which does scale muon_lr."""
    return [LEGACY_DEFAULTS | flatten_layers(layers), {}]


def get_conversion_layers(layers: list[Settings], source: Checkpoint) -> list[Settings]:
    """As `get_scratch_layers`, with the rates that a conversion derives from `source`."""
    settings = flatten_layers(layers)
    defaults = get_fine_tune_defaults(source, settings.get("pool", "fit") == "fit")
    if "learning_rate" in settings:
        settings.setdefault("muon_lr", defaults["muon_lr"])
    return [settings, {}]


def compute_sampled_digest(source: Checkpoint) -> str:
    """The "weights" entry of that release's settings.json."""
    digest = hashlib.sha256()
    for name in sorted(source.weights):
        digest.update(source.weights[name].flatten()[::997].float().numpy().tobytes())
    return digest.hexdigest()
