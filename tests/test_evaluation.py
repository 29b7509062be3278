"""The metrics of `compare`, and the text that it scores when there is no --dataset."""

import json
import random
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import tokenizers
import torch
from conftest import create_random_model, load_copy, run_train, to_checkpoint, train_with

from nanogqa.commands import compare
from nanogqa.evaluation import quality
from nanogqa.evaluation.default_text import encode_reference
from nanogqa.model import GPT
from nanogqa.tokenizer import Tokenizer, create_char_spec, create_gpt2_spec
from nanogqa.tokenizer.hf import load_named_spec

CHINESE_CHARS = "天地玄黄宇宙洪荒日月盈昃辰宿列张"


def run_compare(capsys, **settings):
    capsys.readouterr()
    overrides = {key: str(value) for key, value in settings.items()}
    compare.main({"json": True, "device": "cpu"} | overrides)
    return json.loads(capsys.readouterr().out)


def test_compare_kl_is_zero_for_same_model_and_positive_after_random_pooling(trained, capsys):
    same = run_compare(capsys, init_from=trained, source=trained)
    assert (same["kl"], same["agreement"], same["recall"]) == (0, 1, same["source_recall"])
    train_with(init_from=trained, n_kv_head=1, pool="random", max_iters=0, out_dir="run")
    pooled = run_compare(capsys, init_from="run", source=trained)
    assert pooled["kl"] > 0.1
    assert pooled["agreement"] < 0.9
    assert pooled["loss"] > same["loss"] + 0.1
    assert pooled["kv_bytes_per_token"] * 4 == pooled["source_kv_bytes_per_token"]


@pytest.mark.parametrize("quantization", [{"weights": "int4"}, {"cache": "int8"}])
def test_compare_measures_quantization_error(trained, capsys, quantization):
    assert 0 < run_compare(capsys, init_from=trained, **quantization)["kl"] < 0.05


def test_compare_writes_its_plot_but_does_not_overwrite_another_file(trained, capsys):
    train_with(init_from=trained, n_kv_head=1, pool="mean", max_iters=0, out_dir="run")
    compare.main({"init_from": "run", "source": str(trained)})
    assert "Top-1 agreement" in capsys.readouterr().out
    assert Path("run/compare.png").read_bytes().startswith(b"\x89PNG")
    Path("run/compare.png").write_text("a user's file")
    with pytest.raises(ValueError, match=r"compare\.png"):
        compare.main({"init_from": "run", "source": str(trained)})
    assert Path("run/compare.png").read_text() == "a user's file"


def test_loss_kl_and_agreement_match_torch_distributions():
    models = [create_random_model(), create_random_model()]
    eval_set = quality.EvalSet(torch.randint(50, (3, 21)), [])
    outputs = [quality.evaluate_model(load_copy(model), eval_set) for model in models]
    result = quality.compare_outputs(*outputs)
    idx = eval_set.windows[:, :-1]
    q, p = (torch.distributions.Categorical(logits=model(idx)) for model in models)
    expected_kl = torch.distributions.kl_divergence(p, q).mean().item()
    assert result.kl == pytest.approx(expected_kl, rel=1e-3)
    assert result.agreement == pytest.approx((p.mode == q.mode).float().mean().item())
    assert result.loss == pytest.approx(-q.log_prob(eval_set.windows[:, 1:]).mean().item())


@pytest.mark.parametrize("max_distance", [25, 300, 1000])
def test_copy_recall_is_1_within_a_models_copy_distance_and_0_beyond(max_distance):
    class TrigramLookupModel(GPT):
        def score_tokens(self, ids):
            """Predict the token that followed the last trigram, if it is within max_distance."""
            ids = ids.tolist()
            last_positions = {}
            predictions = []
            for position in range(len(ids)):
                trigram = tuple(ids[position - 2 : position + 1])
                previous = last_positions.get(trigram, -max_distance - 1)
                predictions.append(ids[previous + 1] if position - previous <= max_distance else 0)
                last_positions[trigram] = position
            return torch.nn.functional.one_hot(torch.tensor(predictions), 500).float()

    model = TrigramLookupModel(create_random_model(vocab_size=500).config)
    eval_set = quality.build_eval_set(to_checkpoint(model).tokenizer, None, 1, 1024, trials=2)
    recall = quality.evaluate_model(model, eval_set).recall
    for distance in (20, 200, 800):
        assert recall["copy", distance] == pytest.approx(float(distance <= max_distance), abs=0.05)


def test_compare_detects_loss_increase_in_chinese_char_model_without_its_dataset(capsys):
    rng = random.Random(0)
    words = [CHINESE_CHARS[index : index + 4] for index in range(0, 16, 4)]
    pairs = (rng.sample(words, 2) for _ in range(300))
    Path("a.txt").write_text("".join(f"{a}{b}{a}\n" for a, b in pairs), "utf-8")
    run_train(dataset="a.txt", max_iters=200)
    train_with(init_from="run", n_kv_head=1, pool="random", max_iters=0, out_dir="pooled")
    Path("a.txt").unlink()
    result = run_compare(capsys, init_from="pooled", source="run")
    assert result["text"] == "text sampled from the source"
    assert result["source_loss"] < 2  # 17 equally likely characters would cost 2.8 nats.
    assert result["agreement"] < 0.95
    assert len(set("".join(sample["prompt"] for sample in result["continuations"]))) > 8


@pytest.mark.parametrize("unknown_token", [None, "[UNK]"])
def test_reference_is_not_used_if_tokenizer_drops_or_replaces_its_characters(unknown_token):
    vocabulary = {token: index for index, token in enumerate(["[UNK]", "e", *CHINESE_CHARS])}
    model = tokenizers.models.BPE(vocabulary, [], unk_token=unknown_token)
    tokenizers.Tokenizer(model).save("own.json")
    assert encode_reference(Tokenizer(load_named_spec("own.json"))) is None


def test_reference_is_scored_unmodified_if_vocabulary_covers_it():
    reference = "\n".join(topics.values())
    for spec in (create_gpt2_spec(), create_char_spec(sorted(set(reference)))):
        tokenizer = Tokenizer(spec)
        eval_set = quality.build_eval_set(tokenizer, None, 2, 16, trials=0)
        assert eval_set.text_name == "Python's language reference"
        assert all(tokenizer.decode(window.tolist()) in reference for window in eval_set.windows)


def test_sampled_text_is_repeatable_and_preserves_global_rng_state():
    source = to_checkpoint(create_random_model())
    windows = []
    for seed in (1, 2):
        rng_state = torch.manual_seed(seed).get_state()
        windows.append(quality.build_eval_set(source.tokenizer, None, 2, 80, 0, source).windows)
        assert torch.equal(torch.get_rng_state(), rng_state)
    assert windows[0].shape == (2, 81)
    assert torch.equal(*windows)
