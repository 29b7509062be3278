"""Decodes one sequence to complete characters, up to an end-of-text token or a stop string."""

from collections.abc import Sequence

from nanogqa.tokenizer import Tokenizer

REPLACEMENT_CHARACTER = "\ufffd"  # what an incomplete UTF-8 sequence decodes to
MAX_CONTEXT_TOKENS = 8


def find_decoding_context(tokenizer: Tokenizer, prompt: list[int]) -> list[int]:
    """The prompt's shortest suffix that decodes to complete characters.

    A token's text can depend on the tokens before it, and some decoders replace a whole run of
    byte tokens if one character in it is incomplete.
    """
    for length in range(1, MAX_CONTEXT_TOKENS + 1):
        if REPLACEMENT_CHARACTER not in tokenizer.decode(prompt[-length:]):
            return prompt[-length:]
    return []


class IncrementalDetokenizer:
    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], stops: Sequence[str], eos_ids: Sequence[int]
    ) -> None:
        self.tokenizer = tokenizer
        self.stops = stops
        self.eos_ids = eos_ids
        self.tokens: list[int] = []
        self.text = ""
        self.is_finished = False
        self.read_length = 0  # the characters that `read` has returned
        self.context_tokens = find_decoding_context(tokenizer, prompt)
        self.pending_tokens: list[int] = []  # not yet in `text`

    def add(self, token: int) -> None:
        if token in self.eos_ids:
            self.is_finished = True
            return
        self.tokens.append(token)
        self.pending_tokens.append(token)
        if self.stops:
            self.decode_pending_tokens()

    def decode_suffix(self, tokens: list[int]) -> str:
        """The text that `tokens` add after `context_tokens`."""
        prefix = self.tokenizer.decode(self.context_tokens)
        text = self.tokenizer.decode(self.context_tokens + tokens)
        return text[len(prefix) :] if text.startswith(prefix) else self.tokenizer.decode(tokens)

    def decode_pending_tokens(self, final: bool = False) -> None:
        """Append them to `text`, unless they end in an incomplete character and more may follow."""
        if not self.pending_tokens:
            return
        suffix = self.decode_suffix(self.pending_tokens)
        if suffix.endswith(REPLACEMENT_CHARACTER):
            if not final:
                return
            # Drop only the incomplete character, which has one to three bytes.
            shorter = [self.decode_suffix(self.pending_tokens[:-count]) for count in (1, 2, 3)]
            suffix = max(
                (text.rstrip(REPLACEMENT_CHARACTER) for text in (suffix, *shorter)), key=len
            )
        previous_length = len(self.text)
        self.text += suffix
        self.context_tokens = self.pending_tokens
        self.pending_tokens = []
        indices = [self.text.find(stop, max(0, previous_length - len(stop))) for stop in self.stops]
        stop_indices = [index for index in indices if index >= 0]
        if stop_indices:
            self.text = self.text[: min(stop_indices)]
            self.is_finished = True

    def read(self, final: bool = False) -> str:
        """The text since the last call, without a suffix that could begin a stop string."""
        self.decode_pending_tokens(final)
        withheld_length = 0 if final else max(map(len, self.stops), default=1) - 1
        start = self.read_length
        self.read_length = max(start, len(self.text) - withheld_length)
        return self.text[start : self.read_length]
