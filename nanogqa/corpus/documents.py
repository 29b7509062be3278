"""Files -> documents -> chunks of text small enough to tokenize in constant memory."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple, TextIO

from nanogqa.corpus.fields import ChatRenderer
from nanogqa.corpus.records import has_records, read_records
from nanogqa.tokenizer.assistant_mask import RenderedChat, Span
from nanogqa.utils.files import get_uncompressed_suffix, open_text

TEXT_CHUNK_CHARS = 2**18
UP_TO_LAST_WORD_END = re.compile(r".*\S(?=[ \n])", re.DOTALL)  # No GPT-2 token spans that offset.


class Chunk(NamedTuple):
    text: str
    starts_document: bool
    assistant_spans: list[Span] | None = None  # for a conversation, which is always one chunk


def split_document(stream: TextIO) -> Iterator[Chunk]:
    text = stream.read(TEXT_CHUNK_CHARS)
    starts_document = True
    for next_text in iter(lambda: stream.read(TEXT_CHUNK_CHARS), ""):
        match = UP_TO_LAST_WORD_END.match(text)
        end = match.end() if match else len(text)
        yield Chunk(text[:end], starts_document)
        text = text[end:] + next_text
        starts_document = False
    if text:
        yield Chunk(text, starts_document)


@dataclass
class DocumentReader:
    """Reads each record as a document, and any other file as one document."""

    # Part of the token cache's key. Increment it when the same file can yield different text.
    version: ClassVar[int] = 5

    text_key: str | None = None
    render_chat: ChatRenderer[str | RenderedChat] | None = None

    def open_records(self, path: Path) -> Iterator[str | RenderedChat] | None:
        """Return the text of each record, or None if the file is plain text."""
        if not has_records(path):
            return None
        return read_records(path, self.text_key, self.render_chat)

    def iter_chunks(self, paths: list[Path]) -> Iterator[Chunk]:
        for path in paths:
            texts = self.open_records(path)
            if texts is not None:
                for text in texts:
                    if isinstance(text, RenderedChat):
                        yield Chunk(text.text, True, text.assistant_spans)
                    elif 0 < len(text) < TEXT_CHUNK_CHARS and "\r" not in text:
                        yield Chunk(text, starts_document=True)
                    else:
                        yield from split_document(io.StringIO(text, newline=None))
            elif get_uncompressed_suffix(path) == ".tar":
                raise ValueError(f"{path} is an archive. Unpack it, and pass the directory.")
            else:
                with open_text(path) as file:
                    yield from split_document(file)
