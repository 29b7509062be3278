"""Finds the tokens of a conversation that the assistant generates."""

import json
import re
import uuid
from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nanogqa.tokenizer import Tokenizer
from nanogqa.tokenizer.chat import ChatTemplate, Message, Tools

SENTINEL = uuid.uuid4().hex  # text that no conversation contains
Span = tuple[int, int]  # character offsets: start, and exclusive end


class RenderedChat(NamedTuple):
    text: str
    assistant_spans: list[Span]


def parse_tools(value: object) -> Tools:
    """A record's `tools` field: a list of objects, that list as a JSON string, or empty."""
    if value and isinstance(value, str):
        try:
            value = json.loads(value)
        except json.JSONDecodeError as error:
            raise ValueError(f"field tools is not valid JSON ({error.msg})") from error
    if not value:
        return None
    if not isinstance(value, list) or not all(isinstance(tool, dict) for tool in value):
        raise ValueError("field tools is not a list of objects")
    return value


def normalize_message(message: Message) -> Message:
    """Null fields are dropped: a table gives each message the fields of all the others."""
    message = {
        key: value
        for key, value in message.items()
        if value is not None or key in ("role", "content")
    }
    content = message.get("content")
    if isinstance(content, str):
        return message | {"content": re.sub(r"\r\n?", "\n", content)}
    return message


def get_common_prefix_length(text: str, prefix: str) -> int:
    lengths = range(1, len(prefix) + 1)
    return bisect_left(lengths, True, key=lambda length: not text.startswith(prefix[:length]))


class AssistantSpanFinder:
    """A span is what the model generates in one turn, up to and including its stop token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.template = ChatTemplate(tokenizer)
        stop_texts = [tokenizer.decode([token_id]) for token_id in self.template.get_stop_ids()]
        stop_regex = "|".join(map(re.escape, filter(str.strip, stop_texts))) or "(?!)"
        self.stop_pattern = re.compile(rf"\s*(?:{stop_regex})")
        messages = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": SENTINEL},
            {"role": "user", "content": SENTINEL},
        ]
        text = self.template.render(messages, add_generation_prompt=True)
        turn_separator = text.partition(SENTINEL)[2].partition(SENTINEL)[0]
        self.has_stop_after_each_turn = bool(self.stop_pattern.search(turn_separator))

    def render(self, messages: list[Message], tools_field: object) -> RenderedChat:
        messages = list(map(normalize_message, messages))
        tools = parse_tools(tools_field)
        text = self.template.render(messages, add_generation_prompt=False, tools=tools)
        text.encode()  # raises on an unpaired surrogate
        spans = self.find_marked_spans(messages, tools, text) or [
            self.find_turn_span(messages, tools, index, text)
            for index, message in enumerate(messages)
            if message["role"] == "assistant"
        ]
        return RenderedChat(text, [self.include_stop_token(text, span) for span in spans])

    def find_marked_spans(self, messages: list[Message], tools: Tools, text: str) -> list[Span]:
        """The output of the template's {% generation %} blocks, if it has any."""
        marked_text = self.template.render(messages, False, tools, generation_marker=SENTINEL)
        pieces = marked_text.split(SENTINEL)
        if "".join(pieces) != text:  # the template filters the output of such a block
            return []
        boundaries = np.cumsum([len(piece) for piece in pieces[:-1]]).tolist()
        return list(zip(boundaries[::2], boundaries[1::2], strict=True))

    def find_turn_span(self, messages: list[Message], tools: Tools, index: int, text: str) -> Span:
        """Locate messages[index] in `text` by rendering it again with other content.

        Rendering messages[:index + 1] would not do: many templates write the last turn differently.
        """
        replaced = list(messages)
        replaced[index] = messages[index] | {"content": SENTINEL}
        replaced_text = self.template.render(replaced, False, tools)
        prefix, has_content, suffix = replaced_text.partition(SENTINEL)
        prompt = self.template.render(messages[:index], True, tools) if index else None
        starts = [get_common_prefix_length(text, prefix)] if has_content else []
        if prompt and text.startswith(prompt):  # the turn may begin before its content
            starts.append(len(prompt))
        if not starts:
            raise ValueError(f"the chat template does not render assistant message {index + 1}")
        start = min(starts)
        end = start
        if has_content and text.endswith(suffix):
            end = max(start, len(text) - len(suffix))
        stop = self.stop_pattern.search(text, end)  # tool calls may follow the content
        return start, stop.end() if stop and self.has_stop_after_each_turn else end

    def include_stop_token(self, text: str, span: Span) -> Span:
        """A model that is never trained on its stop token does not stop."""
        start, end = span
        next_stop = self.stop_pattern.match(text, end)
        if next_stop and not self.stop_pattern.search(text, start, end):
            return start, next_stop.end()
        return span


def encode_with_mask(
    tokenizer: Tokenizer, chats: list[RenderedChat]
) -> list[tuple[list[int], NDArray[np.bool_]]]:
    """Each chat's ids, and whether each token overlaps an assistant span. Uses all cores.

    As in ChatTemplate.encode_prompt, the ids include BOS only if the template renders it.
    """
    texts = [chat.text for chat in chats]
    encodings = tokenizer.hf_backend.encode_batch(texts, add_special_tokens=False)
    results = []
    for chat, encoding in zip(chats, encodings, strict=True):
        token_starts, token_ends = np.array(encoding.offsets).reshape(-1, 2).T
        mask = np.zeros(len(encoding.ids), bool)
        for start, end in chat.assistant_spans:
            mask |= (token_starts < end) & (token_ends > start)
        results.append((encoding.ids, mask))
    return results
