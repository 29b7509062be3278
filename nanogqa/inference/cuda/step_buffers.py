"""The state that a CUDA graph carries from one decode step to the next, and its update kernel."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanogqa.inference.cuda.pdl import get_pdl_options, wait_for_previous_kernel


@triton.jit(do_not_specialize=["batch_size"])
def advance_kernel(
    sampled_ptr: tl.tensor,
    eos_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    finished_ptr: tl.tensor,
    step_ptr: tl.tensor,
    output_ptr: tl.tensor,
    uniform_ptr: tl.tensor,
    batch_size: int,
    EOS_COUNT: tl.constexpr,
    BATCH_PAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Record the sampled tokens as row `step` of the output, and set up the next step's inputs.

    A finished sequence stays at its first slot, where attention has nothing to read.
    """
    rows = tl.arange(0, BATCH_PAD)
    mask = rows < batch_size
    step = tl.load(step_ptr)
    first_position = tl.load(layout_ptr + 4)
    positions = tl.load(positions_ptr + rows, mask)
    finished = tl.load(finished_ptr + rows, mask)
    next_uniform = tl.load(uniform_ptr + (step + 1) * batch_size + rows, mask)
    wait_for_previous_kernel(PDL)
    tokens = tl.load(sampled_ptr + rows, mask)
    for index in tl.static_range(EOS_COUNT):
        finished |= tokens == tl.load(eos_ptr + index)
    tl.debug_barrier()  # every thread has read the state before any thread overwrites it
    tl.store(tokens_ptr + rows, tokens, mask)
    tl.store(positions_ptr + rows, tl.where(finished, first_position, positions + 1), mask)
    tl.store(finished_ptr + rows, finished, mask)
    tl.store(output_ptr + step * batch_size + rows, tokens, mask)
    tl.store(uniform_ptr + rows, next_uniform, mask)
    tl.store(step_ptr, step + 1)


class StepBuffers:
    def __init__(
        self, batch_size: int, max_step_count: int, eos_ids: Sequence[int], device: torch.device
    ) -> None:
        self.tokens = torch.zeros(batch_size, dtype=torch.long, device=device)
        self.positions = torch.zeros_like(self.tokens)
        self.finished = torch.zeros_like(self.tokens, dtype=torch.bool)
        self.step = self.tokens.new_zeros(1)  # since the host last read `output`
        self.output = self.tokens.new_zeros(max_step_count, batch_size)
        # A random number for each step and sequence. The current step's are moved to row 0.
        self.uniform = self.tokens.new_zeros(max_step_count + 1, batch_size, dtype=torch.float32)
        self.eos_ids = self.tokens.new_tensor(eos_ids)

    def advance(self, sampled: Tensor, cache_layout: Tensor, pdl: bool) -> None:
        batch_size = len(self.tokens)
        advance_kernel[(1,)](
            sampled,
            self.eos_ids,
            cache_layout,
            self.tokens,
            self.positions,
            self.finished,
            self.step,
            self.output,
            self.uniform,
            batch_size,
            EOS_COUNT=len(self.eos_ids),
            BATCH_PAD=max(128, triton.next_power_of_2(batch_size)),
            **get_pdl_options(pdl),
        )
