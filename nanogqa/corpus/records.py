"""Parses JSON, CSV and parquet files into records, and yields each record's text."""

import csv
import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from nanogqa.corpus import fields
from nanogqa.utils.files import get_uncompressed_suffix, open_text
from nanogqa.utils.optional import require_package

CSV_SUFFIXES = (".csv", ".tsv")
RECORD_SUFFIXES = (".jsonl", ".jsonlines", ".ndjson", ".json", ".parquet", *CSV_SUFFIXES)
MAX_RECORD_CHARS = 2**25  # A record and a JSON array are each held in memory whole.
MAX_ARRAY_CHARS = 2**28
LOOKAHEAD_RECORD_COUNT = 100  # The text field is selected from this many leading records.


class Record(NamedTuple):
    location: str  # for error messages: "line 7"
    value: object


def has_records(path: Path) -> bool:
    return get_uncompressed_suffix(path) in RECORD_SUFFIXES


def iter_lines(path: Path, file: TextIO) -> Iterator[str]:
    for line in iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""):
        if len(line) > MAX_RECORD_CHARS:
            raise ValueError(
                f"{path} has a record of over {MAX_RECORD_CHARS:,} characters. Split it."
            )
        yield line


def parse_json(path: Path, text: str, first_line_number: int) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {first_line_number + error.lineno - 1}: not a JSON record "
            f"({error.msg}). Give one record on each line, or one array of records."
        ) from error


def check_array_size(path: Path) -> None:
    char_count = 0
    with open_text(path) as file:
        for chunk in iter(lambda: file.read(2**20), ""):
            char_count += len(chunk)
            if char_count > MAX_ARRAY_CHARS:
                raise ValueError(
                    f"{path} is one JSON array of over {MAX_ARRAY_CHARS:,} characters. "
                    "Save it as JSON lines."
                )


def iter_json_records(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        is_array = file.read(4096).lstrip().startswith("[")
    if is_array:
        check_array_size(path)
        with open_text(path) as file:
            array = parse_json(path, file.read(), 1)
        assert isinstance(array, list)
        for number, value in enumerate(array, 1):
            yield Record(f"record {number}", value)
        return
    with open_text(path) as file:
        for number, line in enumerate(iter_lines(path, file), 1):
            if not line.isspace():
                yield Record(f"line {number}", parse_json(path, line.rstrip(), number))


def iter_csv_records(path: Path) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    with open_text(path) as file:
        first_line = next((line for line in iter_lines(path, file) if not line.isspace()), "")
    delimiters = (
        "\t,;" if get_uncompressed_suffix(path) == ".tsv" else ",;\t"
    )  # Spreadsheets write all three.
    delimiter = next((char for char in delimiters if char in first_line), delimiters[0])
    with open_text(path) as file:
        reader = csv.reader(iter_lines(path, file), delimiter=delimiter, strict=True)
        rows = (row for row in reader if any(cell.strip() for cell in row))
        try:
            header = [name.strip() for name in next(rows, [])]
            is_title = len(header) > 1 and not any(header[1:]) and header[0].lower() != "text"
            if is_title or any(name.isdecimal() or "|" in name for name in header):
                raise csv.Error(f"{first_line.strip()[:60]!r} is not a header of column names")
            for row in rows:
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row):
                    raise csv.Error("a quotation mark seems to have joined several rows")
                if len(row) != len(header):
                    raise csv.Error(f"{len(row)} fields under a header of {len(header)}")
                yield Record(f"line {reader.line_num}", dict(zip(header, row, strict=True)))
        except csv.Error as error:
            raise ValueError(
                f"{path}, line {reader.line_num}: {error}. A table needs a header, and quoting as "
                "spreadsheets write it."
            ) from error


def iter_parquet_records(path: Path, key: str | None) -> Iterator[Record]:
    parquet = require_package("pyarrow.parquet", "Reading .parquet")
    try:
        table = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    except ValueError as error:
        raise ValueError(f"{path} is not a complete parquet file: {error}") from error
    names = table.schema_arrow.names
    columns = [name for name in names if key and f"{key}.".startswith(f"{name}.")]
    if columns:
        columns = [name for name in names if name in {*columns, fields.TOOLS_KEY}]
    batches = table.iter_batches(256, columns=columns or None, use_threads=False)
    rows = chain.from_iterable(batch.to_pylist() for batch in batches)
    for number, row in enumerate(rows, 1):
        yield Record(f"row {number}", row)


def iter_records(path: Path, key: str | None = None) -> Iterator[Record]:
    """With a `key`, a parquet file is read only in the column that holds it, and in `tools`."""
    if get_uncompressed_suffix(path) == ".parquet":
        return iter_parquet_records(path, key)
    if get_uncompressed_suffix(path) in CSV_SUFFIXES:
        return iter_csv_records(path)
    return iter_json_records(path)


def read_leading_objects(path: Path) -> list[dict[str, object]]:
    records = islice(iter_records(path), LOOKAHEAD_RECORD_COUNT)
    return [record.value for record in records if isinstance(record.value, dict)]


def select_text_key(path: Path, is_csv: bool) -> tuple[str, bool]:
    """Return the file's text field, and whether it was inferred from the values."""
    objects = read_leading_objects(path)
    standard_key = fields.find_standard_key(objects)
    if standard_key or not objects:
        return standard_key or "text", False
    try:
        return fields.infer_text_key(objects, is_csv), True
    except ValueError as error:
        raise ValueError(f"{path} has {error}") from error


def read_records[Chat](
    path: Path, key: str | None = None, render_chat: fields.ChatRenderer[Chat] | None = None
) -> Iterator[str | Chat]:
    """Yield field `key` of each record. An inferred key must be the only text field in all."""
    is_csv = get_uncompressed_suffix(path) in CSV_SUFFIXES
    is_inferred = False
    if key is None:
        key, is_inferred = select_text_key(path, is_csv)
    for location, value in iter_records(path, None if is_inferred else key):
        try:
            if is_inferred and isinstance(value, dict):
                text_keys = sorted({key, *fields.iter_text_keys(value, is_csv)})
                if len(text_keys) > 1:
                    raise ValueError(
                        f"several text fields. Choose with --text_key from: {', '.join(text_keys)}"
                    )
            text = fields.extract_text(value, key, render_chat)
            if isinstance(text, str):
                text.encode()  # Raises on an unpaired surrogate.
        except ValueError as error:
            raise ValueError(f"{path}, {location}: {error}") from error
        yield text
