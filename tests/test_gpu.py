"""What only a GPU can check. tests/test_triton.py also runs on one."""

import pytest
import torch
from conftest import (
    create_random_model,
    decode_without_cache,
    load_file,
    run_sample,
    run_train,
    to_checkpoint,
    train_with,
)
from torch.nn import functional as F

from nanogqa import load
from nanogqa import model as model_module
from nanogqa.model import GPT, GPTConfig, Sampler

pytestmark = pytest.mark.gpu
WIDE = GPTConfig(128256, 4096, n_layer=4, n_head=32, n_kv_head=8, n_embd=2048, n_hidden=8192)


@pytest.fixture(autouse=True)
def disable_tf32():
    torch.backends.cuda.matmul.allow_tf32 = False  # an earlier test's training may have enabled it


def create_wide_model():
    with torch.device("cuda"):
        model = GPT(WIDE).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.5 * parameter.size(-1) ** -0.5)
    return model


def decode_with_logits(model, prompts, step_count):
    """Sampled tokens (B, steps), and the logits (B, steps, vocab_size) that they came from."""
    recorded = []

    def sampler(logits, uniform):
        recorded.append(logits.float().clone())
        return Sampler(top_k=200)(logits, uniform)  # a long cumsum is not deterministic on CUDA

    torch.manual_seed(0)
    cache = model.new_cache(*model.cache_shape(prompts, step_count))
    tokens = list(model.stream(prompts, step_count, sampler, cache))
    return torch.stack(tokens, dim=1), torch.stack(recorded, dim=1)


@pytest.mark.parametrize(
    ("lengths", "options", "tolerance"),
    [
        ([3000], {}, 0.03),
        ([300], {"weights": "int8", "cache": "int8"}, 0.06),
        ([2000, 5, 700] * 4, {}, 0.03),
        ([100] * 50, {}, 0.03),
        ([100] * 80, {"dtype": "float16"}, 0.005),
    ],
    ids=["one", "one-int8", "batch", "large-batch", "cublas"],
)
def test_a_wide_model_is_near_float32_and_pdl_changes_no_bit(lengths, options, tolerance):
    plain = create_wide_model()
    prompts = [torch.randint(WIDE.vocab_size, (length,)).tolist() for length in lengths]
    results = []
    for allow_pdl in (True, False):
        model = load(to_checkpoint(plain), "cuda", engine="triton", **options)[0]
        model.get_engine().pdl &= allow_pdl
        tokens, logits = decode_with_logits(model, prompts, 20)
        torch.manual_seed(0)
        results.append((logits, model.generate(prompts, 100, temperature=0.8, top_k=200)))
    assert torch.equal(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]
    for row, prompt in enumerate(prompts[:3]):
        expected = plain(torch.tensor([prompt + tokens[row, :-1].tolist()], device="cuda"))[0, -20:]
        error = logits[row].log_softmax(-1) - expected.log_softmax(-1)
        assert error.norm() < tolerance * expected.norm()


def rotate_and_scale(x, rope, rotate=model_module.rotate):
    return 1.5 * rotate(x, rope)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("edit", [(F, "silu", F.relu), (model_module, "rotate", rotate_and_scale)])
def test_an_edited_model_keeps_cuda_graphs(edit, compile, monkeypatch, capsys):
    monkeypatch.setattr(*edit)
    plain = create_random_model(n_kv_head=2, block_size=256)
    model = load(to_checkpoint(plain), "cuda", "float32", compile=compile, engine="torch")[0]
    for prompts in ([[1], [2, 3] * 60, [4] * 7], [[5, 6] * 40] * 3):
        expected = [decode_without_cache(plain, prompt, 20) for prompt in prompts]
        assert model.generate(prompts, 20, temperature=0) == expected
    assert model.get_engine().use_graphs
    assert not capsys.readouterr().err


def test_an_edit_that_reads_a_tensor_on_the_host_runs_without_graphs(monkeypatch, capsys):
    monkeypatch.setattr(F, "silu", lambda x: x if x.isfinite().all() else -x)
    plain = create_random_model()
    model = load(to_checkpoint(plain), "cuda", "float32", engine="torch")[0]
    assert model.generate([[1]], 9, temperature=0) == [decode_without_cache(plain, [1], 9)]
    assert capsys.readouterr().err.count("without CUDA graphs") == 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_training_resuming_and_conversion_are_near_float32_on_a_cpu(dtype, text):
    settings = {"dataset": text, "lr_decay_iters": 30}
    on_gpu = {"device": "cuda", "dtype": dtype}
    run_train(**settings, max_iters=30, out_dir="cpu")
    run_train(**settings | on_gpu, max_iters=15)
    train_with(**on_gpu, init_from="resume", out_dir="run", max_iters=30)
    train_with(**on_gpu, init_from="run", out_dir="pooled", n_kv_head=2, fit_iters=8)
    expected, resumed, pooled = (
        load_file(f"{name}/ckpt.pt")["val_loss"] for name in ("cpu", "run", "pooled")
    )
    assert resumed == pytest.approx(expected, abs=0.05)
    assert pooled < expected + 0.1
    report = run_sample(out_dir="pooled", device="cuda", max_new_tokens=50)
    assert report["engine"] == "triton" and 0 < report["bandwidth_share"] < 1
