"""Prompts, from the command line, a file or a caller, as tokens."""

from pathlib import Path
from typing import TypeGuard, cast

from nanogqa.corpus.records import has_records, read_records
from nanogqa.tokenizer import Tokenizer
from nanogqa.tokenizer.chat import ChatTemplate, Message
from nanogqa.utils.files import open_text

ROLES = ("system", "developer", "user", "assistant", "tool")

type Conversation = list[Message]
type Prompt = str | list[int] | Conversation


def read_prompts(start: str, file: str | None, text_key: str | None) -> list[str]:
    """The prompts in `file` (--prompts), or else the one that `start` holds or names."""
    if start.startswith("FILE:"):
        with open_text(Path(start.removeprefix("FILE:"))) as stream:
            return [stream.read()]
    if not file:
        return [start]
    if has_records(Path(file)):
        texts = list(read_records(Path(file), text_key))
    else:
        with open_text(Path(file)) as stream:
            texts = [line.removesuffix("\n") for line in stream if line.strip()]
    if not texts:
        raise ValueError(f"{file} contains no prompts")
    return texts


def encode_prompt(text: str, tokenizer: Tokenizer) -> list[int]:
    """An empty prompt becomes the end-of-text token, or else a newline, or else id 0."""
    has_newline = "\n" in tokenizer.spec.get("chars", "\n")
    if text == "\n" and not has_newline:  # sample.py's default prompt
        text = ""
    start_ids = tokenizer.eos_ids[:1] or (tokenizer.encode("\n") if has_newline else [0])
    return tokenizer.encode(text) or start_ids


def is_conversation(prompt: object) -> TypeGuard[Conversation]:
    """One dict suffices, so that a malformed conversation is reported and not run as a batch."""
    return isinstance(prompt, list | tuple) and any(isinstance(item, dict) for item in prompt)


def validate_conversation(messages: Conversation) -> None:
    """Many templates skip an unknown role, or render a missing content as empty text."""
    for index, message in enumerate(messages):
        if not isinstance(message, dict):
            raise ValueError(f"message {index} must be a dict of role and content, not {message!r}")
        role = message.get("role")
        content = message.get("content")
        if role not in ROLES:
            raise ValueError(
                f"the role of message {index} must be one of {', '.join(ROLES)}, not {role!r}"
            )
        if not (isinstance(content, str) or (content is None and message.get("tool_calls"))):
            raise ValueError(f"the content of message {index} must be a string, not {content!r}")
    if messages[-1]["role"] == "assistant":
        raise ValueError("the last message has role='assistant': append a message to answer")


def encode_request(
    prompt: Prompt, tokenizer: Tokenizer, template: ChatTemplate | None, system: str | None
) -> list[int]:
    """The ids of one prompt. Given a template, a string is a user's message."""
    if isinstance(prompt, str):
        if template:
            return template.encode_prompt(prompt, system)
        return encode_prompt(prompt, tokenizer)
    if template and is_conversation(prompt):
        validate_conversation(prompt)
        text = template.render(list(prompt), add_generation_prompt=True)
        return tokenizer.to_array(text).tolist()  # the template renders BOS, if there is one
    return cast(list[int], prompt)


def get_prefix_id(tokenizer: Tokenizer) -> int:
    """The context of a text's first token: BOS, even if `encode` adds none, or an empty prompt."""
    bos_token = tokenizer.settings.get("bos_token")
    has_bos_token = tokenizer.kind == "hf" and isinstance(bos_token, str)
    bos_id = tokenizer.hf_backend.token_to_id(str(bos_token)) if has_bos_token else None
    return encode_prompt("", tokenizer)[0] if bos_id is None else bos_id


def encode_pair(
    context: str, continuation: str, tokenizer: Tokenizer
) -> tuple[list[int], list[int]]:
    """The ids of both, split at the boundary that lm-evaluation-harness defines.

    The joined text is encoded, and the context's trailing whitespace belongs to the continuation.
    """
    stripped_context = context.rstrip()
    context_ids = tokenizer.encode(stripped_context)
    continuation_ids = tokenizer.encode(context + continuation)[len(context_ids) :]
    if not continuation_ids:  # it merged into the context's last token, or it is empty
        remainder = context[len(stripped_context) :] + continuation
        continuation_ids = tokenizer.to_array(remainder).tolist()
    if not context_ids:
        context_ids = [get_prefix_id(tokenizer)]
        if continuation_ids[:1] == context_ids and context_ids[0] in tokenizer.added_ids:
            continuation_ids = continuation_ids[1:]  # the text spells out the prefix token
    return context_ids, continuation_ids
