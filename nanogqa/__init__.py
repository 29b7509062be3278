"""Train, convert and decode GPTs with any number of key/value heads."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nanogqa.inference.loading import load
    from nanogqa.model import GPT, GPTConfig

__all__ = ["GPT", "GPTConfig", "load"]


def __getattr__(name: str) -> object:  # lazy, so that `prepare` does not import torch
    if name not in __all__:
        raise AttributeError(f"module 'nanogqa' has no attribute {name!r}")
    module = "nanogqa.inference.loading" if name == "load" else "nanogqa.model"
    return getattr(import_module(module), name)
