"""Keep muon_lr proportional to learning_rate, so that learning_rate alone scales every update.

Settings come in layers: the source's or the resumed run's, each preset, and the command line.
A layer that sets learning_rate without muon_lr keeps the ratio of the layers before it.
"""

from nanogqa.configurator import Overrides, Settings


def get_muon_lr(*layers: Settings) -> float | None:
    """The muon_lr that `layers` give, later ones winning. None if no layer sets it."""
    learning_rate = None
    muon_lr = None
    for layer in layers:
        if layer.get("muon_lr") is not None:
            muon_lr = layer["muon_lr"]
        elif muon_lr and learning_rate and "learning_rate" in layer:
            muon_lr *= layer["learning_rate"] / learning_rate
        learning_rate = layer.get("learning_rate", learning_rate)
    return muon_lr


def merge_rate_layers(overrides: Settings, resuming: bool = False) -> Settings:
    """`overrides` as one layer, whose muon_lr is scaled, or absent if no layer sets it.

    When `resuming`, only the last layer that sets a rate can set muon_lr. A run that is given its
    own preset and --learning_rate again therefore keeps its saved muon_lr.
    """
    layers = overrides.layers if isinstance(overrides, Overrides) else [overrides]
    rate_layers = [layer for layer in layers if layer.keys() & {"learning_rate", "muon_lr"}]
    muon_lr = get_muon_lr(*(rate_layers[-1:] if resuming else rate_layers))
    merged = {key: value for key, value in overrides.items() if key != "muon_lr"}
    return merged if muon_lr is None else merged | {"muon_lr": muon_lr}
