"""Runners for native runtimes: llama.cpp, its fork ik_llama.cpp, and ONNX Runtime GenAI.

Each is measured if its package is installed: llama-cpp-python, ik-llama-cpp-python (with the
first, which writes its Q4_0), and onnxruntime-genai with onnx and onnx_ir.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from huggingface_hub.constants import HF_HUB_CACHE
from numpy.typing import NDArray

from benchmarks.baselines import DecodeRunner, Workload
from benchmarks.common import run_python
from nanogqa.commands import export

MAX_BATCH_TOKENS = 8192  # in one call to llama_decode


class BatchEntry(NamedTuple):
    token: int
    sequence_ids: list[int]  # the sequences that contain this token
    position: int


def write_ggufs(source: str, directory: Path) -> dict[str, Path]:
    """nanogqa's Q8_0 export, and llama.cpp's Q4_0 quantization of its bfloat16 export."""
    import llama_cpp

    for dtype in ("q8_0", "bfloat16"):
        if not (directory / dtype).exists():
            flags = {"init_from": source, "format": "gguf", "dtype": dtype}
            export.main(flags | {"out_dir": str(directory / dtype)})
    q4_path = directory / "q4_0.gguf"
    if not q4_path.exists():
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
        llama_cpp.llama_model_quantize(
            bytes(directory / "bfloat16/model.gguf"), bytes(q4_path), params
        )
    return {"Q8_0": directory / "q8_0/model.gguf", "Q4_0": q4_path}


class LlamaCpp:
    """A GGUF model in llama.cpp or ik_llama.cpp, which has an older version of the same C API."""

    def __init__(self, path: Path, flash_attention: bool, is_fork: bool = False) -> None:
        self.flash_attention = flash_attention
        self.is_fork = is_fork
        self.api = import_module("ik_llama_cpp._ctypes_api" if is_fork else "llama_cpp")
        self.api.llama_backend_init()
        params = self.api.llama_model_default_params()
        if is_fork:
            params.repack_tensors = True  # its fastest weight layout
            params.use_mmap = False
        else:
            import_module("llama_cpp._logger").set_verbose(False)
        self.model = self.api.llama_model_load_from_file(bytes(path), params)
        self.vocab_size = self.api.llama_vocab_n_tokens(self.api.llama_model_get_vocab(self.model))
        self.batch = self.api.llama_batch_init(MAX_BATCH_TOKENS, 0, 64)

    @contextmanager
    def open_context(self, token_count: int, batch_size: int, is_shared: bool) -> Iterator[None]:
        """An empty KV cache for `token_count` tokens over all sequences."""
        params = self.api.llama_context_default_params()
        params.n_threads = params.n_threads_batch = torch.get_num_threads()
        params.n_ctx = token_count
        params.n_batch = MAX_BATCH_TOKENS
        params.n_seq_max = batch_size
        if self.is_fork:
            params.flash_attn = self.flash_attention and batch_size == 1  # otherwise it aborts
        else:
            params.flash_attn_type = int(self.flash_attention)
            params.kv_unified = is_shared
        self.context = self.api.llama_init_from_model(self.model, params)
        try:
            yield
        finally:
            self.api.llama_free(self.context)

    def compute_logits(self, entries: list[BatchEntry], output_count: int) -> NDArray[np.float32]:
        """The logits (output_count, vocab_size) of the last `output_count` entries."""
        batch = self.batch
        first_output = len(entries) - output_count
        batch.n_tokens = len(entries)
        for i, entry in enumerate(entries):
            batch.token[i] = entry.token
            batch.pos[i] = entry.position
            batch.n_seq_id[i] = len(entry.sequence_ids)
            batch.logits[i] = i >= first_output
            for j, sequence_id in enumerate(entry.sequence_ids):
                batch.seq_id[i][j] = sequence_id
        if self.api.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        pointer = self.api.llama_get_logits_ith(self.context, first_output)
        return np.ctypeslib.as_array(pointer, (output_count, self.vocab_size))

    def run_workload(self, workload: Workload) -> Iterator[float | None]:
        with self.open_context(256, 1, False):
            self.compute_logits([BatchEntry(0, [0], 0)], 1)  # page in the weights
        batch_size = workload.batch_size
        sequence_ids = list(range(batch_size))
        prompt_groups = [sequence_ids] if workload.is_shared else [[i] for i in sequence_ids]
        prefill_tokens = len(prompt_groups) * workload.prompt_length
        token_count = prefill_tokens + batch_size * (workload.step_count + 1)
        with self.open_context(token_count, batch_size, workload.is_shared):
            start = time.perf_counter()
            tokens = []
            for group, prompt in zip(
                prompt_groups, workload.generate_prompts(self.vocab_size), strict=False
            ):
                entries = [BatchEntry(token, group, pos) for pos, token in enumerate(prompt)]
                tokens += [int(self.compute_logits(entries, 1).argmax())] * len(group)
            yield prefill_tokens / (time.perf_counter() - start)
            for pos in range(workload.prompt_length, workload.prompt_length + workload.step_count):
                entries = [BatchEntry(token, [i], pos) for i, token in enumerate(tokens)]
                tokens = self.compute_logits(entries, batch_size).argmax(-1).tolist()
                yield None


def build_llama_cpp_runner(path: Path, flash_attention: bool, is_fork: bool) -> DecodeRunner:
    return LlamaCpp(path, flash_attention, is_fork).run_workload


def build_onnx_runner(directory: Path, vocab_size: int) -> DecodeRunner:
    import onnxruntime_genai as og

    config = og.Config(str(directory))
    threads = f'{{"intra_op_num_threads": {torch.get_num_threads()}}}'
    config.overlay(f'{{"model": {{"decoder": {{"session_options": {threads}}}}}}}')
    model = og.Model(config)

    def run_workload(workload: Workload) -> Iterator[float | None]:
        params = og.GeneratorParams(model)
        length = workload.prompt_length + workload.step_count + 2
        params.set_search_options(
            batch_size=workload.batch_size, min_length=length, max_length=length
        )
        generator = og.Generator(model, params)
        start = time.perf_counter()
        generator.append_tokens(np.array(workload.generate_prompts(vocab_size), np.int32))
        generator.generate_next_token()
        yield workload.batch_size * workload.prompt_length / (time.perf_counter() - start)
        for _ in range(workload.step_count):
            generator.generate_next_token()
            yield None

    return run_workload


def select_runners(
    source: str, vocab_size: int, bits: int, names: tuple[str, ...], directory: Path
) -> dict[str, partial[DecodeRunner]]:
    """The runtimes in `names` that are installed. Their model files are kept in `directory`."""
    runners: dict[str, partial[DecodeRunner]] = {}
    for name, package in (("llama.cpp", "llama_cpp"), ("ik_llama.cpp", "ik_llama_cpp")):
        if name in names and find_spec(package):
            path = write_ggufs(source, directory)[f"Q{bits}_0"]
            for flash_attention in (False, True):
                label = f"{name} Q{bits}_0{' flash' if flash_attention else ''}"
                runners[label] = partial(
                    build_llama_cpp_runner, path, flash_attention, is_fork=name != "llama.cpp"
                )
    if "onnxruntime" in names and find_spec("onnxruntime_genai"):
        model_directory = directory / f"onnx-int{bits}"
        if not model_directory.exists():
            flags = ["-m", source, "-o", str(model_directory), "-p", f"int{bits}", "-e", "cpu"]
            flags += ["-c", HF_HUB_CACHE, "--extra_options", "hf_token=false"]
            flags += ["accuracy_level=4"]  # int8 matrix products
            run_python("-m", "onnxruntime_genai.models.builder", *flags)
        runners[f"onnxruntime int{bits}"] = partial(build_onnx_runner, model_directory, vocab_size)
    return runners
