"""The Triton kernels, compiled ahead of time for real model shapes and four GPU generations."""

import json

import pytest
from conftest import ROOT, run_python

SHARED_MEMORY_KIB = pytest.importorskip("compile_kernels").SHARED_MEMORY_KIB  # needs Triton
KERNEL_NAMES = {
    f"{name}_kernel"
    for name in (
        "embedding", "add_norm", "gemv", "matmul", "activation", "append", "causal_attention",
        "decode_attention", "combine", "block_max", "sample", "advance",
    )
}  # fmt: skip


@pytest.mark.parametrize("capability", SHARED_MEMORY_KIB)
@pytest.mark.parametrize("model", ["smollm2-135m", "llama-3.2-1b", "llama-3.1-8b"])
def test_kernels_fit_and_order_their_loads_around_the_wait(model, capability):
    result = run_python(ROOT / "tests/compile_kernels.py", model, capability, TRITON_INTERPRET="0")
    launches = json.loads(result.stdout)
    assert {launch["name"] for launch in launches} == KERNEL_NAMES
    assert any(launch["starts_early"] for launch in launches) == (capability >= 90)
    for launch in launches:
        accesses = launch["accesses"]
        assert launch["shared_bytes"] <= 1024 * SHARED_MEMORY_KIB[capability], launch
        assert launch["spilled_bytes"] == 0, launch
        assert capability >= 90 or not launch["has_pdl_instructions"], launch
        if not launch["starts_early"]:
            continue
        assert launch["waits"] and accesses["write_after"], launch
        assert not launch["hazards"] and not accesses["write_before"], launch
        if launch["name"] in ("gemv_kernel", "matmul_kernel"):  # the latter, its first tile
            assert "weight_ptr" in accesses["read_before"], launch
        if launch["name"] == "gemv_kernel":
            assert accesses["read_after"] == ["x_ptr"], launch
