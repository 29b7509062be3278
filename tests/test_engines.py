"""Every CPU engine, against the forward pass without a cache."""

import gc
import random
import weakref

import pytest
import torch
from conftest import (
    create_random_model,
    create_random_shape,
    decode_without_cache,
    load_copy,
    run_python,
)
from torch.testing import assert_close

from nanogqa import load
from nanogqa.inference import selection
from nanogqa.inference.cpu import compile_cache
from nanogqa.inference.cpu.engine import NumbaEngine
from nanogqa.inference.cpu.tracer import OpTrace
from nanogqa.inference.quantization import QuantizedLinear
from nanogqa.inference.torch_engine import EagerEngine
from nanogqa.model import Sampler
from nanogqa.utils import compiler, hardware

QUANTIZATION_OPTIONS = [
    {"weights": "int8"},
    {"weights": "int4", "cache": "int8"},
    {"cache": "int8"},
]
ENGINES = ["torch", "numba"]


@pytest.fixture
def traces(monkeypatch):
    """The OpTrace of each replay during the test."""
    replayed = []
    replay = OpTrace.replay
    monkeypatch.setattr(OpTrace, "replay", lambda trace: replayed.append(trace) or replay(trace))
    return replayed


@pytest.fixture(autouse=True)
def forbid_eager_numba_prefill(monkeypatch):
    """The numba engine silently prefills in PyTorch if tracing fails, which would test nothing."""

    def run_model(engine, idx, pos, cache, last_only):
        return engine.trace_forward(idx.contiguous(), pos.contiguous(), cache, last_only)().clone()

    monkeypatch.setattr(NumbaEngine, "run_model", run_model)


def assert_decoding_matches_full_passes(model, prompts, relative_error=None):
    """Sample, recording each step's logits; then compare with an uncached pass over each row."""
    step_logits = []

    def sample_and_record(logits, uniform):
        step_logits.append(logits.clone())
        return Sampler()(logits, uniform)

    cache = model.new_cache(*model.cache_shape(prompts, 6))
    for layer in cache.layers:  # unused slots must not matter
        for slots in (layer.data, layer.shared):
            slots.fill_(77 if slots.itemsize == 1 else 1e4)
    new_tokens = torch.stack(list(model.stream(prompts, 6, sample_and_record, cache)), dim=1)
    assert not model.reported_reasons
    for row, prompt in enumerate(prompts):
        with torch.no_grad():
            expected = model(torch.tensor([prompt + new_tokens[row, :-1].tolist()]))[0, -6:]
        actual = torch.stack(step_logits)[:, row]
        if relative_error:
            assert (actual - expected).norm() < relative_error * expected.norm()
        else:
            assert_close(actual, expected, atol=5e-4, rtol=1e-3)


def generate_prompts(seed, vocab_size):
    rng = random.Random(seed)
    lengths = [rng.choice([1, 5, 5, 33, 254, 300, 530]) for _ in range(rng.choice([1, 2, 7]))]
    ragged = [rng.choices(range(vocab_size), k=n) for n in lengths]
    return ragged, [ragged[0]] * rng.choice([3, 19])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("seed", range(14))
def test_ragged_and_shared_batches_match_full_passes(engine, seed, two_threads):
    model = load_copy(
        create_random_model(**create_random_shape(seed), block_size=600), engine=engine
    )
    for prompts in generate_prompts(seed, model.config.vocab_size):
        assert_decoding_matches_full_passes(model, prompts[:7])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("seed", range(3))
def test_score_tokens_matches_full_pass(engine, seed, traces):
    reference = create_random_model(**create_random_shape(seed), block_size=600)
    model = load_copy(reference, engine=engine, lookup=(engine, seed) == ("numba", 2))
    for length in (1, 9, 600):
        ids = torch.randint(reference.config.vocab_size, (length,))
        assert_close(model.score_tokens(ids), reference(ids[None])[0], atol=5e-4, rtol=1e-3)
    assert bool(traces) == (engine == "numba")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("seed", range(6))
def test_finished_rows_leave_batch_without_changing_others(engine, seed, monkeypatch):
    rng = random.Random(seed)
    model = load_copy(
        create_random_model(**create_random_shape(seed), block_size=24), engine=engine
    )
    prompts = [rng.choices(range(11), k=rng.randint(1, 20)) for _ in range(9)]
    step_count = 40  # past block_size
    if seed % 3 == 0:  # a shared prompt
        prompts = [[1, 2, 3]] * 9
        step_count = 20
    lengths = [step_count, *rng.choices(range(1, step_count - 2), k=8)]
    rng.shuffle(lengths)
    assert model.has_batch_generator
    batch_sizes = []
    decode_step = EagerEngine.decode_step

    def record_batch_size(engine, state, uniform):
        batch_sizes.append(len(state.tokens))
        return decode_step(engine, state, uniform)

    monkeypatch.setattr(EagerEngine, "decode_step", record_batch_size)

    def decode_until(lengths):
        torch.manual_seed(seed)
        cache = model.new_cache(*model.cache_shape(prompts, step_count))
        finished_rows = set()
        tokens = []
        for token in model.stream(prompts, step_count, Sampler(), cache, finished_rows):
            tokens.append(token)
            finished_rows.update(row for row, length in enumerate(lengths) if length == len(tokens))
        return torch.stack(tokens, dim=1)

    expected = decode_until([])
    assert set(batch_sizes) == {9}
    actual = decode_until(lengths)
    assert batch_sizes[-1] == 1
    for row, length in enumerate(lengths):
        assert torch.equal(actual[row, :length], expected[row, :length])


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
@pytest.mark.parametrize("g", [1, 2, 3, 6])
def test_compiled_step_matches_full_passes(arch, g, capsys):
    torch.compiler.reset()
    model = load_copy(create_random_model(arch=arch, n_kv_head=g), engine="torch", compile=True)
    prompts = [[1, 2, 3]] * 2 if g == 2 else [[1, 2, 3], [4]]
    assert_decoding_matches_full_passes(model, prompts)
    assert "uncompiled" not in capsys.readouterr().err


def test_all_layers_and_steps_share_one_graph_without_breaks(monkeypatch):
    torch.compiler.reset()
    graphs = []
    monkeypatch.setattr(compiler, "BACKEND", lambda graph, inputs: graphs.append(graph) or graph)
    model = load_copy(create_random_model(n_kv_head=2, n_layer=5), engine="torch", compile=True)
    assert_decoding_matches_full_passes(model, [[1], [2, 3]])
    assert len(graphs) == 1


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("options", QUANTIZATION_OPTIONS, ids=str)
def test_quantized_kernels_match_pytorch(seed, options):
    """The two passes can round to different 8-bit levels, which bounds their agreement."""
    model = load_copy(
        create_random_model(**create_random_shape(seed), block_size=600), engine="numba", **options
    )
    for prompts in generate_prompts(seed, model.config.vocab_size):
        assert_decoding_matches_full_passes(model, prompts[:7], relative_error=0.06)


@pytest.mark.parametrize("seed", range(8))
def test_quantized_gemm_matches_pytorch(seed, two_threads):
    rng = random.Random(seed)
    M = rng.choice([1, 2, 5, 6, 13, 70])
    N = rng.choice([1, 31, 96, 200])
    K = rng.choice([5, 64, 9000])
    layer = QuantizedLinear(N, K, None, (4, 8)[seed % 2])
    x = torch.randn(M, K)
    layer.quantize_weight(torch.randn(N, K), x)
    with OpTrace({}) as trace:
        out = layer(x)
    trace.replay()
    assert_close(out, layer(x), atol=1e-4 * K**0.5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(4))
def test_16_bit_weights_keep_dtype_and_match_float32_logits(dtype, seed, monkeypatch):
    monkeypatch.setattr("nanogqa.inference.weights.UPCAST_CHUNK_ELEMENTS", 100)
    source = create_random_model(**create_random_shape(seed), block_size=600).to(dtype)
    model = load_copy(source, engine="numba")
    idx = torch.randint(11, (2, 9))
    assert model.h[0].mlp.c_fc.weight.dtype == model.wte.weight.dtype == dtype
    assert_close(model(idx), load_copy(source, dtype="float32")(idx))
    assert_decoding_matches_full_passes(model, generate_prompts(seed, 11)[0])


@pytest.mark.parametrize("options", [{}, {"weights": "int8", "cache": "int8"}], ids=str)
def test_kernels_with_wrong_logits_fail_verification(options, monkeypatch, capsys):
    monkeypatch.setattr(compile_cache, "has_marker", lambda key: False)
    monkeypatch.setattr(OpTrace, "replay", lambda trace: None)
    source = create_random_model()
    model = load_copy(source, **options)
    reference = load_copy(source, engine="torch", **options)
    assert model.generate([[1, 2], [3]], 5, 0) == reference.generate([[1, 2], [3]], 5, 0)
    assert "its logits differ from the model's" in capsys.readouterr().err
    with pytest.raises(ValueError, match="engine=numba cannot run this model, because its logits"):
        load_copy(source, engine="numba", **options).generate([[1]], 2)


@pytest.mark.slow
def test_quantized_pretrained_model_passes_verification(monkeypatch):
    monkeypatch.setattr(compile_cache, "has_marker", lambda key: False)
    model, _ = load("HuggingFaceTB/SmolLM2-135M", "cpu", weights="int8", cache="int8")
    model.generate([[row] for row in range(55)], 2)
    assert model.last_engine_name == "numba"


def test_numba_engine_continues_past_block_size_and_sees_changed_weights():
    model = load_copy(create_random_model(n_kv_head=2, block_size=16), engine="numba")
    prompts = [[1], [2] * 15, [3, 4] * 20]
    for _ in range(2):
        assert model.generate(prompts, 40, 0) == [
            decode_without_cache(model, p, 40) for p in prompts
        ]
        model.h[0].mlp.c_fc.weight.data.neg_()


def test_numba_engine_with_more_threads_than_cores_and_many_shared_queries(monkeypatch, traces):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    monkeypatch.setattr(torch, "set_num_threads", lambda n: None)
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 5)
    monkeypatch.setattr("numba.set_num_threads", lambda n: None)
    model = load_copy(create_random_model(n_kv_head=1, block_size=600), engine="numba")
    assert_decoding_matches_full_passes(model, [list(range(50)) * 6] * 19)
    assert max(job[3] for job in traces[-1].jobs) == 5


EMULATED_AVX512 = "+avx2,+fma,+f16c,+avx512f,-avx512f"  # AVX-512's shapes, in AVX2's instructions


@pytest.mark.parametrize(
    ("target", "features"),
    [
        ("haswell", "+avx,+avx2,+fma,+f16c"),
        ("x86-64-v2", "+sse4.2"),  # which has no F16C
        pytest.param("haswell", EMULATED_AVX512, marks=pytest.mark.slow),
    ],
)
def test_kernels_match_on_other_instruction_sets(target, features, tmp_path):
    """x86-64-v2 takes the portable form of every kernel, as Arm does."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("these targets need an x86 processor with AVX2")
    test_filter = "ragged and numba or quantized_kernels or quantized_gemm or 16_bit"
    cpu_settings = {"NUMBA_CPU_NAME": target, "NUMBA_CPU_FEATURES": features}
    process = run_python(
        "-m", "pytest", __file__, "-k", test_filter, NUMBA_CACHE_DIR=str(tmp_path), **cpu_settings
    )
    assert "48 passed" in process.stdout


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("options", [{}, {"weights": "int4", "cache": "int8"}])
def test_prompt_lookup_saves_passes_and_matches_step_logits(seed, options, traces):
    """The text repeats itself with random substitutions, and exceeds block_size."""
    rng = random.Random(seed)
    model = create_random_model(block_size=90 + seed)
    phrase = rng.choices(range(model.config.vocab_size), k=17)
    forced_tokens = [rng.choice(phrase) if rng.random() < 0.04 else token for token in phrase * 12]

    def decode_script(lookup):
        step_logits = []
        loaded_model = load_copy(model, engine="numba", lookup=lookup, **options)

        def sample_script(logits, uniform):
            step_logits.append(logits.clone())
            return torch.tensor([[forced_tokens[len(step_logits) - 1]]])

        traces.clear()
        list(
            loaded_model.stream(
                [phrase], len(forced_tokens), sample_script, loaded_model.new_cache(1, 90 + seed)
            )
        )
        return torch.cat(step_logits), len(traces)

    (expected, step_pass_count) = decode_script(False)
    (actual, lookup_pass_count) = decode_script(True)
    assert_close(actual, expected, atol=5e-4, rtol=1e-3)
    assert lookup_pass_count < 0.8 * step_pass_count


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (3, 1001, 701)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_huge_page_allocations_are_zeroed_and_distinct(shape, dtype):
    first, second = (hardware.allocate_huge_pages(shape, dtype).flatten() for _ in range(2))
    first.fill_(1)
    assert_close(second.view(shape), torch.zeros(shape, dtype=dtype))
    assert first.all()


HOOK_SCRIPT = """
import sys, torch
from torch.nn.modules import module
from torch.overrides import _get_current_function_mode_stack

def assert_no_global_hooks():
    hooks = {name: value for name, value in vars(module).items() if name.startswith("_global_")}
    assert len(hooks) > 5 and not any(hooks.values()), hooks
    assert not _get_current_function_mode_stack()

import nanogqa.sample, nanogqa.train
assert_no_global_hooks()
model = nanogqa.load(sys.argv[1], "cpu")[0]
for _ in model.stream_text("Ann", max_new_tokens=3):
    assert_no_global_hooks()
print(model.last_engine_name)
"""


def test_importing_and_decoding_install_no_global_hook(trained):
    assert run_python("-c", HOOK_SCRIPT, trained).stdout == "numba\n"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "numba"),
        ({"compile": True}, "numba"),
        ({"compile": False}, "torch"),
        ({"dtype": "bfloat16"}, "torch"),
        ({"engine": "numba", "compile": False}, "numba"),
    ],
    ids=str,
)
def test_engine_depends_on_options_and_not_on_request_length(options, expected):
    model = load_copy(create_random_model(), **options)
    for step_count in (1, 100_000):
        model.stream([[1]], step_count, Sampler(), model.new_cache(1, 80))
        assert model.last_engine_name == expected


def test_missing_numba_falls_back_unless_requested(monkeypatch, capsys):
    monkeypatch.setattr(selection, "find_spec", lambda name: None)
    model = load_copy(create_random_model())
    for _ in range(2):
        model.generate([[1]], 2)
    assert model.last_engine_name == "torch"
    assert capsys.readouterr().err.count("pip install numba") == 1
    for options in ({"engine": "numba"}, {"lookup": True}):
        with pytest.raises(ValueError, match="pip install numba"):
            load_copy(create_random_model(), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "numba", "dtype": "bfloat16"}, "engine=numba cannot run"),
        ({"engine": "torch", "lookup": True}, "lookup=True needs the numba engine"),
        ({"compile": False, "lookup": True}, "lookup=True needs the numba engine"),
        ({"dtype": "bfloat16", "lookup": True}, "lookup=True needs the numba engine"),
        ({"dtype": "bfloat16", "weights": "int4"}, "weights=int4 has kernels only"),
    ],
)
def test_unsupported_option_combination_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        load_copy(create_random_model(), **options)


@pytest.mark.parametrize("engine", ENGINES)
def test_deleting_model_frees_weights_without_garbage_collection(engine):
    load_copy(create_random_model(), engine=engine).generate(
        [[1]], 2
    )  # imports can retain stack frames
    gc.disable()
    try:
        model = load_copy(create_random_model(), engine=engine)
        weight = weakref.ref(model.h[0].mlp.c_fc.weight)
        prompts = [[1, 2]] * 2
        steps = model.stream(prompts, 3, Sampler(), model.new_cache(*model.cache_shape(prompts, 3)))
        del model
        assert len(list(steps)) == 3
        assert weight() is None
    finally:
        gc.enable()
