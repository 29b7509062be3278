"""Compile every Triton kernel that a model needs for one GPU, with no GPU, and print JSON.

python tests/compile_kernels.py MODEL COMPUTE_CAPABILITY

The engine runs on meta tensors, and each launch compiles its kernel and stops there.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from benchmarks.shapes import SHAPES
from nanogqa.inference.cache import allocate_cache
from nanogqa.inference.cuda import engine, tiles
from nanogqa.inference.engine import Segment
from nanogqa.inference.generator import create_decode_state
from nanogqa.inference.quantization import Int8Linear
from nanogqa.model import GPT, Sampler

SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227, 100: 227}  # for one block
REGISTER = re.compile(r"%rd\d+")


class OfflineDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def find_accesses(kernel):
    """The pointer arguments that the PTX reads and writes, before and after it waits.

    An address that was itself loaded from memory, as the KV cache's are, has no argument.
    """
    signature = kernel.src.signature
    names = [name for name, kind in signature.items() if kind != "constexpr"]
    origins = defaultdict(set)
    accesses = defaultdict(set)
    phase = "before"
    for line in kernel.asm["ptx"].splitlines():
        registers = REGISTER.findall(line)
        parameter = re.search(r"ld\.param.*_param_(\d+)\]", line)
        if "griddepcontrol.wait" in line:
            phase = "after"
        elif parameter and registers and int(parameter[1]) < len(names):
            origins[registers[0]] = {names[int(parameter[1])]}
        elif ".global" in line and "cvta" not in line:
            kind = "write" if re.search(r"\b(st|atom|red)\.", line) else "read"
            for address in re.findall(r"\[\s*(%rd\d+)", line):
                accesses[f"{kind}_{phase}"] |= origins[address] or {"indirect"}
        elif re.match(r"\s*\S+\s+%rd\d+,", line):
            origins[registers[0]] = set().union(*(origins[source] for source in registers[1:]))
    return accesses


def count_spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage)))


def record_launches(function):
    """Run `function`, and describe each launch. A hazard is an early read of an earlier write."""
    launches = []
    written_storages = []
    run = JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        storages = {
            name: value.untyped_storage()
            for name, value in zip(self.arg_names, args, strict=False)
            if torch.is_tensor(value)
        }
        accesses = find_accesses(kernel)
        hazards = [
            name
            for name in accesses["read_before"] & storages.keys()
            if any(storages[name] is storage for storage in written_storages)
        ]
        written = accesses["write_before"] | accesses["write_after"]
        written_storages.extend(storages[name] for name in written & storages.keys())
        launches.append(
            {
                "name": kernel.name,
                "shared_bytes": kernel.metadata.shared,
                "spilled_bytes": count_spilled_bytes(kernel),
                "starts_early": kernel.metadata.launch_pdl,
                "has_pdl_instructions": "griddepcontrol" in kernel.asm["ptx"],
                "waits": "griddepcontrol.wait" in kernel.asm["ptx"],
                "hazards": hazards,
                "accesses": {key: sorted(names) for key, names in accesses.items()},
            }
        )

    JITFunction.run = compile_only
    try:
        function()
    finally:
        JITFunction.run = run
    return launches


def record_step(model, pdl, sampler, batch_size, length, shared_length, cache_dtype):
    cache = allocate_cache(model, batch_size, length, shared_length, cache_dtype)
    state = create_decode_state(model, [[0]] * batch_size, cache, sampler, eos_ids=[0])
    graph = engine.DecodeGraph(model, state, tiles.get_decode_plan(model, cache), pdl)
    return record_launches(graph.run_captured_part)


def record_prefill(model, cache_dtype):
    cache = allocate_cache(model, 1, 256, 0, cache_dtype)
    segments = [Segment(0, 0, torch.zeros(256, dtype=torch.long, device="meta"))]
    return record_launches(lambda: engine.prefill_segments(model, segments, cache, True))


@torch.no_grad()
def main(name, capability):
    triton.runtime.driver.set_active(OfflineDriver(capability))
    tiles.get_shared_memory = lambda device: 1024 * SHARED_MEMORY_KIB[capability]
    pdl = capability >= 90
    with torch.device("meta"):
        model = GPT(replace(SHAPES[name], n_layer=2))
    model.bfloat16().rope = model.rope.float()
    launches = record_prefill(model, torch.bfloat16) + record_prefill(model, torch.int8)
    launches += record_step(model, pdl, Sampler(0.8, 200), 1, 4096, 0, torch.bfloat16)
    launches += record_step(model, pdl, Sampler(0), 32, 1024, 0, torch.bfloat16)
    launches += record_step(model, pdl, Sampler(0), 64, 4096, 3500, torch.bfloat16)
    for module_name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.set_submodule(module_name, Int8Linear(module.weight, module.bias))
    launches += record_step(model, pdl, Sampler(0), 1, 256, 0, torch.int8)
    launches += record_step(model, pdl, Sampler(0), 32, 4096, 0, torch.int8)
    print(json.dumps(launches))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
