"""The values of the key that --vary names, and train.py's settings for each."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import get_type_hints
from urllib.parse import quote

from nanogqa import train
from nanogqa.commands.sweep.common import SweepConfig
from nanogqa.configurator import Overrides, Settings, format_suggestion, parse_args
from nanogqa.training.rates import merge_rate_layers

Value = bool | int | float | str | None
# Keys that identify a run, that make losses incomparable, or that do not affect training.
UNSUPPORTED_KEYS = (
    "out_dir", "init_from", "seed", "n_head", "n_kv_head",
    "dataset", "tokenizer", "text_key", "vocab_size", "eval_iters",
    "eval_only", "eval_interval", "log_interval", "always_save_checkpoint", "device",
    "wandb_log", "wandb_project", "wandb_run_name",
)  # fmt: skip


@dataclass
class GridPoint:
    value: Value  # None without --vary
    train_settings: Settings  # its out_dir holds this value's runs

    @property
    def directory(self) -> Path:
        return Path(self.train_settings["out_dir"])


def merge_layers(layers: list[Settings]) -> Settings:
    """Presets and flags as one dictionary, merged as train.py merges them."""
    overrides = Overrides(item for layer in layers for item in layer.items())
    overrides.layers = layers
    return merge_rate_layers(overrides)


def format_value(value: Value) -> str:
    return "auto" if value is None else str(value)


def get_numbers(values: Collection[Value]) -> list[float]:
    return [value for value in values if isinstance(value, int | float) and type(value) is not bool]


def parse_values(config: SweepConfig) -> list[Value]:
    """The distinct values, with the types that train.py gives them. Numbers are sorted."""
    key = config.vary
    known_keys = [name for cls in train.SETTINGS for name in get_type_hints(cls)]
    if key not in known_keys:
        raise ValueError(f"vary={key} is no key of train.py.{format_suggestion(key, known_keys)}")
    if key in UNSUPPORTED_KEYS:
        raise ValueError(
            f"vary={key} is not supported: the key must affect training, and give comparable "
            "losses. --heads and --seeds set n_kv_head and seed."
        )
    values = [parse_args([f"--{key}={text}"], *train.SETTINGS)[key] for text in config.values]
    distinct_values = list(dict.fromkeys(values))
    numbers = sorted(get_numbers(distinct_values))
    return [*numbers, *(value for value in distinct_values if value not in numbers)]


def build_grid(config: SweepConfig, layers: list[Settings], defaults: Settings) -> list[GridPoint]:
    """Each value acts as one more flag. `defaults` are the values of keys that no layer sets.

    The value that the sweep would have without --vary keeps out_dir, and so reuses its runs.
    """
    base_settings = merge_layers(layers)
    if not config.vary:
        return [GridPoint(None, base_settings)]
    points = []
    for value in parse_values(config):
        settings = merge_layers([*layers[:-1], layers[-1] | {config.vary: value}])
        if defaults | settings != defaults | base_settings:
            name = f"{config.vary}={quote(format_value(value), safe='+')}"
            settings["out_dir"] = str(Path(settings["out_dir"], name))
        points.append(GridPoint(value, settings))
    return points


def find_grid_edge(value: Value, grid: list[GridPoint]) -> str | None:
    """Whether `value` is the "lowest" or the "highest" number. No key takes a value below 0."""
    numbers = get_numbers([point.value for point in grid])
    if len(numbers) > 1 and value == max(numbers):
        return "highest"
    if len(numbers) > 1 and value == min(numbers) and value != 0:
        return "lowest"
    return None


def format_choice(value: Value, grid_edge: str | None) -> str:
    return format_value(value) + (" (edge)" if grid_edge else "")


def format_edge_warnings(key: str, grid_edges: dict[int, str | None]) -> list[str]:
    """`grid_edges` has the result of `find_grid_edge` for each n_kv_head."""
    warnings = []
    for edge, direction in (("lowest", "lower"), ("highest", "higher")):
        head_counts = [str(heads) for heads in grid_edges if grid_edges[heads] == edge]
        if head_counts:
            warnings.append(
                f"For n_kv_head={', '.join(head_counts)}, the best {key} is at the edge of the "
                f"grid. Add a {direction} value to --values: finished runs are reused."
            )
    return warnings
