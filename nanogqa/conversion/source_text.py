"""Text for a conversion without a dataset: passages that the source generates, and source code."""

import math
import random
import sysconfig
import textwrap
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from tqdm import tqdm

from nanogqa.formats.architecture import Probe
from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.inference.loading import load
from nanogqa.inference.selection import has_stock_generate_loop
from nanogqa.inference.text_model import TextModel
from nanogqa.model import Sampler
from nanogqa.tokenizer import Tokenizer
from nanogqa.tokenizer.chat import ChatTemplate
from nanogqa.utils import hardware
from nanogqa.utils.console import log_message
from nanogqa.utils.files import read_json
from nanogqa.utils.sizes import count_cache_bytes, count_parameters

CODE_FRACTION = 0.15  # of the tokens
PASSAGE_LENGTH = 256  # tokens of each generated passage
CPU_BATCH_SIZE = 64  # passages. A CPU is no faster with more
MIN_GPU_BATCH_SIZE = 8
MAX_GPU_BATCH_SIZE = 512
MIN_INT8_JOB_SIZE = 2e7  # tokens * n_layer * n_embd, above which a CPU generates in int8
HARD_WRAP_PROBABILITY = 0.2  # for each generated passage


def load_seed_prompts(tokenizer: Tokenizer) -> list[list[int]]:
    """The first words of many genres, and for a chat model, questions in its template."""
    seed_prompts = read_json(Path(__file__).with_name("seed_prompts.json"))
    prompts = []
    for text in seed_prompts["texts"]:
        with suppress(ValueError):  # a character vocabulary may lack a character
            prompts.append(tokenizer.encode(text))
    if tokenizer.settings.get("chat_template"):
        prompts += 2 * list(map(ChatTemplate(tokenizer).encode_prompt, seed_prompts["questions"]))
    return prompts or [[token] for token in range(tokenizer.vocab_size)]


class FrequencyPenaltySampler:
    """Temperature 1, with a penalty on recently frequent tokens, so small models do not loop."""

    def __init__(self, batch_size: int, vocab_size: int, device: torch.device) -> None:
        self.decayed_counts = torch.zeros(batch_size, vocab_size, device=device)

    def __call__(self, logits: Tensor, uniform: Tensor) -> Tensor:
        logits = logits[:, : self.decayed_counts.size(1)]  # the model may have unused ids
        penalty = (self.decayed_counts - 1).clamp_(min=0).mul_(2)
        tokens = Sampler()(logits - penalty, uniform)
        self.decayed_counts.mul_(0.9).scatter_add_(1, tokens, torch.ones_like(uniform))
        return tokens


def hard_wrap_passage(tokenizer: Tokenizer, passage: list[int]) -> list[int]:
    """Break lines at a fixed width, which is common in files but rare in generated text."""
    width = random.randint(40, 80)
    lines = tokenizer.decode(passage).split("\n")
    return tokenizer.encode("\n".join(textwrap.fill(line, width) for line in lines))


class SourceText:
    """Uses the global generators of `random` and of torch."""

    def __init__(self, source: Checkpoint, token_count: int, device: torch.device) -> None:
        """`token_count` is the size of the whole job, which selects the precision on a CPU."""
        config = source.config
        self.source = source
        self.tokenizer = source.tokenizer
        self.code_by_path: dict[Path, list[int]] = {}

        weight_bytes = 2 * count_parameters(config)
        passage_bytes = count_cache_bytes(config, 2 * PASSAGE_LENGTH, 2)
        required_bytes = weight_bytes + MIN_GPU_BATCH_SIZE * passage_bytes
        self.device = hardware.select_device_for_size(device, required_bytes)
        if self.device != device:
            log_message(f"The source does not fit on {device}, so the CPU generates its text.")
        self.batch_size = CPU_BATCH_SIZE
        if self.device.type == "cuda":
            spare_bytes = hardware.get_total_memory(self.device) - weight_bytes
            max_batch_size = 2 ** int(math.log2(spare_bytes / passage_bytes))
            self.batch_size = min(MAX_GPU_BATCH_SIZE, max_batch_size)

        is_long_job = token_count * config.n_layer * config.n_embd > MIN_INT8_JOB_SIZE
        self.use_int8 = is_long_job and self.device.type == "cpu" and bool(find_spec("numba"))
        # An edited generate loop has no int8 KV cache, and samples unequal prompts separately.
        if not has_stock_generate_loop(Probe(config)):
            self.batch_size = 1
            self.use_int8 = False

    @cached_property
    def model(self) -> TextModel:
        quantization = "int8" if self.use_int8 else None
        return load(self.source, str(self.device), weights=quantization, cache=quantization)[0]

    def build_sequences(self, sequence_count: int, length: int) -> Tensor:
        """(sequence_count, length): code and then generated passages, packed end to end."""
        token_count = sequence_count * length
        ids = []
        if self.tokenizer.kind != "char":
            ids += self.sample_code(int(CODE_FRACTION * token_count))
        ids += self.generate_passages(token_count - len(ids))
        return torch.tensor(ids).view(-1, length)

    def sample_code(self, token_count: int) -> list[int]:
        """Passages of Python's standard library, from each file in turn."""
        paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        tokens: list[int] = []
        for path in cycle(random.sample(paths, len(paths))):
            if len(tokens) >= token_count:
                break
            if path not in self.code_by_path:
                code = path.read_text("utf-8")[:30000]
                self.code_by_path[path] = self.tokenizer.to_array(code).tolist()
            ids = self.code_by_path[path]
            start = random.randint(0, max(0, len(ids) - 2 * PASSAGE_LENGTH))
            tokens += ids[start : start + 2 * PASSAGE_LENGTH]
        return tokens[:token_count]

    def generate_passages(self, token_count: int) -> list[int]:
        """The source's continuations of the seed prompts."""
        model = self.model
        tokenizer = self.tokenizer
        prompts = load_seed_prompts(tokenizer)
        random.shuffle(prompts)
        passage_count = math.ceil(token_count / PASSAGE_LENGTH)
        tokens: list[int] = []
        total = passage_count * PASSAGE_LENGTH
        with tqdm(desc="generating text", total=total, leave=False) as progress:
            for start in range(0, passage_count, self.batch_size):
                end = min(passage_count, start + self.batch_size)
                batch = [prompts[index % len(prompts)] for index in range(start, end)]
                cache = model.new_cache(*model.cache_shape(batch, PASSAGE_LENGTH))
                sampler = FrequencyPenaltySampler(len(batch), tokenizer.vocab_size, self.device)
                steps = []
                for step in model.stream(batch, PASSAGE_LENGTH, cast(Sampler, sampler), cache):
                    steps.append(step.tolist())
                    progress.update(len(batch))
                del cache
                for prompt, continuation in zip(batch, torch.tensor(steps).T.tolist(), strict=True):
                    passage = prompt + continuation
                    if tokenizer.kind != "char" and random.random() < HARD_WRAP_PROBABILITY:
                        # The original follows, in case wrapping leaves fewer than PASSAGE_LENGTH.
                        passage = hard_wrap_passage(tokenizer, passage) + passage
                    tokens += passage[:PASSAGE_LENGTH]
        return tokens[:token_count]
