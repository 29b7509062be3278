"""Programmatic dependent launch (PDL): a kernel starts while the previous one is still running.

Every kernel of a decode step has the same order: signal the next kernel, load what the step never
writes (weights, positions, old cache slots), wait for the previous kernel, and only then read
activations or write anything. The order is that of github.com/msaroufim/megakernels-vs-cuda-graphs.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def supports_pdl(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def get_pdl_options(enabled: bool) -> dict[str, bool]:
    """The keyword arguments of a launch: the kernel's PDL constant and the launch attribute."""
    return {"PDL": enabled, "launch_pdl": enabled}


@triton.jit
def signal_next_kernel(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()


@triton.jit
def wait_for_previous_kernel(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()
