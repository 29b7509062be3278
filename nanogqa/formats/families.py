"""Hugging Face's model families: config.json and the weights' names, in both directions."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from nanogqa.formats import rope_scaling
from nanogqa.model import GPTConfig
from nanogqa.utils.files import JSONObject

# A module of GPT -> the transformers modules that are concatenated into it. {} is the layer index.
LLAMA_MODULES = {
    "wte": ["model.embed_tokens"],
    "h.{}.ln_1": ["model.layers.{}.input_layernorm"],
    "h.{}.attn.c_attn": [f"model.layers.{{}}.self_attn.{x}_proj" for x in "qkv"],
    "h.{}.attn.c_proj": ["model.layers.{}.self_attn.o_proj"],
    "h.{}.ln_2": ["model.layers.{}.post_attention_layernorm"],
    "h.{}.mlp.c_fc": ["model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"],
    "h.{}.mlp.c_proj": ["model.layers.{}.mlp.down_proj"],
    "ln_f": ["model.norm"],
}
QWEN3_MODULES = LLAMA_MODULES | {
    "h.{}.attn.q_norm": ["model.layers.{}.self_attn.q_norm"],
    "h.{}.attn.k_norm": ["model.layers.{}.self_attn.k_norm"],
}
PHI3_MODULES = LLAMA_MODULES | {
    "h.{}.attn.c_attn": ["model.layers.{}.self_attn.qkv_proj"],
    "h.{}.mlp.c_fc": ["model.layers.{}.mlp.gate_up_proj"],
}
GPT2_MODULES = {name: [f"transformer.{name}"] for name in (*LLAMA_MODULES, "wpe")}

# A field of GPTConfig -> its key in config.json.
LLAMA_KEYS = {
    "vocab_size": "vocab_size",
    "block_size": "max_position_embeddings",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_kv_head": "num_key_value_heads",
    "n_embd": "hidden_size",
    "head_dim": "head_dim",
    "n_hidden": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
GPT2_KEYS = {
    "vocab_size": "vocab_size",
    "block_size": "n_positions",
    "n_layer": "n_layer",
    "n_head": "n_head",
    "n_embd": "n_embd",
    "n_hidden": "n_inner",
    "norm_eps": "layer_norm_epsilon",
    "tie_embeddings": "tie_word_embeddings",
}


@dataclass(frozen=True)
class Family:
    model_class: str  # in transformers
    modules: dict[str, list[str]]
    keys: dict[str, str]
    defaults: JSONObject  # transformers' values for omitted keys, by GPTConfig field
    eos: int | None = None  # the default eos_token_id
    window: int | None = None  # the default sliding_window
    extras: JSONObject = field(default_factory=dict)  # GPTConfig fields that the family implies


BASE_DEFAULTS = dict(
    vocab_size=32000, block_size=2048, n_layer=32, n_head=32, n_embd=4096, n_hidden=11008
)
BASE_DEFAULTS |= dict(tie_embeddings=False)
LLAMA_DEFAULTS = BASE_DEFAULTS | {"norm_eps": 1e-6}
MISTRAL_DEFAULTS = LLAMA_DEFAULTS | dict(block_size=131072, n_kv_head=8, n_hidden=14336)
QWEN_DEFAULTS = LLAMA_DEFAULTS | dict(
    vocab_size=151936, block_size=32768, n_kv_head=32, n_hidden=22016
)
PHI3_DEFAULTS = BASE_DEFAULTS | dict(vocab_size=32064, block_size=4096, n_embd=3072, n_hidden=8192)
FAMILIES = {
    "llama": Family("LlamaForCausalLM", LLAMA_MODULES, LLAMA_KEYS, LLAMA_DEFAULTS, eos=2),
    "mistral": Family(
        "MistralForCausalLM", LLAMA_MODULES, LLAMA_KEYS, MISTRAL_DEFAULTS, eos=2, window=4096
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        LLAMA_MODULES,
        LLAMA_KEYS,
        QWEN_DEFAULTS,
        window=4096,
        extras={"qkv_bias": True},
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        QWEN3_MODULES,
        LLAMA_KEYS,
        QWEN_DEFAULTS | {"head_dim": 128},
        window=4096,
        extras={"qk_norm": True},
    ),
    "phi3": Family("Phi3ForCausalLM", PHI3_MODULES, LLAMA_KEYS, PHI3_DEFAULTS, eos=32000),
    "gpt2": Family(  # its defaults are GPTConfig's
        "GPT2LMHeadModel",
        GPT2_MODULES,
        GPT2_KEYS,
        {},
        eos=50256,
        extras={"arch": "gpt2", "bias": True},
    ),
}

GELU_APPROXIMATIONS: dict[str, Literal["none", "tanh"]] = {
    "gelu": "none",
    "gelu_pytorch_tanh": "tanh",
    "gelu_fast": "tanh",
    "gelu_new": "tanh",
}
# Every other config.json key that changes the logits, and its supported values.
SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "model_type": tuple(FAMILIES),
    "hidden_act": ("silu", "swish"),
    "activation_function": tuple(GELU_APPROXIMATIONS),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_type": tuple(rope_scaling.ROPE_KEYS),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1.0,),
    "is_causal": (True,),
    "attention_chunk_size": (),
    "quantization_config": (),
    "auto_map": (),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}
GPT2_ALIASES = {  # transformers accepts these as aliases of GPT-2's keys
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def select_family(config: GPTConfig, has_qwen_tokenizer: bool = True) -> str:
    """The simplest family that transformers loads with this model's features and tokenizer."""
    if config.arch == "gpt2":
        return "gpt2"
    if config.qk_norm:
        return "qwen3"
    # For qwen2, AutoTokenizer ignores tokenizer_class and applies Qwen's own pipeline.
    if config.qkv_bias and has_qwen_tokenizer:
        return "qwen2"
    # LlamaConfig rejects this shape even with a head_dim. Mistral has the same blocks.
    return "mistral" if config.n_embd % config.n_head else "llama"


def get_biased_modules(config: GPTConfig, family: str) -> list[str]:
    """The modules that have a bias in this family. One that the model lacks is zero."""
    if family == "gpt2":
        return [module for module in GPT2_MODULES if module not in ("wte", "wpe")]
    if not config.qkv_bias:
        return []
    if family == "llama":  # attention_bias=True
        return ["h.{}.attn.c_attn", "h.{}.attn.c_proj"]
    return ["h.{}.attn.c_attn"]


def iter_weight_names(config: GPTConfig, family: str) -> Iterator[tuple[str, list[str], bool]]:
    """Yield each weight's name, its parts' names in transformers, and whether it is transposed."""
    biased_modules = get_biased_modules(config, family)
    for module, hf_modules in FAMILIES[family].modules.items():
        for layer in range(config.n_layer if "{}" in module else 1):
            name = module.format(layer)
            parts = [part.format(layer) for part in hf_modules]
            is_transposed = family == "gpt2" and ".c_" in name
            yield f"{name}.weight", [f"{part}.weight" for part in parts], is_transposed
            if module in biased_modules:
                yield f"{name}.bias", [f"{part}.bias" for part in parts], False
    if not config.tie_embeddings:
        yield "lm_head.weight", ["lm_head.weight"], False


def get_sliding_window(hf_config: JSONObject) -> int | None:
    model_type = hf_config["model_type"]
    if model_type.startswith("qwen") and not hf_config.get("use_sliding_window"):
        return None
    return hf_config.get("sliding_window", FAMILIES[model_type].window)


def flatten_config(hf_config: JSONObject) -> JSONObject:
    """A copy of config.json with the RoPE settings at the top level, and aliases resolved."""
    values = {"model_type": "none"} | hf_config | rope_scaling.get_hf_rope_parameters(hf_config)
    if values["model_type"] == "phi3":
        values.pop("auto_map", None)  # it names custom code that is now part of transformers
    if values["model_type"] == "gpt2":
        values |= {key: values[alias] for alias, key in GPT2_ALIASES.items() if alias in values}
    return values


def require_supported_values(source: str, values: JSONObject) -> None:
    for key, supported in SUPPORTED_VALUES.items():
        if values.get(key) not in (None, *supported):
            choices = f" (only {', '.join(map(str, supported))})" if supported else ""
            raise ValueError(f"{source} has {key}={values[key]}, which is not implemented{choices}")
    for layer_type in values.get("layer_types") or ():
        if layer_type not in ("full_attention", "sliding_attention"):
            raise ValueError(f"{source} has layer_types={layer_type}, which is not implemented")


def from_hf_config(source: str, hf_config: JSONObject) -> GPTConfig:
    """Convert the contents of a config.json. `source` names the model in error messages."""
    values = flatten_config(hf_config)
    arguments: JSONObject = {}
    if values["model_type"] == "llama":  # hf.read_model checks that the bias of o_proj is zero
        arguments["qkv_bias"] = bool(values.pop("attention_bias", False))
    require_supported_values(source, values)
    family = FAMILIES[values["model_type"]]
    for key, hf_key in family.keys.items():
        if hf_key in values:
            arguments[key] = values[hf_key] or 0
            if not isinstance(arguments[key], int | float):
                raise ValueError(f"{source} has {hf_key}={values[hf_key]!r}, which is not a number")
    config = GPTConfig(**family.defaults | arguments | family.extras)
    config.tie_embeddings = bool(config.tie_embeddings)
    if config.arch == "gpt2":
        activation = values.get("activation_function", "gelu_new")
        return replace(config, gelu=GELU_APPROXIMATIONS[activation])
    scaling = rope_scaling.read_rope_scaling(source, hf_config, config.block_size)
    config = replace(config, rope_scaling=scaling)
    config.rope_theta = values.get("rope_theta") or config.rope_theta
    context_length = rope_scaling.get_context_length(config)
    config.block_size = min(context_length, get_sliding_window(values) or context_length)
    return config


def to_hf_config(
    config: GPTConfig, original: JSONObject, model_type: str | None = None
) -> JSONObject:
    """A config.json. An `original` one of this `model_type` is kept, with updated head counts."""
    model_type = model_type or select_family(config)
    family = FAMILIES[model_type]
    hf_config = {hf_key: getattr(config, key) for key, hf_key in family.keys.items()}
    if original.get("model_type") == model_type:  # keeps a sliding window and its longer context
        changed = ("num_key_value_heads", "tie_word_embeddings")
        stale = ("auto_map", "_name_or_path", "torch_dtype", "tokenizer_class")
        kept = {key: value for key, value in original.items() if key not in stale}
        hf_config = kept | {key: hf_config[key] for key in changed if key in hf_config}
    elif model_type == "gpt2":
        hf_config["activation_function"] = {"none": "gelu", "tanh": "gelu_new"}[config.gelu]
    else:
        hf_config["rope_theta"] = config.rope_theta
        if config.rope_scaling:
            hf_config["rope_scaling"] = rope_scaling.to_hf_rope_scaling(config)
        if model_type == "llama":
            hf_config["attention_bias"] = config.qkv_bias
        if model_type == "mistral":
            hf_config["sliding_window"] = None
    return hf_config | {"model_type": model_type, "architectures": [family.model_class]}
