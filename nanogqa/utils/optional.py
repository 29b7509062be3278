"""Packages beyond torch, tiktoken, numpy, wandb and tqdm are imported where they are used."""

from importlib import import_module
from types import ModuleType


def require_package(module: str, purpose: str, requirement: str = "") -> ModuleType:
    """Import `module`, or raise an error that gives its install command."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        remedy = f"pip install {requirement or package}"
        raise ModuleNotFoundError(f"{purpose} needs {package}: {remedy}") from error
