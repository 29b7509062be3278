"""Finds and loads tasks of lm-evaluation-harness, and scores models on them."""

import os
import random
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nanogqa.configurator import format_suggestion
from nanogqa.inference.text_model import TextModel
from nanogqa.utils.files import JSONObject
from nanogqa.utils.optional import require_package

if TYPE_CHECKING:
    from lm_eval.tasks import TaskManager

# The harness's default seeds, so that few-shot examples and shuffled choices are the same.
PYTHON_SEED = 0
OTHER_SEED = 1234
BOOTSTRAP_SAMPLE_COUNT = 1000  # for a standard error without a closed form, to about 2%


@dataclass
class TaskScore:
    """docs/evaluating.md explains each field."""

    task: str
    metric: str
    score: float
    stderr: float | None
    examples: int


def seed_global_generators() -> None:
    random.seed(PYTHON_SEED)
    np.random.seed(OTHER_SEED)


def build_task_manager(names: list[str], include_path: str | None) -> "TaskManager":
    """Raises ValueError for an unknown name."""
    manager_class = require_package("lm_eval.tasks", "Scoring tasks").TaskManager
    if include_path:
        if not Path(include_path).is_dir():
            raise ValueError(f"include_path={include_path} is not a directory")
        manager = manager_class(include_path=include_path, include_defaults=False)
        if set(names) <= set(manager.all_subtasks):  # indexing the built-in tasks takes seconds
            return manager
    manager = manager_class(include_path=include_path)
    for name in names:
        if name not in manager.all_tasks:
            suggestion = format_suggestion(name, manager.all_tasks)
            raise ValueError(
                f"unknown task {name}.{suggestion} `lm_eval ls tasks` lists the built-in tasks, "
                "and a local one needs a valid .yaml file under --include_path."
            )
    return manager


def parse_scores(task: str, metrics: JSONObject) -> list[TaskScore]:
    """The harness's keys have the forms `metric,filter` and `metric_stderr,filter`."""
    scores = []
    for key, value in metrics.items():
        metric, comma, filter_name = key.partition(",")
        if not comma or metric.endswith("_stderr") or not isinstance(value, Real):
            continue
        stderr = metrics.get(f"{metric}_stderr,{filter_name}")
        stderr = float(stderr) if isinstance(stderr, Real) else None
        label = metric if filter_name == "none" else f"{metric} ({filter_name})"
        scores.append(TaskScore(task, label, float(value), stderr, metrics["sample_len"]))
    return scores


class TaskSuite:
    """Tasks with their data loaded. Every model is scored on the same prompts."""

    def __init__(
        self, tasks: str, include_path: str | None = None, limit: int | None = None
    ) -> None:
        """`tasks` has comma-separated names. `limit` is the most examples of each task."""
        names = list(dict.fromkeys(filter(None, map(str.strip, tasks.split(",")))))
        if not names:
            raise ValueError(f"tasks={tasks!r} names no task")
        if limit is not None and limit < 1:
            raise ValueError(f"limit must be at least 1, not {limit}")
        self.limit = limit
        manager = build_task_manager(names, include_path)
        from nanogqa.evaluation.harness import parse_generation_settings

        seed_global_generators()
        try:
            with redirect_stdout(sys.stderr):
                self.task_dict = manager.load(names)
        except Exception as error:  # a task's templates and functions can raise any exception
            message = f"cannot load {', '.join(names)}: {type(error).__name__}: {error}"
            raise ValueError(message) from error
        for name, task in self.task_dict["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                raise ValueError(
                    f"task {name} executes generated code. To allow that, call "
                    "lm_eval.simple_evaluate with HarnessModel and confirm_run_unsafe_code=True."
                )
            if task.get_config("output_type") == "generate_until":
                parse_generation_settings(task.get_config("generation_kwargs"), name)
            task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)

    def score_model(self, model: TextModel) -> list[TaskScore]:
        """One score for each metric of each task, and of each group that aggregates its tasks."""
        from lm_eval import evaluate

        from nanogqa.evaluation.harness import HarnessModel

        # The bootstrap's process pool would import the caller's script again in each worker.
        os.environ["DISABLE_MULTIPROC"] = "1"
        seed_global_generators()
        for task in self.task_dict["tasks"].values():
            task.set_fewshot_seed(OTHER_SEED)
        with redirect_stdout(sys.stderr):  # the harness prints its progress
            output = evaluate(
                lm=HarnessModel(model),
                task_dict=self.task_dict,
                limit=self.limit,
                bootstrap_iters=BOOTSTRAP_SAMPLE_COUNT,
                log_samples=False,
            )
        return [
            score
            for task, metrics in output["results"].items()
            for score in parse_scores(task, metrics)
        ]
