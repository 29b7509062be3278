"""A model with its tokenizer and its training state, and the checkpoint file format.

docs/design.md lists the file's keys.
"""

import pickle
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from nanogqa.configurator import Settings
from nanogqa.formats.architecture import Probe
from nanogqa.model import GPTConfig
from nanogqa.tokenizer import Tokenizer
from nanogqa.utils.files import JSONObject, atomic_write

FORMAT_VERSION = 1
PlainData = dict[str, Any]  # tensors, containers and scalars, which load with weights_only=True


@dataclass
class TrainState:
    """What resuming needs beyond the weights. Only ckpt.pt has it."""

    optimizer: dict[str, list[Tensor]]
    scaler: JSONObject
    data: str  # the corpus's fingerprint
    command: Settings  # the overrides from the presets and the command line
    run_id: str  # for wandb
    teacher: "Checkpoint | None"


@dataclass
class HFMetadata:
    """The metadata of an imported Hugging Face model, which an export preserves."""

    config: JSONObject  # config.json
    generation: JSONObject  # generation_config.json
    dtype: str


@dataclass
class Checkpoint:
    """The in-memory form of a model from any supported format."""

    config: GPTConfig
    weights: Mapping[str, Tensor]  # by the names in GPT's state dict
    tokenizer: Tokenizer
    iter: int | None = None  # the steps trained
    val_loss: float | None = None
    settings: Settings = field(default_factory=dict)  # of the training run
    fine_tune: bool = False  # whether that run used the lower learning rates for fine-tuning
    progress: TrainState | None = None
    origin: HFMetadata | None = None
    signature: Tensor | None = None  # of the model.py that saved it; None: the stock one
    # Up to 0.2.0, the edited functions of that model.py. What they computed is unknown.
    edits: dict[str, str | None] = field(default_factory=dict)

    def has_same_vocabulary(self, other: "Checkpoint") -> bool:
        has_same_size = self.config.vocab_size == other.config.vocab_size
        return has_same_size and self.tokenizer.has_same_ids(other.tokenizer)


OPTIONAL_KEYS = ("iter", "val_loss", "settings", "fine_tune")


def to_plain_data(checkpoint: Checkpoint) -> PlainData:
    data = {
        "format_version": FORMAT_VERSION,
        "model_args": asdict(checkpoint.config),
        "model": dict(checkpoint.weights),
        "tokenizer": checkpoint.tokenizer.spec,
        "signature": Probe(checkpoint.config).signature,
        "edits": checkpoint.edits,
    }
    for key in OPTIONAL_KEYS:
        if getattr(checkpoint, key) is not None:
            data[key] = getattr(checkpoint, key)
    if checkpoint.origin:
        data["origin"] = asdict(checkpoint.origin)
    progress = checkpoint.progress
    if progress:
        data |= vars(progress) | {"teacher": progress.teacher and to_plain_data(progress.teacher)}
    return data


def from_plain_data(data: PlainData) -> Checkpoint:
    if "signature" not in data:  # up to 0.2.0, which ignored rope_type
        (data["model_args"].get("rope_scaling") or {}).pop("rope_type", None)
    unknown_keys = data["model_args"].keys() - {key.name for key in fields(GPTConfig)}
    if unknown_keys:
        raise ValueError(
            f"this checkpoint has {', '.join(sorted(unknown_keys))}, which GPTConfig lacks. "
            "Open it with the model.py that trained it."
        )
    config = GPTConfig(**data["model_args"])
    for key, saved_value in data["model_args"].items():
        if getattr(config, key) != saved_value:
            raise ValueError(
                f"GPTConfig changes this checkpoint's {key} from {saved_value} to "
                f"{getattr(config, key)}. Open it with the model.py that trained it."
            )
    progress = None
    if "optimizer" in data:
        progress = TrainState(**{key.name: data[key.name] for key in fields(TrainState)})
        progress.teacher = data["teacher"] and from_plain_data(data["teacher"])
    return Checkpoint(
        config,
        data["model"],
        Tokenizer(data["tokenizer"]),
        progress=progress,
        signature=data.get("signature"),
        edits=data.get("edits", {}),
        origin=HFMetadata(**data["origin"]) if "origin" in data else None,
        **{key: data[key] for key in OPTIONAL_KEYS if key in data},
    )


def move_to_cpu[Tree](tree: Tree, copy: bool = False) -> Tree:
    """So that a file opens without a GPU. With `copy`, the originals may then be modified."""
    copies: dict[int, Tensor] = {}  # by address, so that tied weights are stored once

    def move_tensor(tensor: Tensor) -> Tensor:
        if tensor.data_ptr() not in copies:
            copies[tensor.data_ptr()] = tensor.to("cpu", copy=copy)
        return copies[tensor.data_ptr()]

    return tree_map_only(Tensor, move_tensor, tree)


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    with atomic_write(path) as file:
        torch.save(move_to_cpu(to_plain_data(checkpoint)), file)


def load_plain_data(path: Path, mmap: bool = True) -> Any:
    """Load a torch.save file with weights_only=True, which runs no code from it."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise ValueError(f"{path} is refused: opening it could run code from it") from error
    except (RuntimeError, OSError, EOFError) as error:
        raise ValueError(f"{path} is truncated, unreadable or not a checkpoint") from error
