"""The `compare` command: a converted or quantized model's quality against its source's."""

import json
import os
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from nanogqa.commands.compare_report import format_single_model_table, format_table, plot_recall
from nanogqa.configurator import Settings
from nanogqa.corpus.loading import open_split
from nanogqa.corpus.locate import list_recipes
from nanogqa.corpus.prepare import prepare_corpus
from nanogqa.evaluation import quality
from nanogqa.evaluation.tasks import TaskScore, TaskSuite
from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.formats.sources import load_checkpoint
from nanogqa.inference.loading import load
from nanogqa.inference.text_model import TextModel
from nanogqa.tokenizer import Tokenizer
from nanogqa.utils.console import log_message
from nanogqa.utils.files import JSONObject, check_safe_to_overwrite, write_report

CHAT_PROMPTS = (
    "What is the capital of Australia?",
    "Write a Python function that reverses a string.",
    "My cat is called Pemberton and my dog is called Biscuit. What is my cat called?",
)
NEW_TOKEN_COUNT = 32


@dataclass
class CompareConfig:
    """Compare a model with its source: compare --init_from=MODEL --source=ORIGINAL"""

    init_from: str = ""  # a run directory, a checkpoint, gpt2*, a hub id or its directory
    source: str = ""  # likewise; by default the same model, to evaluate --weights or --cache
    dataset: str | None = None  # its validation split is scored; auto: Python's language reference
    text_key: str | None = None  # the field or column that holds a record's text
    windows: int = 8  # the number of text windows to score, evenly spaced
    block_size: int = 1024  # tokens per window and per recall task, up to the models' block_size
    tasks: str = ""  # lm-evaluation-harness tasks, such as hellaswag,piqa; --source is optional
    include_path: str | None = None  # a directory with the YAML files of local tasks
    limit: int | None = None  # score only the first examples of each task; auto: all
    weights: Literal["float", "int8", "int4"] = "float"  # of init_from, as in sample.py
    cache: Literal["float", "float16", "int8"] | None = None  # likewise
    plot: str | None = (
        None  # a .png to write; auto: compare.png in a run directory, if there is one
    )
    json: bool = False  # print one JSON object and nothing else
    device: str | None = None  # cuda, cuda:N, mps or cpu; auto: the first available

    def __post_init__(self) -> None:
        if not self.init_from:
            raise ValueError("compare needs --init_from=MODEL and --source=ORIGINAL")
        if not (self.has_source or self.tasks):
            raise ValueError(
                "give a --source to compare with, or --tasks, --weights or --cache to evaluate"
            )
        if not self.tasks and (self.include_path or self.limit is not None):
            raise ValueError("--include_path and --limit need --tasks")
        if not self.has_source and (self.dataset or self.plot):
            raise ValueError("--dataset and --plot need a --source to compare with")
        if not (self.windows and self.block_size):
            raise ValueError("windows and block_size must be at least 1")

    @property
    def has_source(self) -> bool:
        """A quantized model's default source is its float self."""
        return bool(self.source or self.weights != "float" or self.cache)


SETTINGS = (CompareConfig,)


@dataclass
class ModelEvalResult:
    outputs: quality.EvalOutputs
    continuations: list[str]  # greedy, one for each of `select_prompts`
    kv_bytes_per_token: int


def select_dataset(source: Checkpoint, config: CompareConfig) -> tuple[str | None, str | None]:
    """(dataset, text_key). A character-level model defaults to its training set, if that exists."""
    training_set = source.settings.get("dataset")
    needs_training_set = not config.dataset and source.tokenizer.kind == "char"
    if (
        needs_training_set
        and training_set
        and (training_set in list_recipes() or Path(training_set).exists())
    ):
        return training_set, source.settings.get("text_key")
    return config.dataset, config.text_key


def prepare_eval_set(
    source: Checkpoint, config: CompareConfig, max_length: int
) -> tuple[quality.EvalSet, str]:
    """The evaluation set, and the name of its text."""
    length = min(config.block_size, max_length)
    dataset, text_key = select_dataset(source, config)
    split = None
    if dataset:
        corpus = prepare_corpus(dataset, source.tokenizer.spec, text_key)
        if not corpus.is_chat:  # conversations are padded to any length
            length = min(length, max(1, corpus.count_tokens("val") - 1))
        split = open_split(corpus, "val", length)
    eval_set = quality.build_eval_set(
        source.tokenizer, split, config.windows, length, trials=4, source=source
    )
    return eval_set, dataset or eval_set.text_name


def select_prompts(tokenizer: Tokenizer, eval_set: quality.EvalSet) -> list[str]:
    if tokenizer.settings.get("chat_template"):
        return list(CHAT_PROMPTS)
    length = 40 if tokenizer.kind == "char" else 16
    return [tokenizer.decode(window[:length].tolist()) for window in eval_set.windows[-3:]]


def run_evaluation(model: TextModel, eval_set: quality.EvalSet) -> ModelEvalResult:
    prompts = select_prompts(model.tokenizer, eval_set)
    is_chat = bool(model.tokenizer.settings.get("chat_template"))
    continuations = model.complete(
        prompts, max_new_tokens=NEW_TOKEN_COUNT, temperature=0, chat=is_chat
    )
    outputs = quality.evaluate_model(model, eval_set)
    return ModelEvalResult(outputs, continuations, model.new_cache(1, 1).nbytes)


def compare_results(result: ModelEvalResult, source_result: ModelEvalResult) -> JSONObject:
    return asdict(quality.compare_outputs(result.outputs, source_result.outputs)) | {
        "kv_bytes_per_token": result.kv_bytes_per_token,
        "source_kv_bytes_per_token": source_result.kv_bytes_per_token,
    }


def compare_task_scores(
    scores: list[TaskScore], source_scores: list[TaskScore]
) -> list[JSONObject]:
    return [
        asdict(score) | {"source_score": source.score, "source_stderr": source.stderr}
        for score, source in zip(scores, source_scores, strict=True)
    ]


def select_plot_path(config: CompareConfig) -> Path | None:
    """--plot, or else compare.png in a writable run directory if matplotlib is installed."""
    if config.plot:
        return Path(config.plot)
    directory = Path(config.init_from)
    is_writable_run = (directory / "best.pt").exists() and os.access(directory, os.W_OK)
    if is_writable_run and config.has_source and not config.json and find_spec("matplotlib"):
        return directory / "compare.png"
    return None


def build_report(config: CompareConfig) -> JSONObject:
    """The output of --json."""
    suite = TaskSuite(config.tasks, config.include_path, config.limit) if config.tasks else None
    if suite and not config.has_source:
        model, _ = load(config.init_from, config.device)
        return {"tasks": [asdict(score) for score in suite.score_model(model)]}
    checkpoint = load_checkpoint(config.init_from)
    source = load_checkpoint(config.source or config.init_from)
    if not checkpoint.has_same_vocabulary(source):
        raise ValueError(f"{config.init_from} and {config.source} have different tokenizers")
    max_length = min(checkpoint.config.block_size, source.config.block_size)
    eval_set, text_name = prepare_eval_set(source, config, max_length)
    model, _ = load(checkpoint, config.device, weights=config.weights, cache=config.cache)
    result = run_evaluation(model, eval_set)
    scores = suite.score_model(model) if suite else []
    del model, checkpoint  # so that only one model is in memory
    model, _ = load(source, config.device)
    source_result = run_evaluation(model, eval_set)
    source_scores = suite.score_model(model) if suite else []
    prompts = select_prompts(source.tokenizer, eval_set)
    texts = zip(prompts, source_result.continuations, result.continuations, strict=True)
    return compare_results(result, source_result) | {
        "text": text_name,
        "tokens": eval_set.count_targets(),
        "tasks": compare_task_scores(scores, source_scores),
        "continuations": [
            dict(zip(("prompt", "source", "model"), row, strict=True)) for row in texts
        ],
    }


def main(overrides: Settings) -> None:
    config = CompareConfig(**overrides)
    plot_path = select_plot_path(config)
    if plot_path:
        check_safe_to_overwrite(plot_path)
    report = build_report(config)
    if plot_path:
        write_report(plot_path, plot_recall(report))
        log_message(f"Wrote {plot_path}")
    if config.json:
        print(json.dumps(report))
        return
    if not config.has_source:
        print(format_single_model_table(report))
        return
    print(
        f"{config.init_from} against {config.source or 'itself'}, "
        f"on {report['tokens']:,} tokens of {report['text']}\n"
    )
    print(format_table(report))
    for continuation in report["continuations"]:
        print()
        for key, text in continuation.items():
            print(f"{key:>6}: {text!r}")
