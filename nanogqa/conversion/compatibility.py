"""Which edits of model.py a conversion supports, judged by weight shapes and by a probe's behavior.

Every method needs n_kv_head to change only the K and V rows of `c_attn`. `fit` also runs each
block separately, and changes the basis of each attention layer's input and output.
"""

from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nanogqa.conversion.layerwise import LayerwiseRunner, get_blocks, record_calls
from nanogqa.formats.architecture import Probe, generate_values, is_close, run_check
from nanogqa.model import GPT, Block, GPTConfig

CHECK_LENGTH = 8  # tokens


def has_stock_qkv_projection(attn: nn.Module) -> bool:
    """Whether `attn.c_attn` has the rows of Q, K and V for `attn.config`, and no others."""
    config = getattr(attn, "config", None)
    c_attn = getattr(attn, "c_attn", None)
    if not (isinstance(config, GPTConfig) and isinstance(c_attn, nn.Linear)):
        return False
    kv_size = config.n_kv_head * config.head_dim
    sizes = [config.n_head * config.head_dim, kv_size, kv_size]
    return config.qkv_sizes == sizes and c_attn.out_features == sum(sizes)


def find_attention_layers_to_pool(source: GPT, target: GPT) -> list[str]:
    """The names of the attention modules that have fewer K/V heads in `target` than in `source`.

    Raises ValueError unless pooling those heads gives exactly the weights that `target` needs.
    """
    refusal = f"cannot convert to n_kv_head={target.config.n_kv_head} with this model.py"
    source_shapes = {name: weight.shape for name, weight in source.state_dict().items()}
    target_shapes = {name: weight.shape for name, weight in target.state_dict().items()}
    attention_names = []
    for name in source_shapes | target_shapes:
        if source_shapes.get(name) == target_shapes.get(name):
            continue
        attention_name, _, attribute = name.rpartition(".c_attn.")
        if attribute not in ("weight", "bias") or name not in source_shapes.keys() & target_shapes:
            raise ValueError(
                f"{refusal}: n_kv_head changes {name}, and pooling changes only c_attn"
            )
        source_attn = source.get_submodule(attention_name)
        target_attn = target.get_submodule(attention_name)
        if not (has_stock_qkv_projection(source_attn) and has_stock_qkv_projection(target_attn)):
            raise ValueError(f"{refusal}: the rows of {name} are not those of Q, K and V")
        source_count = get_layer_config(source_attn).n_kv_head
        target_count = get_layer_config(target_attn).n_kv_head
        if source_count % target_count or source_count == target_count:
            raise ValueError(
                f"{refusal}: {attention_name} would go from {source_count} to {target_count} "
                "K/V heads, which is not a smaller divisor"
            )
        attention_names.append(attention_name)
    if not attention_names:
        raise ValueError(f"{refusal}: no attention layer has a c_attn that depends on n_kv_head")
    return list(dict.fromkeys(attention_names))


def get_layer_config(attn: nn.Module) -> GPTConfig:
    """An attention layer's own config, whose head counts may differ from the model's."""
    config = attn.config
    assert isinstance(config, GPTConfig)
    return config


def build_probe_runner(probe: Probe) -> LayerwiseRunner:
    return LayerwiseRunner(probe.model, torch.device("cpu"), torch.float32)


def generate_hidden_states(probe: Probe) -> Tensor:
    length = min(CHECK_LENGTH, probe.config.block_size)
    return generate_values("x", (1, length, probe.config.n_embd))


def can_run_layerwise(probe: Probe) -> bool:
    """Whether the model's logits result if each block runs on all batches before the next block."""
    runner = build_probe_runner(probe)
    length = min(CHECK_LENGTH, probe.config.block_size)
    batches = torch.randint(probe.config.vocab_size, (2, 1, length))
    hidden_states = [runner.embed(idx) for idx in batches]
    for block in map(runner.copy_to_device, get_blocks(probe.model)):
        hidden_states = [runner.forward(block, x) for x in hidden_states]
    return is_close(runner.compute_logits(hidden_states[0]), probe.model(batches[0]))


def has_stock_attention_inputs(probe: Probe, block: Block) -> bool:
    """Whether the block calls `attn` once, and `attn(ln_1(x))` passes its input to `c_attn`."""
    runner = build_probe_runner(probe)
    x = generate_hidden_states(probe)
    normalized = block.ln_1(x)
    with record_calls(block.attn.c_attn) as calls:
        runner.forward(block.attn, normalized)
        runner.forward(block, x)
    return len(calls) == 2 and is_close(calls[0].input, normalized)


def has_linear_attention_output(probe: Probe, block: Block) -> bool:
    """Whether a linear map of the rows of `c_proj` applies the same map to the attention output."""
    runner = build_probe_runner(probe)
    x = generate_hidden_states(probe)
    attn = deepcopy(block.attn)
    transform = generate_values("transform", (x.size(-1), x.size(-1)))
    with record_calls(attn.c_proj) as calls:
        expected = F.linear(runner.forward(attn, x), transform)
    for parameter in attn.c_proj.parameters():
        parameter.copy_(transform @ parameter)
    return len(calls) == 1 and is_close(runner.forward(attn, x), expected)


def has_additive_mlp_output(probe: Probe, layer_index: int) -> bool:
    """Whether a change to the output of `mlp.c_proj` is added unchanged to the block's output."""

    def compare() -> bool:
        runner = build_probe_runner(probe)
        x = generate_hidden_states(probe)
        block = deepcopy(get_blocks(probe.model)[layer_index])
        with record_calls(block.mlp.c_proj) as calls:
            output = runner.forward(block, x)
        update = generate_values("update", block.mlp.c_proj.weight.shape)
        block.mlp.c_proj.weight += update
        expected = F.linear(calls[0].input, update)
        return len(calls) == 1 and is_close(runner.forward(block, x) - output, expected)

    return run_check(compare)


def get_fit_unsupported_reason(probe: Probe) -> str | None:
    """Why pool=fit cannot convert the probe's architecture, or None if it can."""
    if not run_check(partial(can_run_layerwise, probe)):
        return (
            "GPT.forward is not embed, then x = block(x, rope, pos, cache) for each block, "
            "then compute_logits"
        )
    blocks = get_blocks(probe.model)
    parameters = [parameter for block in blocks for parameter in block.parameters()]
    if len(set(parameters)) < len(parameters):
        return "the blocks share parameters"
    for index, block in enumerate(blocks):
        name = f"h.{index}.attn"
        if not (hasattr(block, "attn") and has_stock_qkv_projection(block.attn)):
            return f"{name} has no c_attn with the rows of Q, K and V"
        for projection in ("c_attn", "c_proj"):
            if type(getattr(block.attn, projection, None)) is not nn.Linear:
                return f"{name}.{projection} is not a plain nn.Linear"
        if not run_check(partial(has_stock_attention_inputs, probe, block)):
            return f"{name}.c_attn is not applied once to h.{index}.ln_1(x)"
        if not run_check(partial(has_linear_attention_output, probe, block)):
            return f"{name} does not return the output of its c_proj"
    return None
