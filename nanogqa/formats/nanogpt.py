"""nanoGPT's checkpoints."""

from pathlib import Path

from nanogqa.formats.checkpoint import Checkpoint, PlainData
from nanogqa.model import GPTConfig
from nanogqa.tokenizer import GPT2_VOCAB_SIZE, Spec, Tokenizer, create_gpt2_spec, load_nanogpt_spec

MODEL_ARGS = {"n_layer", "n_head", "n_embd", "block_size", "bias", "vocab_size", "dropout"}
PADDED_GPT2_VOCAB_SIZE = 50304


def find_char_spec(path: Path, dataset: str, vocab_size: int) -> Spec:
    """Read meta.pkl from beside the checkpoint `path`, or from a nanoGPT checkout's data/."""
    relative_path = Path("data", dataset, "meta.pkl")
    checkout_paths = [directory / relative_path for directory in path.resolve().parents]
    for meta_path in (path.with_name("meta.pkl"), *checkout_paths, relative_path):
        if meta_path.is_file():
            spec = load_nanogpt_spec(meta_path)
            if len(spec["chars"]) != vocab_size:
                raise ValueError(f"{meta_path} does not have the {vocab_size} tokens of {path}")
            return spec
    raise ValueError(f"{path} does not include its vocabulary. Copy its {relative_path} beside it.")


def read_checkpoint(data: PlainData, path: Path) -> Checkpoint:
    mismatched_keys = MODEL_ARGS ^ {*data["model_args"], "dropout"}
    if mismatched_keys:
        names = ", ".join(sorted(mismatched_keys))
        raise ValueError(f"{path} is not from stock nanoGPT: its model_args differ in {names}")
    args = data["model_args"] | {"arch": "gpt2", "dropout": 0.0}
    if args["vocab_size"] in (GPT2_VOCAB_SIZE, PADDED_GPT2_VOCAB_SIZE):
        args["vocab_size"] = GPT2_VOCAB_SIZE
        spec = create_gpt2_spec()
    else:
        spec = find_char_spec(path, data.get("config", {}).get("dataset", ""), args["vocab_size"])
    weights = {
        name.removeprefix("_orig_mod.").removeprefix("transformer."): tensor
        for name, tensor in data["model"].items()
        if not name.endswith(".attn.bias")  # a causal mask
    }
    return Checkpoint(GPTConfig(**args), weights, Tokenizer(spec), data.get("iter_num"))
