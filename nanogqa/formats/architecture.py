"""The architecture check: what the current model.py computes for a config, judged by behavior.

A probe has two narrow float32 models with all of a config's layers and flags, and with weights
that depend only on their names. One has the config's head counts, and the other its head_dim.
Their logits for a few tokens are the config's *signature*, which a checkpoint stores. Engines and
export compare the probe with `reference.py`.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor

from nanogqa.formats.reference import ReferenceModel, get_weight_shapes
from nanogqa.model import GPT, Block, GPTConfig, KVCache, LayerCache
from nanogqa.utils.files import JSONObject

# Checkpoints store signatures, so a change to the probe's shape, weights or tokens needs a new key.
PROBE_HEAD_DIM = 8
PROBE_VOCAB_SIZE = 32
PROBE_TOKEN_COUNT = 12
PROBE_SHORT_CONTEXT = 4  # so that a few tokens reach LongRoPE's long factors
MAX_CACHE_LENGTH = 8192  # a sliding window that acts only with a cache is detected below this
MAX_CONSISTENCY_LENGTH = 2048
MAX_SINGLE_HEAD_LENGTH = 1024  # bounds the size of that model's RoPE table
TOLERANCE = 2e-3  # of the relative error, for rounding on other machines and PyTorch versions
# What an edited model raises for arguments or sizes that only the stock one accepts.
EDIT_ERRORS = AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError


@cache
def get_generator() -> np.random.RandomState:
    return np.random.RandomState()  # creating one takes far longer than seeding it


def generate_values(name: str, shape: Sequence[int]) -> Tensor:
    """Uniform values of variance 1. NumPy keeps RandomState's stream fixed across versions."""
    generator = get_generator()
    generator.seed(zlib.crc32(name.encode()))
    return torch.tensor(generator.uniform(-(3**0.5), 3**0.5, tuple(shape)), dtype=torch.float32)


def generate_weight(name: str, shape: Sequence[int]) -> Tensor:
    """Small embeddings expose norm_eps, and large scores and logits expose soft caps."""
    values = generate_values(name, shape)
    if name in ("wte.weight", "wpe.weight", "lm_head.weight"):
        return 0.01 * values
    if name == "ln_f.weight":
        return 1000 * shape[0] ** -0.5 * (1 + 0.3 * values)
    if len(shape) > 1:
        return 1.5 * shape[-1] ** -0.5 * values
    return 0.3 * values + (1 if name.endswith(".weight") else 0)


def generate_weights(config: GPTConfig, shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
    weights = {name: generate_weight(name, shape) for name, shape in shapes.items()}
    if config.tie_embeddings:
        weights["lm_head.weight"] = weights["wte.weight"]
    return weights


def build_probe_rope_scaling(config: GPTConfig, head_dim: int) -> JSONObject | None:
    """LongRoPE has two factors for each rotary pair. The probe takes evenly spaced ones."""
    scaling = config.rope_scaling
    if not scaling or scaling.get("rope_type") != "longrope":
        return scaling
    pairs = [index * config.head_dim // head_dim for index in range(head_dim // 2)]
    factors = {key: [scaling[key][i] for i in pairs] for key in ("short_factor", "long_factor")}
    return scaling | factors | {"original_max_position_embeddings": PROBE_SHORT_CONTEXT}


def build_probe_config(config: GPTConfig, head_dim: int = PROBE_HEAD_DIM) -> GPTConfig:
    return replace(
        config,
        vocab_size=PROBE_VOCAB_SIZE,
        n_embd=config.n_head * head_dim,
        head_dim=head_dim,
        n_hidden=16,
        rope_scaling=build_probe_rope_scaling(config, head_dim),
    )


def build_single_head_config(config: GPTConfig) -> GPTConfig:
    """Shows an edit that a small head hides, such as RoPE on only the first 32 dimensions."""
    block_size = min(config.block_size, MAX_SINGLE_HEAD_LENGTH)
    config = replace(config, n_head=1, n_kv_head=1, block_size=block_size)
    return replace(build_probe_config(config, config.head_dim), rope_scaling=config.rope_scaling)


def get_probe_inputs(config: GPTConfig) -> tuple[Tensor, Tensor]:
    """Tokens (T,) and their positions, which grow geometrically from 0 to block_size - 1."""
    exponents = [index / (PROBE_TOKEN_COUNT - 1) for index in range(PROBE_TOKEN_COUNT)]
    pos = torch.tensor(sorted({round(config.block_size**exponent) - 1 for exponent in exponents}))
    return (7 * torch.arange(len(pos)) + 1) % PROBE_VOCAB_SIZE, pos


def is_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).norm() <= TOLERANCE * expected.norm())


@contextmanager
def isolate_probe() -> Iterator[None]:
    """Run on the CPU in float32, whatever the caller's modes, and leave its random state alone."""
    with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False), torch.no_grad():
        torch.default_generator.manual_seed(0)
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(default_dtype)


def run_check(check: Callable[[], bool]) -> bool:
    """An edited model may not accept the stock one's arguments, which also fails the check."""
    try:
        with isolate_probe():
            return check()
    except EDIT_ERRORS:
        return False


def compute_stock_signature(config: GPTConfig) -> Tensor:
    """The signature under the stock model.py, whatever model.py is now."""
    logits = []
    with isolate_probe():
        for probe_config in (build_probe_config(config), build_single_head_config(config)):
            weights = generate_weights(probe_config, get_weight_shapes(probe_config))
            reference = ReferenceModel(probe_config, weights)
            logits.append(reference.compute_logits(*get_probe_inputs(probe_config), cache=None))
    return torch.cat(logits)


class ProbeModel:
    """A model from the current model.py, and its comparisons. Use it within `isolate_probe`."""

    def __init__(self, config: GPTConfig) -> None:
        self.config = config
        self.model = GPT(config).eval()
        state = self.model.state_dict()
        shapes = {
            name: tensor.shape for name, tensor in state.items() if tensor.is_floating_point()
        }
        self.weights = generate_weights(config, shapes)
        self.model.load_state_dict(self.weights, strict=False)
        idx, pos = get_probe_inputs(config)
        self.logits: Tensor = self.model(idx[None], pos=pos[None])[0]

    @cached_property
    def filled_cache(self) -> tuple[Tensor, Tensor]:
        """Random contents (2, h, S, d) for a stock cache, and two positions at its end."""
        length = min(self.config.block_size, MAX_CACHE_LENGTH)
        values = torch.rand(2, self.config.n_head, length, self.config.head_dim)
        return 8 * values - 4, torch.arange(length)[-2:]

    def matches_reference(self) -> bool:
        shapes = {name: tuple(weight.shape) for name, weight in self.weights.items()}
        if shapes != get_weight_shapes(self.config):
            return False
        reference = ReferenceModel(self.config, self.weights)
        idx, pos = get_probe_inputs(self.config)
        if not is_close(self.logits, reference.compute_logits(idx, pos, None)):
            return False
        data, pos = self.filled_cache
        data = data[:, : self.config.n_kv_head]
        idx = idx[: len(pos)]
        cache = KVCache([LayerCache(data[:, None].clone())] * self.config.n_layer)
        logits = self.model(idx[None], cache=cache, pos=pos[None])[0]
        return is_close(logits, reference.compute_logits(idx, pos, data.clone()))

    def matches_reference_attention(self) -> bool:
        def compare_layer(block: Block, pos: Tensor, data: Tensor | None) -> bool:
            config = block.attn.config
            x = generate_values("x", (len(pos), config.n_embd))
            rope_table = self.model.get_rope_table(len(pos))
            rope = None if rope_table is None else rope_table[pos][None]
            data = None if data is None else data[:, : config.n_kv_head]
            cache = None if data is None else LayerCache(data[:, None])
            y = block.attn(x[None], rope, pos[None], cache)[0]
            reference = ReferenceModel(config, self.weights)
            name = f"h.{block.layer_index}.attn"
            return is_close(y, reference.compute_attention(name, x, pos, data))

        data, last_pos = self.filled_cache
        _, spread_pos = get_probe_inputs(self.config)
        return all(
            compare_layer(block, spread_pos, None) and compare_layer(block, last_pos, data)
            for block in cast(Sequence[Block], self.model.h)
        )

    def matches_uncached_pass(self, batch_size: int, max_length: int) -> bool:
        """Whether a prefill and two decode steps give the logits of a pass without a cache."""
        length = min(self.config.block_size, max_length)
        if self.config.short_context >= length - 2:  # no step may switch LongRoPE's factors
            length = min(length, self.config.short_context)
        idx = torch.randint(PROBE_VOCAB_SIZE, (batch_size, length))
        cache = self.model.new_cache(batch_size, length)
        logits = [
            self.model(idx[:, pos], cache=cache.view(slice(None), int(pos[-1]) + 1), pos=pos[None])
            for pos in torch.arange(length).tensor_split([-2, -1])
            if len(pos)
        ]
        cached = torch.cat(logits, dim=1)
        expected = self.model(idx)
        return is_close(cached, expected) and is_close(cached[:, -2:], expected[:, -2:])


class Probe:
    def __init__(self, config: GPTConfig) -> None:
        with isolate_probe():
            try:
                self.all_heads = ProbeModel(build_probe_config(config))
            except EDIT_ERRORS:  # an edit may add sizes that must fit in head_dim
                self.all_heads = ProbeModel(build_probe_config(config, config.head_dim))
            self.parts = [self.all_heads]
            with suppress(*EDIT_ERRORS):  # an edit may need several heads
                self.parts.append(ProbeModel(build_single_head_config(config)))
        self.config = self.all_heads.config
        self.model = self.all_heads.model
        # A mask can leave a query without keys at the probe's positions, and NaN equals nothing.
        self.signature = torch.cat([part.logits for part in self.parts]).nan_to_num()

    @cached_property
    def has_consistent_short_cache(self) -> bool:
        return run_check(lambda: self.all_heads.matches_uncached_pass(2, PROBE_TOKEN_COUNT))

    @cached_property
    def is_stock(self) -> bool:
        """Whether the whole model computes the reference, with and without a cache."""
        matches = run_check(lambda: all(part.matches_reference() for part in self.parts))
        return matches and self.has_consistent_short_cache

    @cached_property
    def has_stock_attention(self) -> bool:
        """Whether each attention layer computes the reference, for its own head counts."""
        return run_check(lambda: all(part.matches_reference_attention() for part in self.parts))

    @property
    def has_uniform_stock_attention(self) -> bool:
        """Whether each attention layer computes the reference, for the model's head counts."""
        blocks = cast(Sequence[Block], self.model.h)
        return self.has_stock_attention and all(b.attn.config == self.config for b in blocks)

    def is_cache_consistent(self) -> bool:
        """Whether decoding gives the logits of a pass without a cache."""
        if self.is_stock:  # which spares the long pass
            return True
        return self.has_consistent_short_cache and run_check(
            lambda: self.all_heads.matches_uncached_pass(1, MAX_CONSISTENCY_LENGTH)
        )

    def modifies_saved_activations(self) -> bool:
        """Whether an in-place operation, such as `x += ...`, breaks the backward pass."""
        idx, _ = get_probe_inputs(self.config)
        try:
            with isolate_probe(), torch.enable_grad():
                self.model(idx[None], idx[None]).backward()
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            return True
        return False
