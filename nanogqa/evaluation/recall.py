"""Tasks that measure recall from the context: copying a span, and retrieving a passkey."""

import random
from dataclasses import dataclass

from torch import Tensor

from nanogqa.tokenizer import Tokenizer

SPAN_LENGTH = 20
UNSCORED_PREFIX_LENGTH = 3  # a copy's first tokens, which identify the span
MAX_SPAN_COUNT = 5  # in one task
DISTANCES = (20, 200, 800, 3200)  # from a span to its copy, in tokens


@dataclass
class RecallTask:
    test: str  # copy or passkey
    distance: int
    tokens: list[int]
    scored_positions: list[int]  # of the tokens that must be predicted


def build_copy_task(
    filler: list[int],
    candidate_ids: list[int],
    span_length: int,
    distance: int,
    max_length: int,
    rng: random.Random,
) -> RecallTask:
    """Spans of random `candidate_ids` within `filler`, each repeated `distance` tokens later."""
    can_interleave = distance >= 2 * MAX_SPAN_COUNT * span_length
    stride = 2 * span_length if can_interleave else distance + 2 * span_length
    starts = range(1, max_length - distance - span_length + 1, stride)[:MAX_SPAN_COUNT]
    tokens = filler[: starts[-1] + distance + span_length]
    prefix_length = min(UNSCORED_PREFIX_LENGTH, span_length - 1)
    scored_positions: list[int] = []
    for start in starts:
        copy_start = start + distance
        span = rng.choices(candidate_ids, k=span_length)
        tokens[start : start + span_length] = span
        tokens[copy_start : copy_start + span_length] = span
        scored_positions += range(copy_start + prefix_length, copy_start + span_length)
    return RecallTask("copy", distance, tokens, scored_positions)


def build_passkey_task(
    filler: list[int], tokenizer: Tokenizer, distance: int, rng: random.Random
) -> RecallTask:
    """A five-digit number, then `distance` tokens of `filler`, then the number again."""
    passkey = rng.randrange(10000, 100000)
    prompt = " The pass key is"
    statement_ids = tokenizer.encode(f"Remember this.{prompt} {passkey}.")
    prompt_ids = tokenizer.to_array(prompt).tolist()
    answer_ids = tokenizer.to_array(f"{prompt} {passkey}").tolist()
    tokens = statement_ids + filler[:distance] + answer_ids
    passkey_start = len(tokens) - len(answer_ids) + len(prompt_ids)
    return RecallTask("passkey", distance, tokens, list(range(passkey_start, len(tokens))))


def build_recall_tasks(
    tokenizer: Tokenizer, windows: Tensor, max_length: int, trial_count: int
) -> list[RecallTask]:
    """`trial_count` tasks for each test and each distance that fits in `max_length` tokens.

    `windows` supplies the filler text. Passkeys need a subword vocabulary and two or more trials.
    """
    rng = random.Random(0)
    span_length = max(1, min(SPAN_LENGTH, (max_length - 1) // 2))
    candidate_ids = sorted(set(range(tokenizer.vocab_size)) - set(tokenizer.added_ids))
    distances = [distance for distance in DISTANCES if distance + span_length < max_length]
    if not distances and max_length > 2:
        distances = [span_length]
    tasks = []
    for distance in distances:
        for trial in range(trial_count):
            filler = windows[trial % len(windows)].tolist()
            tasks.append(
                build_copy_task(filler, candidate_ids, span_length, distance, max_length, rng)
            )
            if tokenizer.kind != "char" and trial_count > 1:
                tasks.append(build_passkey_task(filler, tokenizer, distance, rng))
    return [task for task in tasks if len(task.tokens) <= max_length]
