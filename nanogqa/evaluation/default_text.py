"""The text that is scored when there is no dataset."""

from pydoc_data.topics import topics

import torch
from torch import Tensor

from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.formats.sources import build_model
from nanogqa.inference.prompts import encode_prompt
from nanogqa.tokenizer import Tokenizer

REFERENCE_NAME = "Python's language reference"  # It comes with Python, and no calibration uses it.


def encode_reference(tokenizer: Tokenizer) -> list[int] | None:
    """Tokenize Python's language reference, or return None if the vocabulary cannot represent it.

    A character vocabulary raises on an unknown character. Other tokenizers may drop it or emit an
    unknown token, so each visible ASCII character must survive a round trip, in either case.
    """
    text = "\n".join(dict.fromkeys(topics.values()))
    try:
        ids: list[int] = tokenizer.to_array(text).tolist()
    except ValueError:
        return None
    missing_chars = set(text.lower()) - set(tokenizer.decode(ids).lower())
    return None if any("!" <= char <= "~" for char in missing_chars) else ids


def build_default_windows(
    tokenizer: Tokenizer, source: Checkpoint | None, window_count: int, length: int
) -> tuple[Tensor, str]:
    """Return (window_count, length + 1) tokens to score without a dataset, and the text's name."""
    ids = encode_reference(tokenizer)
    if ids:
        tokens = torch.tensor(ids).repeat(1 + (length + 1) // len(ids))
        windows = tokens.unfold(0, length + 1, length)
        return windows[:: max(1, len(windows) // window_count)][:window_count], REFERENCE_NAME
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if source is None:
            return torch.randint(tokenizer.vocab_size, (window_count, length + 1)), "random tokens"
        prompts = torch.tensor([encode_prompt("", tokenizer)] * window_count)
        samples = build_model(source).generate(prompts, length + 1)
    return samples[:, prompts.size(1) :], "text sampled from the source"
