"""The CUDA paths, as far as they go without a GPU: fake tensors, and FX traces as graphs."""

from types import SimpleNamespace

import pytest
import torch
from conftest import create_random_model, decode_without_cache, load_copy
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nanogqa.inference.attention_backend import attend_shared_prompt, replace_attention_backend
from nanogqa.inference.cache import allocate_cache
from nanogqa.inference.cuda.graph import GraphCapturer
from nanogqa.inference.generator import read_ahead
from nanogqa.inference.torch_engine import get_length_bucket
from nanogqa.model import Sampler
from nanogqa.utils import hardware

STYLES = [{"arch": "gpt2"}, {"qk_norm": True, "qkv_bias": True}]


@pytest.fixture
def graphs(monkeypatch):
    """As a CUDA graph does, a trace fixes the shapes, the addresses and every Python value."""
    captured = []

    def capture(capturer, function):
        captured.append(make_fx(function)())
        return captured[-1]

    monkeypatch.setattr(GraphCapturer, "capture", capture)
    return captured


def load_with_graphs(model):
    model = load_copy(model, engine="torch")
    model.get_engine().use_graphs = True
    return model


@pytest.mark.parametrize(
    ("prompts", "steps", "graph_count"),
    [([[1] * 120, [2, 3]], 30, 2), ([[4, 5] * 60] * 3, 12, 2), ([[6] * 138], 20, 2)],
    ids=["ragged", "shared", "past the context"],
)
def test_graphs_are_captured_once_for_each_length_and_replayed(prompts, steps, graph_count, graphs):
    model = load_with_graphs(create_random_model(n_kv_head=2, n_layer=1, block_size=140))
    expected = [decode_without_cache(model, prompt, steps) for prompt in prompts]
    assert model.generate(prompts, steps, temperature=0) == expected
    assert len(graphs) == graph_count


def test_finished_sequences_change_no_other_under_a_graph(graphs):
    plain = create_random_model(vocab_size=7, n_layer=1)
    prompts = [[1], [2, 3], [4], [5, 6, 1]]
    torch.manual_seed(0)
    rows = load_with_graphs(plain).generate(prompts, 30, 3.0, eos=0)
    torch.manual_seed(0)
    assert rows == plain.generate(prompts, 30, 3.0, eos=0)
    assert len(set(map(len, rows))) > 2 and len(graphs) == 1


def test_a_step_reads_at_most_a_quarter_more_than_is_filled():
    lengths = range(1, 2**17)
    assert all(n <= get_length_bucket(n) <= max(n + 127, 1.25 * n) for n in lengths)
    assert len(set(map(get_length_bucket, lengths))) < 40


def test_a_failed_capture_falls_back_with_one_warning(monkeypatch, capsys):
    def capture(capturer, function):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(GraphCapturer, "capture", capture)
    model = load_with_graphs(create_random_model(n_layer=1))
    for _ in range(2):
        assert model.generate([[1]], 5, temperature=0) == [decode_without_cache(model, [1], 5)]
    assert capsys.readouterr().err.count("without CUDA graphs") == 1


class DeviceTensor(torch.Tensor):
    is_cpu = False


def test_the_host_reads_a_block_only_after_the_next_one_is_queued(monkeypatch):
    events = []

    def generate_blocks():
        for block in torch.arange(2 * 41).view(41, 2).split([1, 16, 8, 8, 8]):
            events.append(len(block))
            yield block.as_subclass(DeviceTensor)

    event = SimpleNamespace(record=lambda stream: None, synchronize=lambda: events.append("wait"))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: None)
    monkeypatch.setattr(torch, "Event", lambda device: event)
    tokens = [row.tolist() for row in read_ahead(generate_blocks())]
    assert tokens == torch.arange(2 * 41).view(41, 2).tolist()
    assert events == [1, 16, 8, 8, "wait", 8, "wait", "wait"]


def test_int4_weights_are_refused_on_cuda(monkeypatch):
    monkeypatch.setattr(hardware, "select_device", lambda name: torch.device("cuda"))
    with pytest.raises(ValueError, match="only for --device=cpu"):
        load_copy(create_random_model(), weights="int4", dtype="bfloat16")


def create_passes(model, shared_length, device):
    """A training pass, a prefill, and a decode step with its sampling."""
    idx = torch.zeros(3, 5, dtype=torch.long, device=device)
    pos = idx + shared_length
    cache = allocate_cache(model, 3, 20, shared_length, model.activation_dtype)
    step_model = replace_attention_backend(model, attend_shared_prompt) if shared_length else model
    uniform = torch.rand(3, 1, device=device)

    def run_step():
        logits = step_model(idx[:, :1], cache=cache.view(slice(None), 15), pos=pos[:, :1])
        return Sampler(0.8, 9, 0.9)(logits[:, 0], uniform)

    return [lambda: model(idx, idx), lambda: model(idx, cache=cache, pos=pos), run_step]


class WithoutDeviceGuard(TorchFunctionMode):
    """In a CPU build of torch, a few methods such as indexing fail even on fake CUDA tensors."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **kwargs or {})
        except RuntimeError as error:
            if "not linked with support for cuda" not in str(error):
                raise
        assert all(x.is_cuda for x in tree_leaves(args) if torch.is_tensor(x)), func
        result = func(*tree_map_only(torch.Tensor, create_mover("meta"), args), **kwargs or {})
        return tree_map_only(torch.Tensor, create_mover("cuda"), result)


def create_mover(device):
    return lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


@pytest.mark.parametrize("style", STYLES, ids=str)
@pytest.mark.parametrize("shared", [0, 7])
def test_no_tensor_is_left_on_the_cpu(style, shared, monkeypatch):
    """With fake tensors, an operation that mixes devices raises, as it would on a GPU."""
    monkeypatch.setattr(hardware, "require_memory", lambda *args, **kwargs: None)
    model = create_random_model(n_kv_head=2, **style).requires_grad_(False)
    with FakeTensorMode(), WithoutDeviceGuard(), torch.no_grad():
        for module in model.modules():
            for table in (module._parameters, module._buffers):
                for name, tensor in table.items():
                    if tensor is not None:
                        table[name] = torch.empty(tensor.shape, dtype=torch.bfloat16, device="cuda")
        assert all(part().is_cuda for part in create_passes(model, shared, "cuda"))


@pytest.mark.parametrize("style", STYLES, ids=str)
@pytest.mark.parametrize("shared", [0, 7])
@torch.no_grad()
def test_passes_compile_without_graph_breaks(style, shared):
    torch.compiler.reset()
    for part in create_passes(create_random_model(n_kv_head=2, **style), shared, "cpu"):
        assert torch.equal(torch.compile(part, backend="eager", fullgraph=True)(), part())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_training_makes_only_calls_that_a_fused_kernel_takes(dtype, monkeypatch):
    """No mask, and groups only in bfloat16, which is the flash kernel's on every GPU with it."""
    calls = []

    def record(q, k, v, mask, dropout, is_causal, enable_gqa):
        calls.append((mask, dropout, is_causal, k.size(1)))
        return q

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record)
    create_random_model(n_kv_head=2, dropout=0.1).to(dtype).train()(
        torch.zeros(1, 5, dtype=torch.long)
    )
    assert calls == [(None, 0.1, True, 2 if dtype == torch.bfloat16 else 6)] * 2
