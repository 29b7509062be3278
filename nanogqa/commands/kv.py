"""The `kv` command: parameters, KV cache size and read time for each possible n_kv_head."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Literal, cast

import torch

from nanogqa.commands import kv_shapes
from nanogqa.commands.kv_shapes import PUBLISHED
from nanogqa.configurator import Settings, format_suggestion
from nanogqa.formats.sources import build_uninitialized_model, find_checkpoint_file, load_checkpoint
from nanogqa.inference.cache import get_slot_size
from nanogqa.model import GPT, Block, GPTConfig, get_divisors
from nanogqa.utils.console import format_bytes, format_markdown_table
from nanogqa.utils.files import JSONObject
from nanogqa.utils.sizes import (
    count_attention_parameters,
    count_matrix_parameters,
    count_parameters,
)


@dataclass
class KVConfig:
    """KV cache size for each n_kv_head: kv --model=llama-3-70b --context=32k --batch=8"""

    model: str | None = None  # a published name, a run, a checkpoint, a hub id or its directory
    context: int = 4096  # tokens in each sequence; 32k is 32,768
    batch: int = 1  # the batch size, in sequences
    n_kv_head: int | None = None  # the row to mark and to report; auto: the model's own
    dtype: Literal["float32", "bfloat16", "float16", "int8"] = "float16"  # of weights and cache
    weights: Literal["float", "int8", "int4"] = "float"  # as in sample.py; float: dtype
    cache: Literal["float32", "bfloat16", "float16", "int8"] | None = None  # auto: dtype
    gpus: int = 1  # the tensor-parallel degree
    memory_gb: float = 80.0  # each device's memory, in units of 1e9 bytes
    bandwidth_gbs: float = 2000.0  # the device's memory bandwidth, in 1e9 bytes/sec
    json: bool = False  # print one JSON object and nothing else
    n_layer: int | None = None  # the shape, instead of --model or to override it
    n_head: int | None = None  # likewise
    n_embd: int | None = None  # likewise
    head_dim: int | None = None  # auto: n_embd / n_head
    n_hidden: int | None = None  # the MLP's width, for the weights' size
    vocab_size: int | None = None  # for the weights' size

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            if value == 0 and key != "json":
                raise ValueError(f"{key} must be above 0")
        if (self.n_head or 0) > 2**16:
            raise ValueError("n_head must be at most 65,536")


SETTINGS = (KVConfig,)
SHAPE_FLAGS = ("n_layer", "n_head", "n_embd", "head_dim", "n_hidden", "vocab_size")
REPORTED_FIELDS = ("n_layer", "n_head", "head_dim", "n_embd")
QUANTIZED_WEIGHT_BYTES = {"int8": 8.5 / 8, "int4": 4.5 / 8}  # per weight, including scales


@dataclass
class ModelSize:
    attention_parameters: int  # over all layers
    other_parameters: float
    cache_entry_shapes: list[tuple[int, int, int]]  # (tensors, heads, size) for each caching layer


def compute_stock_size(config: GPTConfig) -> ModelSize:
    attention_parameters = config.n_layer * count_attention_parameters(config)
    entry_shapes = [(2, config.n_kv_head, config.head_dim)] * config.n_layer
    return ModelSize(
        attention_parameters, count_parameters(config) - attention_parameters, entry_shapes
    )


def compute_mha_size(config: GPTConfig, other_parameters: float) -> ModelSize:
    """The formula with n_head heads. It builds no GPTConfig, since an edit may set n_kv_head."""
    layer_parameters = 4 * config.n_embd * config.n_head * config.head_dim
    entry_shapes = [(2, config.n_head, config.head_dim)] * config.n_layer
    return ModelSize(config.n_layer * layer_parameters, other_parameters, entry_shapes)


def measure_model_size(config: GPTConfig) -> ModelSize:
    """From the modules that model.py builds and the cache that they allocate, so edits count."""
    model = build_uninitialized_model(GPT, config)
    attention_parameters = sum(
        count_matrix_parameters(cast(Block, block).attn) for block in model.h
    )
    shapes = [layer.data.shape for layer in model.new_cache(1, 1).layers if layer]
    entry_shapes = [(tensors, heads, size) for tensors, _, heads, _, size in shapes]
    return ModelSize(
        attention_parameters, count_matrix_parameters(model) - attention_parameters, entry_shapes
    )


def resolve_model(config: KVConfig) -> tuple[GPTConfig, Callable[[GPTConfig], ModelSize]]:
    """The shape that the flags select, and the function that sizes it for any n_kv_head."""
    overrides = {key: getattr(config, key) for key in SHAPE_FLAGS if getattr(config, key)}
    if not config.model:
        if not {"n_layer", "n_head", "n_embd"} <= overrides.keys():
            raise ValueError(
                f"give --n_layer, --n_head and --n_embd, or a --model: {', '.join(PUBLISHED)}"
            )
        return GPTConfig(**overrides), compute_stock_size
    name = config.model.lower()
    if name in PUBLISHED:
        shape = kv_shapes.get_published_shape(name)
        model_config = GPTConfig(**shape | overrides)
        scale = count_parameters(model_config) / count_parameters(GPTConfig(**shape))
        parameter_count = scale * kv_shapes.parse_parameter_count(name)
        other_parameters = parameter_count - compute_stock_size(model_config).attention_parameters

        def compute_published_size(variant: GPTConfig) -> ModelSize:
            return replace(compute_stock_size(variant), other_parameters=other_parameters)

        return model_config, compute_published_size
    try:
        file = find_checkpoint_file(config.model)
    except ValueError as error:
        suggestion = format_suggestion(name, PUBLISHED)
        raise ValueError(f"{error}, or a published model.{suggestion}") from error
    if file:
        return GPTConfig(**asdict(load_checkpoint(file).config) | overrides), measure_model_size
    return GPTConfig(**kv_shapes.read_hub_shape(config.model) | overrides), compute_stock_size


def count_kv_heads_per_gpu(n_head: int, n_kv_head: int, gpu_count: int) -> int:
    """The most K/V heads that one GPU's query heads read. GPUs that share a head replicate it."""
    queries_per_gpu = n_head // gpu_count
    return max(
        ((first + queries_per_gpu) * n_kv_head - 1) // n_head - first * n_kv_head // n_head + 1
        for first in range(0, n_head, queries_per_gpu)
    )


def build_row(config: KVConfig, model_config: GPTConfig, size: ModelSize) -> JSONObject:
    cache_dtype = getattr(torch, config.cache or config.dtype)
    token_bytes = 0
    token_bytes_per_gpu = 0
    for shape in set(size.cache_entry_shapes):
        tensor_count, head_count, head_size = shape
        slot_count = size.cache_entry_shapes.count(shape) * tensor_count
        head_bytes = slot_count * get_slot_size(head_size, cache_dtype) * cache_dtype.itemsize
        token_bytes += head_bytes * head_count
        token_bytes_per_gpu += head_bytes * count_kv_heads_per_gpu(
            model_config.n_head, head_count, config.gpus
        )
    sequence_bytes_per_gpu = token_bytes_per_gpu * config.context
    bytes_per_weight = QUANTIZED_WEIGHT_BYTES.get(
        config.weights, getattr(torch, config.dtype).itemsize
    )
    weight_bytes = bytes_per_weight * (size.attention_parameters + size.other_parameters)
    free_bytes = config.memory_gb * 1e9 - weight_bytes / config.gpus
    layer_parameters = size.attention_parameters // model_config.n_layer
    return {
        "n_kv_head": model_config.n_kv_head,
        "attention_parameters_per_layer": layer_parameters,
        "projection_flops_per_token_per_layer": 2 * layer_parameters,
        "kv_bytes_per_token": token_bytes,
        "kv_cache_bytes": token_bytes * config.context * config.batch,
        "kv_cache_bytes_per_gpu": sequence_bytes_per_gpu * config.batch,
        "approximate_weight_bytes": int(weight_bytes),
        "sequences_that_fit": max(0, int(free_bytes // sequence_bytes_per_gpu)),
        "cache_read_s": sequence_bytes_per_gpu * config.batch / (config.bandwidth_gbs * 1e9),
    }


def get_step_bytes(row: JSONObject, gpu_count: int) -> float:
    """The bytes that one GPU reads in a decode step."""
    return row["approximate_weight_bytes"] / gpu_count + row["kv_cache_bytes_per_gpu"]


def build_report(config: KVConfig) -> JSONObject:
    """The output of --json. The MHA baseline has stock attention, even if model.py is edited."""
    model_config, get_size = resolve_model(config)
    selected = replace(model_config, n_kv_head=config.n_kv_head or model_config.n_kv_head)
    n_head = model_config.n_head
    if n_head % config.gpus:
        choices = ", ".join(map(str, get_divisors(n_head)))
        raise ValueError(f"gpus={config.gpus} must divide the {n_head} query heads: {choices}")
    selected_size = get_size(selected)
    mha_size = compute_mha_size(model_config, selected_size.other_parameters)
    mha_row = build_row(config, model_config, mha_size)
    rows = {}
    for n_kv_head in reversed(get_divisors(n_head)):
        try:
            variant = replace(model_config, n_kv_head=n_kv_head)
            size = get_size(variant)
        except ValueError:  # an edited model.py may reject some head counts
            continue
        row = build_row(config, variant, size)
        row["speedup_ceiling"] = get_step_bytes(mha_row, config.gpus) / get_step_bytes(
            row, config.gpus
        )
        rows[variant.n_kv_head] = row
    shape = {key: getattr(selected, key) for key in REPORTED_FIELDS}
    summary = {"mha_kv_cache_bytes": mha_row["kv_cache_bytes"], "rows": list(rows.values())}
    return shape | rows[selected.n_kv_head] | summary


def format_memory_shortage(config: KVConfig, report: JSONObject) -> str:
    weight_gb = report["approximate_weight_bytes"] / 1e9 / config.gpus
    sequence_gb = report["kv_cache_bytes_per_gpu"] / 1e9 / config.batch
    remedy = "Lower --context or --weights."
    for gpu_count in get_divisors(report["n_head"]):
        if gpu_count <= config.gpus:
            continue
        if build_report(replace(config, gpus=gpu_count))["sequences_that_fit"] >= config.batch:
            remedy = f"This batch fits with --gpus={gpu_count}."
            break
    return (
        f"No sequence fits with {report['n_kv_head']} K/V heads: a device has "
        f"{config.memory_gb:g} GB, its weights take {weight_gb:,.1f} GB and one sequence "
        f"{sequence_gb:,.1f} GB. {remedy}"
    )


def format_table(config: KVConfig, report: JSONObject) -> str:
    table = []
    for row in report["rows"]:
        marker = "> " if row["n_kv_head"] == report["n_kv_head"] else ""
        cells = {
            "K/V heads": f"{marker}{row['n_kv_head']}",
            "Params/layer": f"{row['attention_parameters_per_layer']:,}",
            "FLOPs/layer": f"{row['projection_flops_per_token_per_layer']:,}",
            "Cache/token": format_bytes(row["kv_bytes_per_token"]),
            "Cache": format_bytes(row["kv_cache_bytes"]),
            "Cache/GPU": format_bytes(row["kv_cache_bytes_per_gpu"]),
            "Fit": f"{row['sequences_that_fit']:,}",
            "Read": f"{row['cache_read_s'] * 1e3:.4g} ms",
            "Ceiling": f"{row['speedup_ceiling']:.2f}x",
        }
        if config.gpus == 1:
            del cells["Cache/GPU"]
        table.append(cells)
    return format_markdown_table(table)


def main(overrides: Settings) -> None:
    config = KVConfig(**overrides)
    report = build_report(config)
    if config.json:
        print(json.dumps(report))
        return
    weight_format = config.dtype if config.weights == "float" else config.weights
    print(
        f"{config.model or 'This shape'}: {report['n_layer']} layers, {report['n_head']} query "
        f"heads of size {report['head_dim']}, about "
        f"{report['approximate_weight_bytes'] / 1e9:,.2f} GB of {weight_format} weights. "
        f"{config.batch:,} x {config.context:,} tokens, cached in {config.cache or config.dtype}.\n"
    )
    print(format_table(config, report), end="\n\n")
    mha_bytes = report["mha_kv_cache_bytes"]
    if report["rows"][0]["kv_cache_bytes"] != mha_bytes:
        print(f"model.py is edited. MHA's cache would be {format_bytes(mha_bytes)}.", end="\n\n")
    if not report["sequences_that_fit"]:
        print(format_memory_shortage(config, report), end="\n\n")
    if config.gpus > 1:
        print(f"Below {config.gpus} K/V heads, GPUs replicate heads, so Cache/GPU stops shrinking.")
    print(
        "Params, FLOPs: one layer's attention projections, for one token. Cache: all layers.\n"
        f"Fit: the batch size that fits with the weights in {config.gpus} x "
        f"{config.memory_gb:g} GB.\n"
        f"Read: the time to read the KV cache in one decode step, at {config.bandwidth_gbs:g} "
        "GB/s.\n"
        "Ceiling: the decode speedup over MHA if memory bandwidth is the only limit.\n"
        "GB = 1e9, GiB = 2^30."
    )
