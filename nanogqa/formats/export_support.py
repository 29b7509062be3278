"""Which export formats can represent a model. No check here reads a weight."""

from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Literal

from nanogqa.formats import families, gguf, gguf_vocabulary, rope_scaling
from nanogqa.formats.architecture import Probe
from nanogqa.formats.checkpoint import HFMetadata
from nanogqa.formats.reference import get_weight_shapes
from nanogqa.formats.sources import build_uninitialized_model
from nanogqa.model import GPT, GPTConfig
from nanogqa.tokenizer import Spec, Tokenizer
from nanogqa.tokenizer.hf_export import build_pipeline

type ExportFormat = Literal["hf", "gguf"]
EXPORT_FORMATS: tuple[ExportFormat, ...] = ("hf", "gguf")


def select_hf_family(config: GPTConfig, tokenizer: Tokenizer, origin: HFMetadata | None) -> str:
    """The family that the model was imported as, unless AutoTokenizer would then change its ids."""
    steps = gguf_vocabulary.describe_pipeline(build_pipeline(tokenizer))
    has_qwen_tokenizer = gguf_vocabulary.PRE_TOKENIZERS.get(steps) == "qwen2"
    family = origin.config["model_type"] if origin else None
    if family and (family != "qwen2" or has_qwen_tokenizer):
        return family
    family = families.select_family(config, has_qwen_tokenizer)
    if family == "mistral" and config.qkv_bias:
        raise ValueError(
            f"transformers has no family for qkv_bias=True with this tokenizer unless "
            f"n_head={config.n_head} divides n_embd={config.n_embd}. Use --format=gguf."
        )
    return family


def find_architecture_difference(config: GPTConfig) -> str | None:
    """Describe how the current model.py differs from the stock one, if it does for `config`."""
    model = build_uninitialized_model(GPT, config)
    stock_cache_shape = (2, 1, config.n_kv_head, 1, config.head_dim)
    for index, shape in enumerate(model.get_layer_cache_shapes(1, 1)):
        if shape is None:
            return f"layer {index} has no KV cache"
        if shape != stock_cache_shape:
            return (
                f"layer {index} has cache_entry_shape={shape[::2]}, "
                f"expected {stock_cache_shape[::2]}"
            )
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    stock_shapes = get_weight_shapes(config)
    for name in shapes | stock_shapes:
        if name not in shapes or name not in stock_shapes:
            return f"it {'adds' if name in shapes else 'removes'} the weight {name}"
        if shapes[name] != stock_shapes[name]:
            return f"{name} has shape {shapes[name]}, expected {stock_shapes[name]}"
    probe = Probe(config)
    if probe.is_stock:
        return None
    if not probe.has_stock_attention:
        return "its attention computes another function"
    return "a module other than attention computes another function"


def require_stock_architecture(config: GPTConfig, edits: Collection[str]) -> None:
    if edits:
        raise ValueError(
            f"this checkpoint was trained with edits to {', '.join(edits)}. If they change "
            "no result, save it again with train.py --init_from=SOURCE --max_iters=0."
        )
    difference = find_architecture_difference(config)
    if difference:
        raise ValueError(
            f"model.py differs from the stock architectures: {difference}. "
            "An export would be another model. See docs/architecture.md."
        )


def require_representable_config(config: GPTConfig, as_gguf: bool) -> None:
    """Every field that affects the logits must survive a round trip through config.json."""
    expected = replace(config, dropout=0.0, block_size=rope_scaling.get_context_length(config))
    if config.arch == "gpt2":
        if config.n_kv_head < config.n_head and not as_gguf:
            raise ValueError(
                "transformers' GPT-2 has no grouped heads. llama.cpp's has: use --format=gguf."
            )
        expected = replace(expected, n_kv_head=0, bias=True, qkv_bias=False)  # zeros if missing
    family = families.select_family(config)
    restored = families.from_hf_config("the export", families.to_hf_config(expected, {}, family))
    unused_keys = ("rope_theta", "rope_scaling") if config.arch == "gpt2" else ("gelu",)
    for key, value in asdict(expected).items():
        if key not in unused_keys and value != getattr(restored, key):
            raise ValueError(f"the {family} family has no {key}={getattr(config, key)}")


def require_exportable(
    config: GPTConfig,
    tokenizer: Tokenizer,
    origin: HFMetadata | None,
    edits: Collection[str],
    as_gguf: bool,
) -> None:
    """Raise a ValueError that names the first reason why the format cannot represent the model."""
    require_stock_architecture(config, edits)
    require_representable_config(config, as_gguf)
    if as_gguf:
        gguf.require_supported_rope(config)
        gguf_vocabulary.require_supported_tokenizer(tokenizer)
    else:
        select_hf_family(config, tokenizer, origin)


def get_export_unsupported_reasons(
    config: GPTConfig,
    tokenizer_spec: Spec,
    origin: HFMetadata | None = None,
    edits: Collection[str] = (),
) -> dict[ExportFormat, str | None]:
    """For each format, the error that an export would raise, or None if it takes the model.

    `origin` and `edits` are the Checkpoint's fields of those names.
    """
    tokenizer = Tokenizer(tokenizer_spec)
    reasons: dict[ExportFormat, str | None] = dict.fromkeys(EXPORT_FORMATS)
    for export_format in EXPORT_FORMATS:
        try:
            require_exportable(config, tokenizer, origin, edits, as_gguf=export_format == "gguf")
        except ValueError as error:
            reasons[export_format] = str(error)
    return reasons
