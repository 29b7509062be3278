"""Assigns a directory's files to the train and validation splits. docs/data.md has the rules."""

import os
import re
from collections import defaultdict
from pathlib import Path

from nanogqa.corpus.records import has_records
from nanogqa.utils.console import log_message
from nanogqa.utils.files import get_uncompressed_suffix

SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# The suffix ends at the shard number or the file extension: `_sft` in `train_sft-00001.parquet`.
SPLIT_FILENAME = re.compile(
    rf"(?P<prefix>.*[-_. ])?(?P<word>{'|'.join(SPLIT_BY_WORD)})"
    r"(?P<suffix>[-_ ][^.]*?)??([-_ ]?\d.*|\..*)?"
)
DOCUMENTATION_FILENAME = re.compile(
    r"(readme|licen[cs]e|citation|changelog)(\.(md|txt|rst|cff|bib))?", re.IGNORECASE
)
METADATA_FILENAME = re.compile(
    r"(dataset_(info|infos|dict)|metadata|package)\.json|prepare\.py", re.IGNORECASE
)
TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".raw", ".tokens")
SCRIPT_SUFFIXES = (".py", ".sh", ".ipynb")


def list_files(directory: Path, follow_links: bool = True) -> list[Path]:
    """List the non-hidden files at any depth, sorted. A linked directory is visited once."""
    paths = []
    visited = set[str]()
    for root, subdirectories, filenames in os.walk(directory, followlinks=follow_links):
        if os.path.realpath(root) in visited:
            subdirectories.clear()
            continue
        visited.add(os.path.realpath(root))
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        paths += [Path(root, name) for name in filenames if not name.startswith(".")]
    return sorted(filter(Path.is_file, paths))


def has_data_suffix(path: Path) -> bool:
    return has_records(path) or get_uncompressed_suffix(path) in TEXT_SUFFIXES


def find_split_labels(paths: list[Path]) -> dict[Path, str]:
    """Map each relative path that names a split to that split. The outermost directory wins.

    A word inside a longer filename counts only if the same name exists for the train split and
    for another one: `wiki.train.raw` with `wiki.test.raw`, but not `unit-testing.jsonl` alone.
    """
    labels = {}
    labels_by_affixes: dict[tuple[str, str], dict[Path, str]] = defaultdict(dict)
    for path in paths:
        words = [name.lower() for name in path.parts[:-1] if name.lower() in SPLIT_BY_WORD]
        match = SPLIT_FILENAME.fullmatch(path.name.lower())
        if words:
            labels[path] = SPLIT_BY_WORD[words[0]]
        elif match and has_data_suffix(path):
            affixes = (match["prefix"] or "", match["suffix"] or "")
            labels_by_affixes[affixes][path] = SPLIT_BY_WORD[match["word"]]
    for affixes, group in labels_by_affixes.items():
        if affixes == ("", "") or set(group.values()) > {"train"}:
            labels |= group
    return labels


def summarize_paths(paths: list[Path]) -> str:
    names = ", ".join(map(str, paths[:3]))
    return f"{names} and {len(paths) - 3:,} more" if len(paths) > 3 else names


def assign_splits(directory: Path, paths: list[Path]) -> dict[Path, str]:
    """Map relative paths to splits, omitting the files that only describe a dataset."""
    documents = [path for path in paths if not METADATA_FILENAME.fullmatch(path.name)]
    data_files = [path for path in documents if not DOCUMENTATION_FILENAME.fullmatch(path.name)]
    labels = find_split_labels(data_files)
    unlabeled = [path for path in data_files if path not in labels]
    is_source_tree = any(path.suffix in SCRIPT_SUFFIXES for path in labels)
    if not is_source_tree:
        unlabeled = [path for path in unlabeled if path.suffix not in SCRIPT_SUFFIXES]
    if "train" in labels.values() and not unlabeled:
        return labels

    held_out = sorted(path for path in labels if labels[path] != "train" and has_data_suffix(path))
    if held_out:
        problem = "there is no train split"
        if unlabeled:
            problem = f"no split is given for {summarize_paths(unlabeled)}"
        raise ValueError(
            f"In {directory}, the validation or test split seems to be "
            f"{summarize_paths(held_out)}, but {problem}. Move all training text into "
            f"{directory / 'train'}, and other files out of the dataset."
        )
    is_dataset = Path("prepare.py") in paths or any(map(has_records, data_files))
    return dict.fromkeys(data_files if is_dataset else documents, "train")


def split_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the train and validation files, and log which files are used and skipped."""
    paths = [path.relative_to(directory) for path in list_files(directory)]
    splits = assign_splits(directory, paths)
    train_paths = [path for path in paths if splits.get(path) == "train"]
    val_paths = [path for path in paths if splits.get(path) == "validation"]
    if not train_paths:
        raise ValueError(f"{directory} contains no files to train on")
    skipped = [path for path in paths if splits.get(path) not in ("train", "validation")]
    groups = {"training on": train_paths, "validating on": val_paths, "skipping": skipped}
    summaries = [f"{action} {summarize_paths(group)}" for action, group in groups.items() if group]
    log_message(f"In {directory}: {'; '.join(summaries)}")
    return [directory / path for path in train_paths], [directory / path for path in val_paths]
