"""The file and field selection of earlier releases, errors included, for resuming their runs.

A result is used only if its fingerprint equals the one in the run's checkpoint.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nanogqa.corpus import fields, locate, records, splits
from nanogqa.corpus.documents import DocumentReader
from nanogqa.corpus.prepare import tokenize_cached
from nanogqa.corpus.token_files import Corpus
from nanogqa.tokenizer import Spec, Tokenizer
from nanogqa.tokenizer.assistant_mask import RenderedChat
from nanogqa.tokenizer.chat import ChatTemplate
from nanogqa.utils.files import get_uncompressed_suffix

V2_SPLIT_PATTERNS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev|eval|evaluation",
    "test": "test|testing",
}
V2_METADATA_FILENAME = re.compile(
    r"(readme|licen[cs]e|citation)(\..*)?|(dataset_\w+|metadata|package)\.json|prepare\.py", re.I
)


class ReaderV1(DocumentReader):
    """Release 14c6f44: only .jsonl and .parquet files have records."""

    version = 1

    def open_records(self, path: Path) -> Iterator[str] | None:
        if path.suffix.lower() not in (".jsonl", ".parquet"):
            return None
        return records.read_records(path, "text")


class ReaderV2(DocumentReader):
    """Release b4ecd65: the default field is the only top-level one that holds text."""

    version = 2

    def open_records(self, path: Path) -> Iterator[str | RenderedChat] | None:
        if not records.has_records(path):
            return None
        objects = records.read_leading_objects(path)
        is_csv = get_uncompressed_suffix(path) in records.CSV_SUFFIXES
        top_level_keys = (
            key
            for record in objects
            for key, value in record.items()
            if fields.is_conversation(value)
            or (isinstance(value, str) and (not is_csv or fields.has_letters(value)))
        )
        key = self.text_key or fields.find_standard_key(objects) or next(top_level_keys, "text")
        return records.read_records(path, key, self.render_chat)


def build_chat_renderer_v2(spec: Spec) -> fields.ChatRenderer[str] | None:
    """A conversation was plain text. BOS is stripped, because `encode_chunks` adds one."""
    tokenizer = Tokenizer(spec)
    if not tokenizer.settings.get("chat_template"):
        return None
    template = ChatTemplate(tokenizer)
    bos = tokenizer.decode([] if tokenizer.bos is None else [tokenizer.bos])
    return lambda messages, _tools: template.render(messages, False).removeprefix(bos)


def get_split_label_v2(path: Path, match_substring: bool) -> str | None:
    if not splits.has_data_suffix(path):
        return None
    filename_pattern = (
        r"(.*[-_.])?({})([-_.\d].*)?" if match_substring else r"({})([-_]?\d.*|\..*)?"
    )
    parts = [*((name, "{}") for name in path.parts[:-1]), (path.name, filename_pattern)]
    for part, pattern in parts:
        for split, words in V2_SPLIT_PATTERNS.items():
            if re.fullmatch(pattern.format(words), part, re.I):
                return split
    return None


def split_directory_v2(directory: Path) -> tuple[list[Path], list[Path]]:
    def find_labels(paths: list[Path], match_substring: bool) -> dict[Path, str]:
        labels = {p: get_split_label_v2(p.relative_to(directory), match_substring) for p in paths}
        return {path: label for path, label in labels.items() if label}

    all_files = splits.list_files(directory)
    data_files = [path for path in all_files if not V2_METADATA_FILENAME.fullmatch(path.name)]
    record_files = list(filter(records.has_records, data_files))
    has_labeled_records = bool(find_labels(record_files, match_substring=True))
    has_labeled_data = bool(find_labels(data_files, match_substring=False))
    if has_labeled_records:
        paths = record_files
    elif record_files or has_labeled_data or (directory / "prepare.py").exists():
        paths = data_files
    else:
        paths = [path for path in all_files if not records.has_records(path)]
    data_file_count = len(set(paths) & set(data_files))
    is_mostly_labeled = 2 * len(find_labels(paths, match_substring=True)) > data_file_count
    labels = find_labels(paths, match_substring=is_mostly_labeled or has_labeled_records)
    if not (is_mostly_labeled and "train" in labels.values()):
        labels = dict.fromkeys(paths, "train") | labels
    train_paths = [path for path in paths if labels.get(path) == "train"]
    val_paths = [path for path in paths if labels.get(path) == "validation"]
    return train_paths, val_paths


def find_legacy_files(dataset: str, reader_version: int) -> tuple[list[Path], list[Path]]:
    if dataset == "fineweb_edu":  # Both releases accepted a partial download.
        return sorted(locate.get_download_directory(dataset).glob("sample/10BT/*.parquet")), []
    if not locate.is_directory(dataset):
        return locate.find_files(dataset)
    if reader_version == 1:
        return splits.list_files(Path(dataset), follow_links=False), []
    return split_directory_v2(Path(dataset))


def find_legacy_corpus(
    dataset: str, spec: Spec, text_key: str | None, fingerprint: str
) -> Corpus | None:
    """Return the tokens that an earlier release made of `dataset`, if they have `fingerprint`."""
    for reader in (ReaderV2(text_key, build_chat_renderer_v2(spec)), ReaderV1()):
        with suppress(ValueError, OSError):
            corpus = tokenize_cached(*find_legacy_files(dataset, reader.version), spec, reader)
            if corpus.fingerprint == fingerprint:
                return corpus
    return None
