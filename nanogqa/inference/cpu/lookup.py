"""Prompt lookup: where one sequence repeats earlier text, compute several of its steps in one pass.

A pass over a few tokens reads the weights once, so it costs little more than a step. The logits
after a drafted token are used only if the sampler then picks that token. They equal a step's up to
rounding. After github.com/apoorvumang/prompt-lookup-decoding.
"""

from collections import deque
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nanogqa.formats.architecture import Probe
from nanogqa.inference.cpu.engine import NumbaEngine, Replay
from nanogqa.inference.engine import DecodeState
from nanogqa.model import GPT

DRAFT_TOKEN_COUNT = 7  # tokens in a pass, after the one that is known
MIN_NGRAM_LENGTH = 6  # the fewest tokens that must repeat before any are drafted


class Drafter:
    """One sequence's text so far, and the logits that were computed ahead for it."""

    def __init__(self, prompt: list[int]) -> None:
        self.text = "".join(map(chr, prompt))  # a character for each token, for str.rfind
        self.ngram_length = 2 * MIN_NGRAM_LENGTH  # stricter at first: that pass needs a new trace
        self.pending: deque[tuple[int, int, Tensor]] = deque()  # token, position, logits after it
        self.tokens = torch.zeros(1, 1 + DRAFT_TOKEN_COUNT, dtype=torch.long)
        self.positions = torch.zeros_like(self.tokens)
        self.replay: Replay | None = None

    def accept_token(self, token: int, position: int) -> Tensor | None:
        """Append the sampled token, and return the logits after it if it was drafted."""
        self.text += chr(token)
        if not self.pending:
            return None
        drafted_token, drafted_position, logits = self.pending.popleft()
        if (drafted_token, drafted_position) == (token, position):
            if not self.pending:
                self.ngram_length = MIN_NGRAM_LENGTH
            return logits
        if len(self.pending) >= DRAFT_TOKEN_COUNT - 2:  # that pass cost more than it saved
            self.ngram_length += 2
        self.pending.clear()
        return None

    def draft_tokens(self) -> list[int]:
        """The tokens that followed the previous occurrence of the text's last n-gram."""
        index = self.text.rfind(self.text[-self.ngram_length :], 0, -DRAFT_TOKEN_COUNT)
        if index < 0:
            return []
        return list(map(ord, self.text[index + self.ngram_length :][:DRAFT_TOKEN_COUNT]))


class LookupEngine(NumbaEngine):
    def __init__(self, model: GPT, probe: Probe) -> None:
        super().__init__(model, probe)
        self.drafters: WeakKeyDictionary[DecodeState, Drafter] = WeakKeyDictionary()

    def prepare(self, state: DecodeState, step_count: int) -> None:
        super().prepare(state, step_count)
        if len(state.prompts) == 1:
            self.drafters[state] = Drafter(state.prompts[0])

    def compute_step_logits(self, state: DecodeState) -> Tensor:
        drafter = self.drafters.get(state)
        if drafter is None:
            return super().compute_step_logits(state)
        token = int(state.tokens)
        position = state.max_position
        logits = drafter.accept_token(token, position)
        if logits is not None:
            return logits
        end = position + 1 + DRAFT_TOKEN_COUNT
        config = self.model.config
        # At short_context the generator prefills again, so logits drafted past it would be stale.
        limit = config.short_context if position < config.short_context else config.block_size
        has_room = end <= min(limit, state.cache.capacity)
        draft = drafter.draft_tokens() if has_room else []
        if not draft:
            return super().compute_step_logits(state)
        drafter.tokens.copy_(torch.tensor([[token, *draft]]))
        drafter.positions.copy_(torch.arange(position, end))
        if drafter.replay is None:
            drafter.replay = self.trace_forward(
                drafter.tokens, drafter.positions, state.cache, False
            )
        first_logits, *later_logits = drafter.replay().unbind(1)
        drafter.pending.extend(zip(draft, range(position + 1, end), later_logits, strict=True))
        return first_logits
