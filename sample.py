"""Load a model, generate, and report prefill and decode tokens/sec.

python sample.py
python sample.py --init_from=gpt2 --start="Once upon a time" --num_samples=1
python sample.py --init_from=scratch --n_kv_head=4 --context=1024 --num_samples=16
"""

import nanogqa.utils.startup  # noqa: F401

# isort: split
import json
import time
from dataclasses import dataclass, fields
from functools import partial
from typing import Literal

import torch

from nanogqa import configurator
from nanogqa.configurator import Settings, build_config
from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.formats.sources import find_newest_run
from nanogqa.inference.completion import Completion, Report, check_generation_memory
from nanogqa.inference.loading import load
from nanogqa.inference.prompts import read_prompts
from nanogqa.inference.text_model import TextModel
from nanogqa.model import GPT, GPTConfig
from nanogqa.tokenizer import Tokenizer, create_char_spec
from nanogqa.utils import hardware
from nanogqa.utils.console import format_bytes, format_rate, log_message


@dataclass
class SampleConfig:
    """Generate text and time it: sample.py [--key=value ...]"""

    # the model
    init_from: str = "resume"  # out_dir's run; or a run, checkpoint, gpt2*, hub id, or scratch
    out_dir: str | None = None  # a run directory; auto: the newest under out/
    # the prompts
    start: str = "\n"  # the prompt, or FILE:path
    prompts: str | None = None  # a file with a prompt on each line, or with records
    text_key: str | None = None  # the field of those records that holds the prompt
    chat: bool = False  # send each prompt as a user's turn, and sample the answer
    system: str | None = None  # with --chat: the system message
    context: int = 0  # if above 0, each sample gets its own random prompt of this many tokens
    num_samples: int | None = None  # of each prompt; auto: 10, or 1 with --prompts
    # the sampling
    max_new_tokens: int = 500  # for each sample
    temperature: float = 0.8  # 0: greedy
    top_k: int | None = 200  # keep this many most probable tokens; 0: off
    top_p: float = 1.0  # then keep the most probable whose probabilities reach this sum
    stop: tuple[str, ...] = ()  # a sample ends just before this text; repeat the flag for more
    ignore_eos: bool = False  # continue past end-of-text
    seed: int = 1337  # of the sampling
    json: bool = False  # print one JSON object and nothing else
    # the system
    device: str | None = None  # cuda, cuda:N, mps or cpu; auto: the first that is there
    dtype: Literal["float32", "bfloat16", "float16"] | None = None  # auto: 16 bits on CUDA
    weights: Literal["float", "int8", "int4"] = "float"  # int4 is for a CPU
    cache: Literal["float", "float16", "int8"] | None = None  # auto: float16 if quantized on a CPU
    engine: Literal["auto", "torch", "triton", "numba"] = "auto"  # triton on CUDA, numba on a CPU
    compile: bool | None = None  # torch.compile in the torch engine; False also selects that engine
    attention: Literal["sdpa", "triton"] | None = None  # in the torch engine; auto: triton on CUDA
    lookup: bool = False  # on a CPU, draft tokens from earlier text when one sample repeats it
    # the shape, for --init_from=scratch. Every other field of GPTConfig is a key too
    n_kv_head: int | None = None  # scratch: K/V heads; auto: n_head
    head_dim: int | None = None  # scratch: auto: n_embd / n_head
    n_hidden: int | None = None  # scratch: the MLP's width
    block_size: int | None = None  # scratch: auto: context + max_new_tokens

    def __post_init__(self) -> None:
        for key in ("num_samples", "max_new_tokens", "n_kv_head"):
            if getattr(self, key) == 0:
                raise ValueError(f"{key} must be at least 1")
        if "" in self.stop:
            raise ValueError("a stop string cannot be empty")
        if (self.start != "\n") + bool(self.prompts) + bool(self.context) > 1:
            raise ValueError("choose one of --start, --prompts and --context")
        if self.system is not None and not self.chat:
            raise ValueError("--system needs --chat")
        if self.chat and self.start == "\n" and not self.prompts:
            raise ValueError("--chat needs the user's turn: --start=TEXT or --prompts=FILE")
        if self.init_from == "scratch" and (self.start != "\n" or self.prompts or self.stop):
            raise ValueError("--init_from=scratch has no tokenizer: give --context, not text")

    @property
    def is_timing_only(self) -> bool:
        return self.init_from == "scratch" or self.context > 0


SETTINGS = (SampleConfig, GPTConfig)


def create_random_checkpoint(cfg: SampleConfig, shape: Settings) -> Checkpoint:
    length = max(1, cfg.context) + cfg.max_new_tokens
    config = build_config(GPTConfig, {"block_size": length} | shape)
    device = hardware.select_device(cfg.device)
    check_generation_memory(config, 1, config.block_size, cfg.max_new_tokens, device)
    torch.manual_seed(cfg.seed)
    with device:
        weights = GPT(config).state_dict()
    for name, weight in weights.items():
        if name.endswith("c_proj.weight"):  # these start as zeros, which a GPU multiplies faster
            weight.normal_(std=0.1 * weight.size(1) ** -0.5)
    return Checkpoint(config, weights, Tokenizer(create_char_spec("")))


def load_model(cfg: SampleConfig, overrides: Settings) -> tuple[TextModel, Tokenizer]:
    """The overrides that are fields of GPTConfig give the shape for --init_from=scratch."""
    keys = [field.name for field in fields(GPTConfig) if overrides.get(field.name) is not None]
    source: str | Checkpoint = cfg.init_from
    if cfg.init_from == "scratch":
        source = create_random_checkpoint(cfg, {key: overrides[key] for key in keys})
    elif cfg.init_from == "resume":
        source = cfg.out_dir or find_newest_run()
    if keys and cfg.init_from != "scratch":
        log_message(f"{source} fixes {', '.join(keys)}. train.py converts to fewer K/V heads.")
    return load(
        source,
        device=cfg.device,
        dtype=cfg.dtype,
        weights=cfg.weights,
        compile=cfg.compile,
        attention=cfg.attention,
        cache=cfg.cache,
        lookup=cfg.lookup,
        engine=cfg.engine,
    )


def warm_up(completion: Completion) -> None:
    """Prefill, and decode for a moment. CUDA loads each kernel when it is first used."""
    steps = completion.iterate_steps()
    next(steps)
    deadline = time.perf_counter() + 0.2
    for _ in steps:
        if time.perf_counter() > deadline:
            break


def generate_samples(
    cfg: SampleConfig, model: TextModel, tokenizer: Tokenizer, print_text: bool
) -> Report:
    """Decode all samples as one batch."""
    sample_count = cfg.num_samples or (1 if cfg.prompts else 10)
    cached_tokens = sample_count * max(1, cfg.context)
    new_tokens = 0 if cfg.stop else cfg.max_new_tokens
    check_generation_memory(model.config, sample_count, cached_tokens, new_tokens, model.device)
    torch.manual_seed(cfg.seed)
    prompts: list[str] | list[list[int]]
    if cfg.context:
        prompts = torch.randint(model.config.vocab_size, (sample_count, cfg.context)).tolist()
    else:
        texts = read_prompts(cfg.start, cfg.prompts, cfg.text_key)
        prompts = [text for text in texts for _ in range(sample_count)]
    start_completion = partial(
        model.start,
        prompts,
        max_new_tokens=cfg.max_new_tokens,
        temperature=cfg.temperature,
        top_k=cfg.top_k,
        top_p=cfg.top_p,
        stop=cfg.stop,
        chat=cfg.chat,
        system=cfg.system,
        ignore_eos=cfg.ignore_eos,
    )

    start_time = time.perf_counter()
    if model.device.type == "cuda":
        warm_up(start_completion())
        torch.manual_seed(cfg.seed)
    completion = start_completion()
    warmup_seconds = time.perf_counter() - start_time

    is_streaming = print_text and len(prompts) == 1
    has_echo = print_text and not cfg.chat
    echoes = [tokenizer.decode(prompt) if has_echo else "" for prompt in completion.prompts]
    if is_streaming:
        print(echoes[0], end="")
    for _ in completion.iterate_steps():
        if is_streaming:
            print(completion.sequences[0].read(), end="", flush=True)
    for echo, sequence in zip(echoes, completion.sequences, strict=True):
        unread_text = sequence.read(final=True)
        if print_text:
            print(unread_text if is_streaming else echo + unread_text, "-" * 15, sep="\n")

    report = completion.build_report()
    report.warmup_s = warmup_seconds
    if model.device.type == "cuda":
        report.bandwidth_share = report.decode_bytes_per_s / hardware.measure_bandwidth(
            model.device
        )
    return report


def print_report(report: Report) -> None:
    prefill_rate = format_rate(report.prefill_tokens_per_s)
    print(f"prefill: {prefill_rate} tokens/sec ({report.prompt_tokens:,} tokens)")
    details = f"batch of {len(report.tokens)}, {report.engine} engine"
    if report.bandwidth_share is not None:
        details += f", {report.bandwidth_share:.0%} of the memory bandwidth"
    details += f", after {report.warmup_s:.1f} s of warm-up"
    print(f"decode:  {format_rate(report.decode_tokens_per_s)} tokens/sec ({details})")
    print(
        f"cache:   {format_bytes(report.kv_cache_bytes)} with {report.n_kv_head} K/V heads; "
        f"MHA with {report.n_head} would need {format_bytes(report.mha_kv_cache_bytes)}"
    )


def main(overrides: Settings) -> None:
    cfg = build_config(SampleConfig, overrides)
    model, tokenizer = load_model(cfg, overrides)
    print_text = not (cfg.json or cfg.is_timing_only)
    report = generate_samples(cfg, model, tokenizer, print_text)
    if cfg.json:
        print(json.dumps(vars(report)))
    else:
        print_report(report)


if __name__ == "__main__":
    configurator.run_command(main, *SETTINGS)
