"""Decoding on a CUDA GPU."""

import os

# The kernels' inner loops are fused multiply-adds, which Triton 3.10 will stop forming by default.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
