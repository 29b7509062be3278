"""A model's chat template, rendered as transformers renders it, in Jinja's sandbox."""

import json
import re
from datetime import datetime
from functools import partial
from typing import NoReturn

from nanogqa.tokenizer import Tokenizer
from nanogqa.utils.files import JSONObject

Message = JSONObject
type Tools = list[JSONObject] | None  # JSON schemas of the functions that the assistant may call


def raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, model_name: str = "this model") -> None:
        from jinja2 import TemplateError  # torch depends on Jinja
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        self.tokenizer = tokenizer
        settings = tokenizer.settings
        source = settings.get("chat_template")
        if not isinstance(source, str):
            raise ValueError(f"{model_name} has no chat template")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        variables: dict[str, object] = {
            "bos_token": "",
            "eos_token": "",
            "documents": None,
            "raise_exception": raise_exception,
            "strftime_now": datetime.now().strftime,
        }
        variables |= {
            key: value for key, value in settings.items() if key.endswith("_token") and value
        }
        # transformers' {% generation %} tag marks the assistant's text. `render` defines the call.
        source = re.sub(r"(\{%[-+]?\s*)generation(?=\s*[-+]?%\})", r"\1call mark_turn()", source)
        source = re.sub(r"(\{%[-+]?\s*)endgeneration(?=\s*[-+]?%\})", r"\1endcall", source)
        try:
            self.template = environment.from_string(source, variables)
        except TemplateError as error:
            raise ValueError(f"the chat template of {model_name} is not valid: {error}") from error

    def render(
        self,
        messages: list[Message],
        add_generation_prompt: bool,
        tools: Tools = None,
        generation_marker: str = "",
    ) -> str:
        """`add_generation_prompt` appends the header of the assistant's turn.

        `generation_marker` is written before and after the output of each {% generation %} block.
        """
        try:
            return self.template.render(
                messages=messages,
                add_generation_prompt=add_generation_prompt,
                tools=tools,
                mark_turn=lambda caller: generation_marker + caller() + generation_marker,
            )
        except Exception as error:  # a template is a program, and can raise any exception
            raise ValueError(f"the chat template failed on this conversation: {error}") from error

    def encode_prompt(self, text: str, system: str | None = None) -> list[int]:
        """The ids of one user message. They include BOS only if the template renders it."""
        messages = [] if system is None else [{"role": "system", "content": system}]
        messages.append({"role": "user", "content": text})
        return self.tokenizer.to_array(self.render(messages, add_generation_prompt=True)).tolist()

    def get_stop_ids(self) -> list[int]:
        """The tokenizer's eos_ids, and the added token that ends the assistant's turn."""
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "MARK"}]
        suffix = self.render(messages, add_generation_prompt=False).rpartition("MARK")[2].strip()
        first_ids = self.tokenizer.to_array(suffix).tolist()[:1]
        return [*self.tokenizer.eos_ids, *(i for i in first_ids if i in self.tokenizer.added_ids)]
