"""nanogqa and its PyTorch peers behind one interface: a workload gives an iterator of steps.

All decode greedily. The peers skip the prefill, which is not timed: their KV caches are filled with
random numbers instead.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from nanogqa.conversion.merge import merge_kv_heads
from nanogqa.formats import families
from nanogqa.formats.sources import load_checkpoint
from nanogqa.inference.loading import load
from nanogqa.model import GPT, GPTConfig, Sampler
from nanogqa.utils import hardware


@dataclass(frozen=True)
class Workload:
    batch_size: int
    prompt_length: int
    is_shared: bool
    step_count: int

    @property
    def distinct_prompt_count(self) -> int:
        return 1 if self.is_shared else self.batch_size

    @property
    def final_length(self) -> int:
        return self.prompt_length + self.step_count

    def generate_prompts(self, vocab_size: int) -> list[list[int]]:
        ids = torch.randint(vocab_size, (self.distinct_prompt_count, self.prompt_length))
        return ids.expand(self.batch_size, -1).tolist()


# Each step yields None. The first yield, after set-up, gives prefill tokens/sec if it is known.
DecodeRunner = Callable[[Workload], Iterator[float | None]]


def run_nanogqa(model: GPT, workload: Workload) -> Iterator[float | None]:
    prompts = workload.generate_prompts(model.config.vocab_size)
    cache = model.new_cache(*model.cache_shape(prompts, workload.step_count + 1))
    steps = model.stream(prompts, workload.step_count + 1, Sampler(temperature=0), cache)
    start_time = hardware.get_synchronized_time(model.device)
    next(steps)
    seconds = hardware.get_synchronized_time(model.device) - start_time
    yield workload.prompt_length * workload.distinct_prompt_count / seconds
    yield from (None for _ in steps)


def create_nanogqa(
    source: str, weights: str = "float", n_kv_head: int = 0, dtype: str | None = "float32"
) -> DecodeRunner:
    checkpoint = load_checkpoint(source)
    if n_kv_head:
        checkpoint.weights = merge_kv_heads(
            checkpoint.weights, checkpoint.config, n_kv_head, "mean"
        )
        checkpoint.config = replace(checkpoint.config, n_kv_head=n_kv_head)
    model, _ = load(checkpoint, "cpu", dtype, weights, engine="numba")
    return partial(run_nanogqa, model)


def run_transformers(
    model: Any, forward: Any, is_static: bool, workload: Workload
) -> Iterator[None]:
    from transformers import DynamicCache, StaticCache

    config = families.from_hf_config("", model.config.to_dict())
    weight = next(model.parameters())
    length = workload.final_length
    cache = StaticCache(model.config, length) if is_static else DynamicCache(config=model.config)
    shape = workload.batch_size, config.n_kv_head, workload.prompt_length, config.head_dim
    past = torch.randn(shape).to(weight)
    for layer_index in range(config.n_layer):
        cache.update(past, past, layer_index)
    token = torch.zeros(workload.batch_size, 1, dtype=torch.long, device=weight.device)
    yield None
    for position in range(workload.prompt_length, length):
        position_ids = torch.full((1, 1), position, device=weight.device)
        token = forward(token, past_key_values=cache, position_ids=position_ids).logits.argmax(-1)
        yield None


def create_transformers(source: str, is_compiled: bool) -> DecodeRunner:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    forward = torch.compile(model.forward, dynamic=False) if is_compiled else model.forward
    return partial(run_transformers, model, forward, is_compiled)


def create_transformers_on_gpu(config: GPTConfig) -> DecodeRunner:
    """Random weights, a static cache and CUDA graphs."""
    from transformers import AutoConfig, AutoModelForCausalLM

    device = torch.device("cuda")
    hf_config = AutoConfig.for_model(**families.to_hf_config(config, {}))
    with device:
        dtype = hardware.select_dtype(None, device, training=False)
        model = AutoModelForCausalLM.from_config(hf_config, dtype=dtype).eval()
    forward = torch.compile(model.forward, mode="reduce-overhead", dynamic=False)
    return partial(run_transformers, model, forward, True)


def create_gpt_fast(config: GPTConfig, checkout: str, device_type: str = "cpu") -> DecodeRunner:
    """Its model at this shape, with random weights, compiled as its generate.py does."""
    spec = spec_from_file_location("gpt_fast", f"{checkout}/model.py")
    assert spec and spec.loader
    gpt_fast = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(gpt_fast)
    model_args = gpt_fast.ModelArgs(
        block_size=config.block_size,
        vocab_size=config.vocab_size,
        n_layer=config.n_layer,
        n_head=config.n_head,
        dim=config.n_embd,
        intermediate_size=config.n_hidden,
        n_local_heads=config.n_kv_head,
    )
    is_cuda = device_type == "cuda"
    device = torch.device(device_type)
    with device:
        model = gpt_fast.Transformer(model_args).eval()
    model.to(hardware.select_dtype(None, device, training=False))
    step = torch.compile(
        lambda x, pos: model(x, pos).argmax(-1),
        fullgraph=True,
        dynamic=False,
        options={"triton.cudagraphs": is_cuda, "coordinate_descent_tuning": is_cuda},
    )

    def run(workload: Workload) -> Iterator[None]:
        model.max_seq_length = -1  # or it would keep a larger cache from an earlier workload
        with device:
            model.setup_caches(workload.batch_size, workload.final_length)
        for layer in model.layers:
            for buffer in layer.attention.kv_cache.buffers():
                buffer.normal_()
        token = torch.zeros(workload.batch_size, 1, dtype=torch.long, device=device)
        yield None
        for position in range(workload.prompt_length, workload.final_length):
            with sdpa_kernel(SDPBackend.MATH) if is_cuda else nullcontext():
                token = step(token, torch.full((1,), position, device=device)).clone()
            yield None

    return run
