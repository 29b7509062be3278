"""Selects a record's text field and extracts it. A nested field has a dotted name: `data.text`."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeGuard

Message = dict[str, object]
type ChatRenderer[Chat] = Callable[[list[Message], object], Chat]  # takes messages and tools

STANDARD_KEYS = ("text", "messages")
TOOLS_KEY = "tools"
IDENTIFIER_KEY = re.compile(r"(.*[_.])?(id|uuid|url|path)", re.IGNORECASE)
LIST_SEPARATOR = "\n\n"


def is_conversation(value: object) -> TypeGuard[list[Message]]:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(message, dict) and "role" in message for message in value)


def has_letters(text: str) -> bool:
    return any(char.isalpha() for char in text)


def iter_text_keys(value: object, is_csv: bool, key: str = "") -> Iterator[str]:
    """Yield the dotted key of each string and conversation. A CSV cell must contain a letter."""
    if isinstance(value, dict):
        for name, child in value.items():
            yield from iter_text_keys(child, is_csv, f"{key}.{name}" if key else name)
    elif is_conversation(value):
        yield key
    elif isinstance(value, list):
        for item in value:
            yield from iter_text_keys(item, is_csv, key)
    elif isinstance(value, str) and (not is_csv or has_letters(value)):
        yield key


def list_text_keys(records: Sequence[object], is_csv: bool) -> list[str]:
    keys = (key for record in records for key in iter_text_keys(record, is_csv))
    return list(dict.fromkeys(keys))


def find_standard_key(records: Sequence[dict[str, object]]) -> str | None:
    """Return the top-level key that is `text` or else `messages`, in any letter case."""
    for standard_key in STANDARD_KEYS:
        for record in records:
            for key in record:
                if key.lower() == standard_key:
                    return key
    return None


def has_header_evidence(rows: Sequence[dict[str, object]], text_key: str) -> bool:
    """True if a column of numbers has a name or a blank in the first row, which is thus a header.

    The text column proves nothing, because its name and its values are all text.
    """
    return any(
        key != text_key and (not key or has_letters(key)) and any(row[key] for row in rows)
        for key in rows[0]
    )


def infer_text_key(records: Sequence[dict[str, object]], is_csv: bool) -> str:
    """Return the only text field at any depth, or raise ValueError if it could be the wrong one."""
    text_keys = list_text_keys(records, is_csv)
    if not text_keys:
        raise ValueError(f"no text field. Choose with --text_key from: {', '.join(records[0])}")
    if len(text_keys) > 1:
        raise ValueError(
            f"several text fields. Choose with --text_key from: {', '.join(text_keys)}"
        )
    (key,) = text_keys
    if IDENTIFIER_KEY.fullmatch(key):
        raise ValueError(f"no text field except {key}. To read that field, pass --text_key={key}")
    if is_csv and not has_header_evidence(records, key):
        raise ValueError(
            f"a first row, {key[:60]!r}, that could be a header or a record. Add a header that "
            "names the column `text`, or pass the existing header as --text_key."
        )
    return key


def get_field(value: object, key: str) -> object:
    """Look up a dotted key, in each item where the path crosses a list. Raises KeyError."""
    if value is None:
        return None
    if isinstance(value, list):
        return [get_field(item, key) for item in value]
    if isinstance(value, dict):
        if key in value:
            return value[key]
        for name, child in value.items():
            if key.startswith(f"{name}."):
                return get_field(child, key.removeprefix(f"{name}."))
    raise KeyError(key)


def convert_to_text[Chat](
    value: object, render_chat: ChatRenderer[Chat] | None, tools: object = None
) -> str | Chat:
    """Raises TypeError unless `value` is null, a string, a conversation or a list of those."""
    if value is None or isinstance(value, str):
        return value or ""
    if is_conversation(value):
        if render_chat is None:
            raise ValueError("the record is a conversation, and the tokenizer has no chat template")
        return render_chat(value, tools)
    if isinstance(value, list):
        items = [convert_to_text(item, render_chat) for item in value]
        texts = [item for item in items if isinstance(item, str)]
        if len(texts) < len(items):
            raise ValueError("the field is a list of conversations. Give one in each record.")
        return LIST_SEPARATOR.join(text for text in texts if text)
    raise TypeError(type(value))


def extract_text[Chat](
    record: object, key: str, render_chat: ChatRenderer[Chat] | None
) -> str | Chat:
    """Return field `key` of an object, or the record itself if it is a string or a conversation."""
    if not isinstance(record, dict):
        if not (isinstance(record, str | None) or is_conversation(record)):
            raise ValueError("the record is not an object, a string or a list of messages")
        return convert_to_text(record, render_chat)
    try:
        return convert_to_text(get_field(record, key), render_chat, record.get(TOOLS_KEY))
    except KeyError:
        problem = f"the record has no field {key}"
    except TypeError:
        problem = f"field {key} is neither text nor messages with roles"
    choices = ", ".join(list_text_keys([record], is_csv=False) or record)
    raise ValueError(f"{problem}. Choose with --text_key from: {choices or 'none'}")
