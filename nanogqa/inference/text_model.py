"""A loaded model with its tokenizer: text in, text out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TypedDict, Unpack, cast, overload

import torch
from torch.nn import functional as F

from nanogqa.formats import checkpoint
from nanogqa.formats.checkpoint import Checkpoint, HFMetadata
from nanogqa.formats.sources import build_uninitialized_model, get_validated_weights
from nanogqa.inference.completion import Completion
from nanogqa.inference.fast_model import FastGPT
from nanogqa.inference.prompts import (
    Conversation,
    Prompt,
    encode_pair,
    encode_request,
    is_conversation,
)
from nanogqa.inference.quantization import Int8Linear, QuantizedLinear
from nanogqa.inference.scoring import score_token_pairs
from nanogqa.inference.weights import UPCAST_TYPES, MeanCenteredLMHead
from nanogqa.model import GPT, Sampler
from nanogqa.tokenizer import Tokenizer
from nanogqa.tokenizer.chat import ChatTemplate


class CompletionOptions(TypedDict, total=False):
    """The keyword arguments of `TextModel.start`."""

    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    stop: str | Sequence[str]
    seed: int | None
    chat: bool
    system: str | None
    ignore_eos: bool


class TextModel(FastGPT):
    # `load` sets these attributes.
    tokenizer: Tokenizer
    origin: HFMetadata | None
    edits: dict[str, str | None]  # see Checkpoint.edits
    name: str

    def start(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 100,
        temperature: float = 0.8,
        top_k: int | None = 200,
        top_p: float = 1.0,
        stop: str | Sequence[str] = (),
        seed: int | None = None,
        chat: bool = False,
        system: str | None = None,
        ignore_eos: bool = False,
    ) -> Completion:
        """A batch that is ready to decode. The options are sample.py's keys."""
        stops = [stop] if isinstance(stop, str) else stop
        if "" in stops:
            raise ValueError("a stop string cannot be empty")
        conversation_count = sum(map(is_conversation, prompts))
        if system is not None and conversation_count:
            raise ValueError(
                "system applies to strings: give a conversation a role='system' message"
            )
        if system is not None and not chat:
            raise ValueError("a system message needs chat=True")
        if 0 < conversation_count < len(prompts) and not chat:
            raise ValueError("a batch of both strings and conversations needs chat=True")
        template = ChatTemplate(self.tokenizer, self.name) if chat or conversation_count else None
        encode = partial(encode_request, tokenizer=self.tokenizer, template=template, system=system)
        encode_text = cache(encode)  # num_samples repeats one prompt
        ids = [encode_text(p) if isinstance(p, str) else encode(p) for p in prompts]
        eos_ids = template.get_stop_ids() if template else self.tokenizer.eos_ids
        if ignore_eos:
            eos_ids = []
        sampler = Sampler(temperature, top_k or 0, top_p)
        if seed is not None:
            torch.manual_seed(seed)
        return Completion(self, self.tokenizer, ids, max_new_tokens, sampler, stops, eos_ids)

    @overload
    def complete(self, prompt: str | Conversation, **options: Unpack[CompletionOptions]) -> str: ...

    @overload
    def complete(
        self, prompt: list[str] | list[Conversation], **options: Unpack[CompletionOptions]
    ) -> list[str]: ...

    def complete(
        self,
        prompt: str | Conversation | list[str] | list[Conversation],
        **options: Unpack[CompletionOptions],
    ) -> str | list[str]:
        """The text that follows a string, or the assistant's answer to a list of messages (dicts).

        A list of strings or of conversations is a batch, and gives a list. See `start`.
        """
        if isinstance(prompt, dict):
            raise ValueError("a conversation is a list of messages: pass [message], not a dict")
        if isinstance(prompt, str) or is_conversation(prompt):
            return self.start([prompt], **options).finish_decoding()[0]
        return self.start(cast(list[Prompt], prompt), **options).finish_decoding()

    def stream_text(
        self, prompt: str | Conversation, **options: Unpack[CompletionOptions]
    ) -> Iterator[str]:
        """The text of `complete` as it is generated, in chunks of complete characters."""
        completion = self.start([prompt], **options)
        yield from filter(
            None, (completion.sequences[0].read() for _ in completion.iterate_steps())
        )
        yield from filter(None, [completion.sequences[0].read(final=True)])

    def log_probs(self, text: str) -> list[float]:
        """In nats, for each token of `tokenizer.encode(text)` after the first.

        Past block_size, each token has at least block_size // 2 tokens of context.
        """
        ids = torch.tensor(self.tokenizer.encode(text), device=self.device)
        block_size = self.config.block_size
        log_probs: list[float] = []
        while len(log_probs) < len(ids) - 1:
            first = max(0, len(log_probs) - block_size // 2)
            window = ids[first : first + block_size + 1]
            losses: list[float] = []
            for logits in self.iterate_logits(window[:-1]):
                targets = window[1 + len(losses) :][: len(logits)]
                losses += F.cross_entropy(logits, targets, reduction="none").tolist()
            log_probs += [-loss for loss in losses[len(log_probs) - first :]]
        return log_probs

    def score_continuations(self, pairs: Iterable[tuple[str, str]]) -> list[float]:
        """For each (context, continuation), the continuation's log-probability in nats."""
        token_pairs = []
        for index, pair in enumerate(pairs):
            match pair:
                case [str(context), str(continuation)]:
                    token_pairs.append(encode_pair(context, continuation, self.tokenizer))
                case _:
                    raise ValueError(
                        f"pairs[{index}] must be (context, continuation), two strings, not {pair!r}"
                    )
        return [score.log_prob for score in score_token_pairs(self, token_pairs)]

    def save(self, path: str | Path) -> None:
        """Write a new checkpoint file, for `load`, --init_from and export."""
        if Path(path).exists():
            raise FileExistsError(f"{path} exists already. Name a new file.")
        rounded_types = MeanCenteredLMHead, QuantizedLinear, Int8Linear
        if any(isinstance(module, rounded_types) for module in self.modules()):
            raise ValueError('a quantized or rounded model cannot be saved: load dtype="float32"')
        config = replace(self.config, tie_embeddings=self.lm_head.weight is self.wte.weight)
        unloaded_model = build_uninitialized_model(GPT, config)
        expected_types = {name: type(module) for name, module in unloaded_model.named_modules()}
        for name, module in list(self.named_modules())[1:]:
            module_type = (
                type(module).__base__ if type(module) in UPCAST_TYPES.values() else type(module)
            )
            if expected_types.get(name) is not module_type or "forward" in vars(module):
                raise ValueError(
                    f"{name} was replaced, and a checkpoint stores no code. Edit model.py instead."
                )
        saved = Checkpoint(
            config, self.state_dict(), self.tokenizer, origin=self.origin, edits=self.edits
        )
        dict(get_validated_weights(saved, unloaded_model))  # raises if the file could not be loaded
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        checkpoint.save_checkpoint(saved, Path(path))
