"""The one place that chooses an engine."""

import copy
import os
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch
from torch import Tensor

from nanogqa.formats.architecture import Probe, is_close, run_check
from nanogqa.inference.cache import allocate_cache
from nanogqa.inference.engine import Engine, EngineError
from nanogqa.inference.generator import BatchGenerator, create_decode_state
from nanogqa.inference.torch_engine import EagerEngine, TorchEngine
from nanogqa.model import GPT, Sampler
from nanogqa.utils.console import log_message


@dataclass(frozen=True)
class EngineConfig:
    """The arguments of `load` that decide how a model decodes."""

    engine: str = "auto"
    compile: bool | None = None
    attention: str | None = None  # None: triton where it applies
    cache_dtype: torch.dtype | None = None  # None: the activations' dtype
    lookup: bool = False

    @property
    def strict_argument(self) -> str | None:
        """The argument that rules out a fallback to the torch engine, if there is one."""
        if self.engine in ("triton", "numba"):
            return f"engine={self.engine}"
        return "lookup=True" if self.lookup else None

    def require_fallback_allowed(self, reason: str) -> None:
        if self.strict_argument:
            raise ValueError(f"{self.strict_argument} cannot run this model, because {reason}")


def get_triton_unavailable_reason(device: torch.device) -> str | None:
    if not find_spec("triton"):
        return "Triton is not installed: pip install triton"
    if device.type == "cuda":
        is_supported = torch.cuda.get_device_capability(device) >= (8, 0)
        return None if is_supported else "Triton needs compute capability 8.0 or higher"
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    return "Triton needs --device=cuda, or TRITON_INTERPRET=1 on a CPU"


def get_preferred_engine(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> str:
    """The engine that the settings and the device call for, before the model is examined."""
    if config.engine != "auto":
        return config.engine
    if config.compile is False:
        return "torch"
    if device.type == "cuda" and config.attention != "sdpa":
        return "triton"
    if device.type == "cpu" and dtype == torch.float32 and config.attention != "triton":
        return "numba"
    return "torch"


def create_engine(name: str, model: GPT, probe: Probe, config: EngineConfig) -> Engine:
    """Raises EngineError if the engine cannot run what model.py computes on this device."""
    if name == "numba":
        if not find_spec("numba"):
            raise EngineError("Numba is not installed: pip install numba")
        from nanogqa.inference.cpu.engine import NumbaEngine
        from nanogqa.inference.cpu.lookup import LookupEngine

        return (LookupEngine if config.lookup else NumbaEngine)(model, probe)
    triton_reason = get_triton_unavailable_reason(model.device)
    if config.cache_dtype == torch.int8 and model.config.head_dim % 4:
        triton_reason = "with an int8 cache, Triton needs a head_dim that is a multiple of 4"
    if name == "triton":
        if triton_reason:
            raise EngineError(triton_reason)
        from nanogqa.inference.cuda.engine import TritonEngine

        return TritonEngine(model, probe)

    use_triton_attention = config.attention == "triton"
    if use_triton_attention or (config.attention is None and model.device.type == "cuda"):
        if not triton_reason and not probe.has_uniform_stock_attention:
            triton_reason = "model.py's attention differs from the stock one"
        if triton_reason and use_triton_attention:
            raise ValueError(f"attention=triton cannot be used, because {triton_reason}")
        use_triton_attention = not triton_reason
    can_compile = model.device.type in ("cpu", "cuda")
    use_compile = config.compile if can_compile else bool(config.compile)
    return TorchEngine(model, probe, use_compile, use_triton_attention)


def select_fallback(
    failed_name: str, reason: str, model: GPT, probe: Probe, config: EngineConfig
) -> Engine:
    """The torch engine, with one warning. An engine that the user named has no fallback."""
    config.require_fallback_allowed(reason)
    log_message(f"Falling back from the {failed_name} engine to torch, because {reason}.")
    return create_engine("torch", model, probe, config)


def select_engine(model: GPT, probe: Probe, config: EngineConfig) -> Engine:
    name = get_preferred_engine(config, model.device, model.activation_dtype)
    try:
        return create_engine(name, model, probe, config)
    except EngineError as error:
        return select_fallback(name, str(error), model, probe, config)


def has_stock_generate_loop(probe: Probe) -> bool:
    """Whether BatchGenerator and its cache give the logits and tokens of model.py's own loop."""

    def compare() -> bool:
        model = copy.copy(probe.model)
        block_size = min(6, probe.config.block_size)
        model.config = replace(probe.config, block_size=block_size)
        prompts = [[1, 2, 1][:block_size]]
        step_count = 6
        seen_logits: list[Tensor] = []

        class RecordingSampler(Sampler):
            def __call__(self, logits: Tensor, uniform: Tensor) -> Tensor:
                seen_logits.append(logits.clone())
                return logits.argmax(-1, keepdim=True)

        plain_cache = model.new_cache(1, block_size)
        expected = list(model.stream(prompts, step_count, RecordingSampler(), plain_cache))
        cache = allocate_cache(model, 1, block_size, 0, torch.float32)
        state = create_decode_state(model, prompts, cache, RecordingSampler())
        blocks = BatchGenerator(EagerEngine(model), state, block_size).generate_blocks(step_count)
        return (
            torch.equal(torch.cat(list(blocks)), torch.stack(expected))
            and is_close(torch.cat(seen_logits[step_count:]), torch.cat(seen_logits[:step_count]))
            and cache.nbytes == plain_cache.nbytes
        )

    return run_check(compare)
