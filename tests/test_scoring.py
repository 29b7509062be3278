"""score_continuations, against one uncached forward pass for each pair."""

import random
from importlib.util import find_spec

import pytest
import torch
from conftest import create_random_model, create_random_shape, load_copy, to_checkpoint
from edited_models import apply_edit
from tiny_hf_model import save_tiny_model

from nanogqa import load
from nanogqa.inference import fast_model, scoring
from nanogqa.inference.torch_engine import EagerEngine
from nanogqa.model import GPT

NEEDS_TRITON = pytest.mark.skipif(not find_spec("triton"), reason="Triton is only for Linux")


def create_pairs(seed, context_count=8, max_length=24):
    """Shared contexts, duplicates and one-token continuations, in random order."""
    rng = random.Random(seed)
    pairs = []
    for _ in range(context_count):
        context = "".join(rng.choices("0123456789", k=rng.randint(4, max_length)))
        for length in rng.choices([1, 1, 3, 9], k=rng.randint(1, 4)):
            pairs.append((context, "".join(rng.choices("0123456789", k=length))))
    pairs.append(pairs[0])
    rng.shuffle(pairs)
    return pairs


@torch.no_grad()
def compute_expected_score(model, context, continuation):
    ids = torch.tensor([int(digit) for digit in context + continuation])
    ids = ids[-model.config.block_size - 1 :]
    log_probs = model(ids[None, :-1])[0].log_softmax(-1).gather(1, ids[1:, None])
    return log_probs[-len(continuation) :].sum().item()


def assert_scores_match(model, reference, pairs):
    expected = [compute_expected_score(reference, *pair) for pair in pairs]
    assert model.score_continuations(pairs) == pytest.approx(expected, abs=1e-4)


def record_prefill_shapes(monkeypatch):
    """(rows, tokens, last_only) of each later forward pass of the torch engine."""
    shapes = []
    run_model = EagerEngine.run_model

    def run_and_record(engine, idx, pos, cache, last_only):
        shapes.append((*idx.shape, last_only))
        return run_model(engine, idx, pos, cache, last_only)

    monkeypatch.setattr(EagerEngine, "run_model", run_and_record)
    return shapes


@pytest.mark.parametrize("engine", ["torch", "numba"])
@pytest.mark.parametrize("seed", range(4))
def test_scores_match_full_pass_for_any_batch_and_chunk_size(engine, seed, monkeypatch):
    reference = create_random_model(**create_random_shape(seed), block_size=20)
    monkeypatch.setattr(scoring, "MAX_CACHE_TOKENS", [4096, 1, 70, 200][seed])
    monkeypatch.setattr(
        fast_model, "MAX_LOGITS", [999, 30, 4, 25][seed] * reference.config.vocab_size
    )
    assert_scores_match(load_copy(reference, engine=engine), reference, create_pairs(seed))


@pytest.mark.parametrize("chunk_size", [4, 999])
def test_longrope_scores_match_full_pass_below_and_above_the_original_context(
    chunk_size, monkeypatch
):
    scaling = {
        "rope_type": "longrope",
        "original_max_position_embeddings": 14,
        "short_factor": [1.0, 1.1, 1.4, 2.0],
        "long_factor": [1.2, 2.5, 7.0, 30.0],
        "attention_factor": 1.2,
    }
    reference = create_random_model(rope_scaling=scaling)
    monkeypatch.setattr(fast_model, "MAX_LOGITS", chunk_size * 50)
    pairs = create_pairs(0, context_count=40)
    assert_scores_match(load_copy(reference, engine="torch"), reference, pairs)


@NEEDS_TRITON
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_triton_scores_match_full_pass(device):
    torch.backends.cuda.matmul.allow_tf32 = False
    reference = create_random_model(n_layer=1, n_head=2, n_kv_head=1, n_embd=32, n_hidden=32)
    model = load(to_checkpoint(reference), device, "float32", engine="triton")[0]
    assert_scores_match(model, reference, [("1234", "56"), ("1234", "7"), ("987654", "321")])


@pytest.mark.parametrize("edit", ["per-layer-heads", "mla", "shared-kv", "in-place"])
def test_edited_models_are_scored(edit, monkeypatch):
    apply_edit(monkeypatch, edit)
    reference = create_random_model()
    assert_scores_match(load_copy(reference, engine="torch"), reference, create_pairs(0))


def test_model_with_edited_generate_loop_is_scored(monkeypatch):
    decode_tokens = GPT.decode_tokens
    monkeypatch.setattr(
        GPT, "decode_tokens", lambda *args: (token * 0 for token in decode_tokens(*args))
    )
    reference = create_random_model()
    model = load_copy(reference)
    assert not model.has_batch_generator
    assert_scores_match(model, reference, create_pairs(0))


def test_scores_use_the_quantized_cache_as_log_probs_does():
    reference = create_random_model()
    model = load_copy(reference, cache="int8", engine="torch")
    pairs = create_pairs(0)
    expected = [sum(model.log_probs("".join(pair))[-len(pair[1]) :]) for pair in pairs]
    assert model.score_continuations(pairs) == pytest.approx(expected, abs=1e-3)
    assert load_copy(reference).score_continuations(pairs) != pytest.approx(expected, abs=1e-3)


def test_each_context_is_prefilled_once_and_continuations_form_one_batch(monkeypatch):
    model = load_copy(create_random_model(), engine="torch")
    model.score_continuations([("1", "2")])
    shapes = record_prefill_shapes(monkeypatch)
    contexts = [digit * 31 for digit in "12345"]
    model.score_continuations((c, answer) for answer in ("6", "7", "890") for c in contexts)
    assert shapes == [(5, 30, True), (10, 3, False)]  # the one-token answers share a row


def test_contexts_of_very_different_lengths_form_separate_batches(monkeypatch):
    model = load_copy(create_random_model(), engine="torch")
    model.score_continuations([("1", "2")])
    shapes = record_prefill_shapes(monkeypatch)
    model.score_continuations([(digit * length, "6") for digit in "123" for length in (5, 71)])
    assert shapes == [(3, 70, True), (3, 1, False), (3, 4, True), (3, 1, False)]


def test_logits_and_cache_stay_within_their_limits(monkeypatch):
    model = load_copy(create_random_model(), engine="torch")
    model.score_continuations([("1", "2")])
    monkeypatch.setattr(fast_model, "MAX_LOGITS", 16 * 50)
    monkeypatch.setattr(scoring, "MAX_CACHE_TOKENS", 160)
    shapes = record_prefill_shapes(monkeypatch)
    cache_sizes = []
    new_cache = model.new_cache

    def record_cache_size(batch_size, length):
        cache_sizes.append(batch_size * length)
        return new_cache(batch_size, length)

    monkeypatch.setattr(model, "new_cache", record_cache_size)
    model.score_continuations([*create_pairs(0, context_count=30), ("1", "2" * 70)])
    assert max(rows * tokens for rows, tokens, last_only in shapes if not last_only) == 16
    assert 100 < max(cache_sizes) <= 160


def test_long_pairs_are_cropped_with_one_warning_and_long_continuations_use_windows(capsys):
    reference = create_random_model(block_size=8)
    model = load_copy(reference, engine="torch")
    digits = "31415926535897932384"
    windows = [(digits[:1], digits[1:9]), (digits[:9], digits[9:17]), (digits[:17], digits[17:])]
    expected = [compute_expected_score(reference, *window) for window in windows]
    scores = model.score_continuations([*windows, (digits[:1], digits[1:])])
    assert scores == pytest.approx([*expected, sum(expected)], abs=1e-4)
    assert capsys.readouterr().err.count("2 of 4 contexts are cropped") == 1


def test_empty_inputs():
    model = load_copy(create_random_model(), engine="torch")
    assert model.score_continuations([]) == []
    assert model.score_continuations([("12", ""), ("", "")]) == [0, 0]
    # This vocabulary has no end-of-text token or newline, so an empty context is id 0.
    assert model.score_continuations([("", "012")]) == model.score_continuations([("0", "012")])


def test_continuation_that_merges_into_the_last_context_token_is_still_scored():
    reference, tokenizer = save_tiny_model("source", "gpt2")
    model = load("source", "cpu", engine="torch")[0]
    assert len(tokenizer.encode("Bob")) == 1
    log_probs = reference(torch.tensor([tokenizer.encode("Bo")])).logits[0, -1].log_softmax(-1)
    expected = log_probs[tokenizer.encode("b")].tolist()
    assert model.score_continuations([("Bo", "b")]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("pairs", [("12", "34"), [("1", "2", "3")], [("1", None)], [([1], [2])]])
def test_malformed_pair_is_refused_by_index(pairs):
    with pytest.raises(ValueError, match=r"pairs\[0\] must be \(context, continuation\)"):
        load_copy(create_random_model()).score_continuations(pairs)
