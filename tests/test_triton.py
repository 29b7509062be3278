"""The Triton engine against the torch engine: in Triton's interpreter, and on a GPU."""

import random
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from conftest import (
    create_random_model,
    create_random_shape,
    decode_without_cache,
    run_sample,
    to_checkpoint,
)
from torch import nn
from torch.testing import assert_close

from nanogqa import load
from nanogqa import model as model_module
from nanogqa.formats.checkpoint import save_checkpoint
from nanogqa.model import Sampler

if not find_spec("triton"):
    pytest.skip("Triton is only for Linux", allow_module_level=True)

from nanogqa.inference import selection, text_model
from nanogqa.inference.cuda import engine, forward, sampling, tiles

LLAMA3_SCALING = {
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 16,
}
SMALL = {"n_layer": 1, "n_head": 4, "n_kv_head": 2, "n_embd": 32, "n_hidden": 32}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.backends.cuda.matmul.allow_tf32 = False  # an earlier test's training may have enabled it
    return request.param


def load_on(device, model, **options):
    return load(to_checkpoint(model), device, **{"dtype": "float32", "engine": "triton"} | options)[
        0
    ]


def sample_with_logits(monkeypatch, **settings):
    """Greedy sample.py: its report, and the logits (steps, B, vocab_size) of its last pass."""
    recorded = []

    class RecordingSampler(Sampler):
        def __call__(self, logits, uniform):
            recorded.append(logits.float().cpu().clone())
            return super().__call__(logits, uniform)

    with monkeypatch.context() as patch:
        patch.setattr(text_model, "Sampler", RecordingSampler)
        report = run_sample(**settings)
    return report, torch.stack(recorded[-settings["max_new_tokens"] :])


def write_request(model, prompt_lengths, seed=0):
    """Save the model and random prompts, and return sample.py's settings for them."""
    rng = random.Random(seed)
    save_checkpoint(to_checkpoint(model), Path("model.pt"))
    prompts = ["".join(rng.choices("0123456789", k=length)) for length in prompt_lengths]
    Path("prompts.txt").write_text("\n".join(prompts))
    return {
        "init_from": "model.pt",
        "prompts": "prompts.txt",
        "max_new_tokens": 3,
        "temperature": 0,
        "dtype": "float32",
    }


def assert_engines_agree(monkeypatch, device, settings, tolerance=1e-4, **triton_settings):
    reference_settings = {"engine": "torch", "attention": "sdpa", "compile": False}
    expected, expected_logits = sample_with_logits(
        monkeypatch, device=device, **settings | reference_settings
    )
    settings = settings | {"device": device, "engine": "triton"} | triton_settings
    report, logits = sample_with_logits(monkeypatch, **settings)
    assert (report["engine"], expected["engine"]) == (settings["engine"], "torch")
    # After a near tie, rounding may send the two engines to different tokens.
    is_same_prefix = (logits.argmax(-1) == expected_logits.argmax(-1)).cummin(0).values
    is_comparable = torch.cat([torch.ones_like(is_same_prefix[:1]), is_same_prefix[:-1]])
    assert is_comparable[1].any()
    error = (logits.log_softmax(-1) - expected_logits.log_softmax(-1))[is_comparable].norm()
    assert error < tolerance * expected_logits[is_comparable].norm()
    if tolerance <= 1e-4:
        assert run_sample(**settings)["tokens"] == report["tokens"] == expected["tokens"]
    return report


@pytest.mark.parametrize("seed", range(10))
def test_random_shapes_match_the_torch_engine(seed, device, monkeypatch):
    shape = create_random_shape(seed) | {"n_layer": 1 + (seed < 2), "block_size": 150}
    shape["rope_scaling"] = {0: LLAMA3_SCALING, 4: {"factor": 2}}.get(seed)
    prompt_lengths = [[70], [33], [1, 66, 9], [5, 2]][seed % 4 if seed < 8 else 3 - seed % 4]
    settings = write_request(create_random_model(**shape), prompt_lengths, seed)
    assert_engines_agree(monkeypatch, device, settings)


@pytest.mark.parametrize("prompt_lengths", [[20], [20, 3]], ids=["one", "batch"])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dtype": "float16"}, 0.01),
        ({"dtype": "bfloat16"}, 0.08),
        ({"weights": "int8"}, 0.06),
        ({"cache": "int8"}, 0.04),
        ({"cache": "float16"}, 0.003),
    ],
    ids=str,
)
def test_narrow_formats_are_near_float32(options, tolerance, prompt_lengths, device, monkeypatch):
    if device == "cpu" and options.get("dtype") == "bfloat16":
        pytest.skip("the interpreter has no bfloat16 arithmetic")
    arch = "llama" if len(prompt_lengths) == 1 else "gpt2"
    model = create_random_model(**SMALL | {"arch": arch, "n_hidden": 37, "qk_norm": True})
    settings = write_request(model, prompt_lengths)
    assert_engines_agree(monkeypatch, device, settings, tolerance, **options)


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_int8_kernels_compute_the_quantized_modules(arch, batch_size, device):
    model = load_on(
        device, create_random_model(**SMALL | {"arch": arch, "n_embd": 40}), weights="int8"
    )
    prompts = [[3 + row, 1, 4] for row in range(batch_size)]
    recorded = []

    def sampler(logits, uniform):
        recorded.append(logits.clone())
        return torch.ones_like(uniform, dtype=torch.long)

    list(model.stream(prompts, 2, sampler, model.new_cache(batch_size, 5)))
    expected = model(torch.tensor([[*prompt, 1] for prompt in prompts], device=device))[:, -1]
    assert_close(recorded[1].log_softmax(-1), expected.log_softmax(-1), atol=1e-4, rtol=1e-4)
    assert model.h[0].mlp.c_fc.words.nbytes == model.h[0].mlp.c_fc.out_features * 40


@pytest.mark.parametrize("cache", ["float", "int8"])
def test_a_shared_prompt_is_stored_once(cache, device, monkeypatch):
    model = create_random_model(**SMALL | {"block_size": 300})
    settings = write_request(model, [270]) | {"num_samples": 3, "cache": cache}
    report = assert_engines_agree(monkeypatch, device, settings, 0.02 if cache == "int8" else 1e-4)
    assert report["kv_cache_bytes"] == (270 + 3 * 3) * report["kv_bytes_per_token"]


def test_sequences_that_share_a_prompt_attend_to_their_own_tokens(device, monkeypatch):
    monkeypatch.setattr(engine.TritonEngine, "min_shared_length", 1)
    plain = create_random_model(**SMALL)
    model = load_on(device, plain)
    prompts = [[1, 2, 3, 4, 5]] * 20
    forced_tokens = torch.randint(50, (3, 20))
    recorded = []

    def sampler(logits, uniform):
        recorded.append(logits.cpu().clone())
        return forced_tokens[len(recorded) - 1, :, None].to(device)

    list(model.stream(prompts, 3, sampler, model.new_cache(20, 8, 5)))
    expected = plain(torch.cat([torch.tensor(prompts), forced_tokens[:2].T], dim=1))[:, -3:]
    assert_close(torch.stack(recorded, dim=1), expected, atol=1e-4, rtol=1e-4)


def test_cublas_and_prefill_in_chunks_match_the_torch_engine(device, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_MATMUL_BATCH_SIZE", 2)
    monkeypatch.setattr(engine.TritonEngine, "prefill_chunk_size", 24)
    monkeypatch.setattr(forward, "launch_matmul", None)
    assert_engines_agree(
        monkeypatch, device, write_request(create_random_model(**SMALL), [60, 7, 30])
    )


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_the_torch_engine_can_use_the_attention_kernel(arch, device, monkeypatch):
    monkeypatch.setattr(model_module.F, "silu", torch.relu)  # an edit that the kernels lack
    settings = write_request(
        create_random_model(**SMALL | {"arch": arch, "qk_norm": True}), [40, 3]
    )
    assert_engines_agree(monkeypatch, device, settings, engine="torch", attention="triton")


def test_scoring_matches_a_full_pass(device):
    plain = create_random_model(**SMALL)
    ids = torch.randint(50, (70,))
    logits = load_on(device, plain).score_tokens(ids).cpu()
    assert_close(logits, plain(ids[None])[0], atol=1e-4, rtol=1e-4)


def test_decoding_continues_past_the_context(device):
    plain = create_random_model(**SMALL | {"block_size": 8})
    prompts = [[1], [2, 3, 4] * 4]
    expected = [decode_without_cache(plain, prompt, 14) for prompt in prompts]
    assert load_on(device, plain).generate(prompts, 14, temperature=0) == expected


def test_sequences_that_reach_eos_change_no_other(device):
    plain = create_random_model(**SMALL)
    prompts = [[1], [2, 3], [4]]
    eos = plain.generate(prompts, 3, temperature=0)[1][-1]
    expected = plain.generate(prompts, 19, temperature=0, eos=eos)
    assert len(set(map(len, expected))) > 1
    model = load_on(device, plain)
    assert model.generate(prompts, 19, temperature=0, eos=eos) == expected
    (decode_graph,) = model.get_engine().graphs.values()
    assert decode_graph.buffers.finished[1] and decode_graph.buffers.positions[1] == 0


def test_one_graph_serves_later_calls_and_interleaved_streams(device, monkeypatch):
    monkeypatch.setattr(engine.TritonEngine, "max_step_count", 2)
    plain = create_random_model(**SMALL)
    model = load_on(device, plain)
    prompts = [[1, 2, 3], [4] * 9]
    streams = [model.stream([prompt], 5, Sampler(0), model.new_cache(1, 16)) for prompt in prompts]
    tokens = torch.stack([torch.cat(step) for step in zip(*streams, strict=True)], dim=1)
    assert tokens.tolist() == [decode_without_cache(plain, prompt, 5)[-5:] for prompt in prompts]
    assert len(model.get_engine().graphs) == 1


@pytest.mark.parametrize("top_k", [0, 5])
@pytest.mark.parametrize("is_fused", [True, False])
def test_a_seed_repeats_and_each_step_draws_new_numbers(top_k, is_fused, device, monkeypatch):
    monkeypatch.setattr(sampling, "can_fuse_sampler", lambda *args: is_fused)
    model = load_on(device, create_random_model(**SMALL))
    options = {"max_new_tokens": 7, "temperature": 1e4, "top_k": top_k, "seed": 1}
    first, second = (model.complete(["0", "0"], **options) for _ in range(2))
    assert first == second and first[0] != first[1]
    assert len(set(first[0][1:])) > 2


@pytest.mark.parametrize(
    ("vocab_size", "sampler"),
    [
        (50, Sampler(1.0)),
        (50, Sampler(0.7, top_k=100, top_p=0.8)),
        (9001, Sampler(0.0)),
        (9001, Sampler(1e-6, top_k=7)),
        (9001, Sampler(0.8, top_k=200)),
        (9001, Sampler(1.5, top_k=9, top_p=0.6)),
        (128256, Sampler(0.8, top_k=40, top_p=1e-9)),
    ],
    ids=str,
)
def test_the_fused_sampler_has_the_reference_distribution(vocab_size, sampler, device):
    """With evenly spaced random numbers, each token's count is within 1 of its expectation."""
    draw_count = 4096 if device == "cuda" else 4 if vocab_size > 10000 else 32
    logits = 3 * torch.randn(vocab_size, device=device)
    logits[-1] = logits.max() + 0.1  # in the last, partial block
    uniform = (torch.arange(draw_count, device=device) + 0.5) / draw_count
    rows = logits.expand(draw_count, -1)
    counts = sampling.sample_tokens(rows, sampler, uniform, pdl=False).bincount(
        minlength=vocab_size
    )
    expected = sampler(rows, uniform[:, None])[:, 0].bincount(minlength=vocab_size)
    assert (counts - expected).abs().max() <= 1
    top_k = min(sampler.top_k or vocab_size, vocab_size)
    assert counts[logits.topk(top_k).indices].sum() == draw_count


def test_a_seed_samples_the_torch_engines_tokens():
    """On a CPU both engines draw the same numbers, so equal distributions give equal text."""
    settings = write_request(create_random_model(**SMALL), [3])
    settings |= {"num_samples": 4, "max_new_tokens": 8, "temperature": 0.8, "top_p": 0.9}
    tokens = run_sample(**settings, engine="triton")["tokens"]
    assert tokens == run_sample(**settings, engine="torch")["tokens"]
    assert len(set(map(tuple, tokens))) == 4


def test_the_fused_sampler_keeps_exactly_top_k_tied_tokens(device):
    uniform = torch.arange(12, device=device) / 12 + 0.01
    logits = torch.zeros(12, 9001, device=device)
    tokens = sampling.sample_tokens(logits, Sampler(top_k=3), uniform, pdl=False)
    assert tokens.unique(return_counts=True)[1].tolist() == [4, 4, 4]


def raise_compile_error(*args):
    raise RuntimeError("ptxas fatal")


def launch_nothing(x, norm, linear, epilogue, out, pdl):
    if epilogue != "residual":
        out.normal_()


@pytest.mark.parametrize(
    ("launch_gemv", "cause"),
    [(raise_compile_error, "ptxas fatal"), (launch_nothing, "logits differ")],
)
def test_a_faulty_kernel_falls_back_with_one_warning(
    launch_gemv, cause, device, monkeypatch, capsys
):
    monkeypatch.setattr(forward, "launch_gemv", launch_gemv)
    monkeypatch.setattr(selection, "get_preferred_engine", lambda *args: "triton")
    plain = create_random_model(**SMALL)
    model = load_on(device, plain, engine="auto")
    for _ in range(2):
        assert model.generate([[1]], 4, temperature=0) == [decode_without_cache(plain, [1], 4)]
    assert capsys.readouterr().err.count(cause) == 1
    with pytest.raises(ValueError, match=f"engine=triton cannot run.*{cause}"):
        load_on(device, plain).generate([[1]], 4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: setattr(model.h[0], "mlp", nn.Softplus()), "h.0.mlp was replaced"),
        (lambda model: setattr(model.ln_f, "eps", 1.0), "cannot run ln_f"),
        (lambda model: model.h[0].register_forward_hook(lambda *args: None), "h.0 has a forward"),
        (lambda model: setattr(model.config, "gelu", "tanh"), "config was changed"),
    ],
)
def test_a_changed_instance_is_refused_by_name(change, cause, device):
    model = load_on(device, create_random_model(**SMALL))
    change(model)
    with pytest.raises(ValueError, match=cause):
        model.generate([[1]], 2)


def test_a_replaced_weight_is_followed(device):
    plain = create_random_model(**SMALL)
    model = load_on(device, plain)
    for _ in range(2):
        assert model.generate([[1]], 4, temperature=0) == [decode_without_cache(plain, [1], 4)]
        for changed in (plain, model):
            changed.ln_f.weight = nn.Parameter(-changed.ln_f.weight)


def test_an_edited_model_py_is_refused(device, monkeypatch):
    monkeypatch.setattr(model_module, "rotate", lambda x, rope: x)
    with pytest.raises(ValueError, match=r"model\.py differs"):
        load_on(device, create_random_model(**SMALL))
