"""Resolves --dataset to its train and validation files."""

import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path

from filelock import FileLock

from nanogqa.configurator import ROOT, format_suggestion
from nanogqa.corpus.splits import split_directory
from nanogqa.utils.files import get_cache_directory


def list_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted((ROOT / "data").glob("*.py"))}


def resolve_dataset(dataset: str) -> str:
    """Return a recipe's name or an absolute path. As in nanoGPT, `name` may mean `data/name/`."""
    is_recipe = dataset in list_recipes()
    if dataset and not is_recipe and Path(dataset).exists():
        return str(Path(dataset).resolve())
    for directory in (Path("data", dataset), ROOT / "data" / dataset) if dataset else ():
        if (directory / "train.bin").is_file() or (directory.is_dir() and not is_recipe):
            return str(directory.resolve())
    if is_recipe:
        return dataset
    raise ValueError(
        f"dataset {dataset} is neither a path that exists, nor a directory under data/, nor one "
        f"of {', '.join(list_recipes())}.{format_suggestion(dataset, list_recipes())}"
    )


def is_directory(dataset: str) -> bool:
    """For a resolved dataset. A recipe wins over a working-directory entry of the same name."""
    return dataset not in list_recipes() and Path(dataset).is_dir()


def get_download_directory(recipe_name: str) -> Path:
    return get_cache_directory("downloads") / recipe_name


def call_recipe[T](recipe_name: str, function: Callable[..., T], *args: object) -> T:
    """`function(download_directory, *args)`, in one process at a time."""
    download_directory = get_download_directory(recipe_name)
    download_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{download_directory}.lock"):
        return function(download_directory, *args)


def list_shard_downloads(dataset: str) -> list[Callable[[], Path]]:
    """For each shard, a function that downloads it. Empty unless a recipe has download_shard."""
    if dataset not in list_recipes():
        return []
    recipe = runpy.run_path(str(list_recipes()[dataset]))
    names = recipe.get("SHARD_NAMES", []) if "download_shard" in recipe else []
    return [partial(call_recipe, dataset, recipe["download_shard"], name) for name in names]


def find_files(dataset: str) -> tuple[list[Path], list[Path]]:
    """Return a resolved dataset's train and validation files. The second list may be empty."""
    shard_downloads = list_shard_downloads(dataset)
    if shard_downloads:
        return [download() for download in shard_downloads], []
    if dataset in list_recipes():
        return call_recipe(dataset, runpy.run_path(str(list_recipes()[dataset]))["files"])
    if is_directory(dataset):
        return split_directory(Path(dataset))
    return [Path(dataset)], []
