"""The Engine protocol: what the batch generator needs from an implementation of the model."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn
from torch.nn.modules import module as global_hooks

from nanogqa.formats.architecture import Probe
from nanogqa.inference.cache import BatchCache
from nanogqa.model import GPT, Sampler

# The largest relative error of an engine's logits. Where values are rounded to 8 or 16 bits, two
# passes round differently, and a first token's huge activations amplify that to as much as 0.2.
EXACT_TOLERANCE = 0.005
ROUNDED_TOLERANCE = 0.35


class EngineError(Exception):
    """The engine cannot run this model. The message completes "because ..."."""


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens of one sequence."""

    row: int  # in the cache
    start: int  # the first token's position
    tokens: Tensor  # (T,)


@dataclass(eq=False)
class DecodeState:
    """A batch that is being decoded. The generator updates its tensors in place."""

    prompts: Sequence[list[int]]
    cache: BatchCache
    tokens: Tensor  # (B, 1): the next input
    positions: Tensor  # (B, 1): that input's position
    max_position: int  # the largest of `positions`, known without a device synchronization
    sampler: Sampler
    eos_ids: Sequence[int] = ()
    finished_rows: Set[int] = frozenset()  # their tokens are unspecified


class Engine(Protocol):
    name: str
    model: GPT
    prefill_chunk_size: int  # the most tokens in one `prefill`, which bounds its memory
    max_step_count: int  # the most steps in one `decode_step`
    min_shared_length: int  # a shorter common prompt is copied to each sequence
    has_fixed_batch: bool  # if so, finished sequences stay in the batch

    def get_unsupported_reason(self, model: GPT) -> str | None:
        """Why the engine cannot run the model as it is now. This is asked before each request."""

    def prepare(self, state: DecodeState, step_count: int) -> None:
        """Compile, capture and verify for this batch, or raise EngineError.

        It may write the cache at `state.positions`, which the first step then overwrites.
        """

    def prefill(self, segments: Sequence[Segment], cache: BatchCache, last_only: bool) -> Tensor:
        """Fill the cache. Return logits (n, vocab_size) for each segment's last or every token."""

    def decode_step(self, state: DecodeState, uniform: Tensor) -> Tensor:
        """Sample tokens (steps, B), one step for each row of the random numbers `uniform`."""


def verify_logits(logits: Tensor, expected: Tensor, is_rounded: bool) -> None:
    """Compare without each row's mean, since an offset that a row shares changes no prediction."""
    logits, expected = (x.float() - x.float().mean(-1, keepdim=True) for x in (logits, expected))
    error = float((logits - expected).norm() / (expected.norm() + 1e-30))
    if not error <= (ROUNDED_TOLERANCE if is_rounded else EXACT_TOLERANCE):
        raise EngineError(f"its logits differ from the model's, by a relative error of {error:.2g}")


def get_hook_reason(model: GPT) -> str | None:
    """Python code on the instance that a trace or a graph would not run at each step."""
    if global_hooks._global_forward_hooks or global_hooks._global_forward_pre_hooks:
        return "every module has a forward hook"
    for name, module in model.named_modules():
        if module._forward_hooks or module._forward_pre_hooks:
            return f"{name or 'the model'} has a forward hook"
        if "forward" in vars(module) or module._compiled_call_impl:
            return f"{name or 'the model'} has a replaced forward method"
    return None


def get_swapped_attention_reason(model: GPT, probe: Probe) -> str | None:
    expected_types = {type(block.attn) for block in probe.model.h}
    for index, block in enumerate(model.h):
        if type(getattr(block, "attn", None)) not in expected_types:
            return f"h.{index}.attn was replaced"
    return None


def get_module_identity(model: nn.Module) -> tuple[object, ...]:
    """What a CUDA graph depends on: the modules, and the addresses of their tensors."""
    addresses = [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]
    return *list(model.modules())[1:], *addresses
