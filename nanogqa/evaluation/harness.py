"""A loaded model as a backend of lm-evaluation-harness. Importing this module needs `lm_eval`.

    lm_eval.simple_evaluate(HarnessModel(load("gpt2")[0]), tasks=["hellaswag"])

Tokens, cropping and stop strings follow the harness's transformers backend, so the scores agree.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from tqdm import tqdm

from nanogqa.inference.prompts import encode_pair, encode_prompt, get_prefix_id
from nanogqa.inference.scoring import score_token_pairs
from nanogqa.inference.text_model import TextModel
from nanogqa.utils import hardware
from nanogqa.utils.files import JSONObject

MAX_BATCH_SIZE = 64  # of generation
CACHE_MEMORY_FRACTION = 1 / 8  # of the device's memory, for the KV cache of one batch
SAMPLING_KEYS = {"do_sample", "temperature", "top_k", "top_p", "min_p"}  # unused when greedy
NEUTRAL_SETTINGS = {"num_beams": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0}


@dataclass(frozen=True)
class GenerationSettings:
    stops: tuple[str, ...]
    max_new_tokens: int


def parse_generation_settings(generation_kwargs: JSONObject, task: str) -> GenerationSettings:
    """Raises ValueError if the task asks for anything but greedy decoding."""
    settings = normalize_gen_kwargs(generation_kwargs)
    stops = tuple(filter(None, settings.pop("until")))
    max_new_tokens = settings.pop("max_gen_toks")
    unsupported = ["do_sample=True"] if settings["do_sample"] else []
    unsupported += [
        f"{key}={value}"
        for key, value in settings.items()
        if key not in SAMPLING_KEYS and value != NEUTRAL_SETTINGS.get(key)
    ]
    if unsupported:
        raise ValueError(f"generation is greedy, but task {task} sets {', '.join(unsupported)}")
    return GenerationSettings(stops, max_new_tokens)


class HarnessModel(LM):
    def __init__(self, model: TextModel) -> None:
        super().__init__()
        self.model = model

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        texts = (request.args for request in requests)
        tokenizer = self.model.tokenizer
        pairs = [encode_pair(context, continuation, tokenizer) for context, continuation in texts]
        return [(score.log_prob, score.is_greedy) for score in score_token_pairs(self.model, pairs)]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        tokenizer = self.model.tokenizer
        prefix = [get_prefix_id(tokenizer)]
        pairs = [(prefix, tokenizer.encode(request.args[0])) for request in requests]
        return [score.log_prob for score in score_token_pairs(self.model, pairs)]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        prompts_by_settings: defaultdict[GenerationSettings, dict[int, list[int]]]
        prompts_by_settings = defaultdict(dict)
        for index, request in enumerate(requests):
            context, generation_kwargs = request.args
            settings = parse_generation_settings(generation_kwargs, request.task_name)
            prompts_by_settings[settings][index] = self.encode_context(context, settings)
        texts = [""] * len(requests)
        with tqdm(desc="generating", total=len(requests), leave=False) as progress:
            for settings, prompts in prompts_by_settings.items():
                for indices in self.group_into_batches(prompts, settings):
                    batch_texts = self.generate_texts([prompts[i] for i in indices], settings)
                    for index, text in zip(indices, batch_texts, strict=True):
                        texts[index] = text
                    progress.update(len(indices))
        return texts

    def encode_context(self, context: str, settings: GenerationSettings) -> list[int]:
        """Cropped on the left, so that the new tokens fit block_size if they can."""
        block_size = self.model.config.block_size
        max_length = block_size - settings.max_new_tokens
        ids = encode_prompt(context, self.model.tokenizer)
        return ids[-max_length:] if max_length > 0 else ids[-block_size:]

    def group_into_batches(
        self, prompts: dict[int, list[int]], settings: GenerationSettings
    ) -> Iterator[list[int]]:
        """The keys of `prompts`, longest first, so that a lack of memory shows at the start."""
        max_bytes = CACHE_MEMORY_FRACTION * hardware.get_total_memory(self.model.device)
        bytes_per_token = self.model.new_cache(1, 1).nbytes
        indices = sorted(prompts, key=lambda index: len(prompts[index]), reverse=True)
        while indices:
            row_bytes = bytes_per_token * (len(prompts[indices[0]]) + settings.max_new_tokens)
            batch_size = max(1, int(min(MAX_BATCH_SIZE, max_bytes / row_bytes)))
            yield indices[:batch_size]
            indices = indices[batch_size:]

    def generate_texts(self, prompts: list[list[int]], settings: GenerationSettings) -> list[str]:
        """As in the harness, the new tokens are decoded without their prompt or special tokens."""
        completion = self.model.start(
            prompts, settings.max_new_tokens, temperature=0, stop=settings.stops
        )
        completion.finish_decoding()
        tokenizer = self.model.tokenizer
        decode = tokenizer.hf_backend.decode if tokenizer.kind == "hf" else tokenizer.decode
        return [
            postprocess_generated_text(decode(sequence.tokens), list(settings.stops), None)
            for sequence in completion.sequences
        ]
