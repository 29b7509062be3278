"""The lm-evaluation-harness adapter against the harness's transformers backend, and --tasks."""

import json
import random
import sys
from pathlib import Path

import datasets
import lm_eval
import pytest
from conftest import generate_text, train_with
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from tiny_hf_model import save_tiny_model

from nanogqa import load
from nanogqa.commands import compare
from nanogqa.evaluation import harness
from nanogqa.evaluation.harness import HarnessModel
from nanogqa.evaluation.tasks import TaskSuite

EXAMPLE_COUNT = 24
GENERATION = {"output_type": "generate_until", "metric_list": [{"metric": "exact_match"}]}
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "cloze": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{answer}}",
        "num_fewshot": 1,
        "fewshot_split": "test",
        "metric_list": [{"metric": "perplexity"}],
    },
    "generation": GENERATION
    | {"generation_kwargs": {"until": ["ee", "Bob"], "max_gen_toks": 12, "do_sample": False}},
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "context",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "sampled": GENERATION | {"generation_kwargs": {"until": ["."], "temperature": 0.7}},
    "beams": GENERATION | {"generation_kwargs": {"until": ["."], "num_beams": 4}},
    "unsafe": GENERATION | {"unsafe_code": True},
    "no_data": GENERATION | {"dataset_kwargs": {"data_files": {"test": "missing.jsonl"}}},
}
SCORED_TASKS = ["choice", "cloze", "generation", "rolling"]


@pytest.fixture(scope="module")
def task_directory(tmp_path_factory):
    """JSON is valid YAML. Some contexts exceed the models' block_size."""
    directory = tmp_path_factory.mktemp("tasks")
    rng = random.Random(0)
    records = []
    for index in range(EXAMPLE_COUNT):
        choices = rng.sample(["Ann", "Bob", "Cleo", "sees Dan", "knows Ann, and Bob"], 4)
        context = generate_text(rng.choice([1, 1, 2, 6]), index).rpartition(" ")[0]
        records.append(
            {"context": context, "choices": choices, "label": index % 4, "answer": choices[0]}
        )
    data_path = directory / "examples.jsonl"
    data_path.write_text("\n".join(map(json.dumps, records)))
    for name, settings in TASKS.items():
        config = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {
                "data_files": {"test": str(data_path)},
                "cache_dir": str(directory / "cache"),
            },
            "test_split": "test",
            "doc_to_text": "context",
            "doc_to_target": "answer",
        }
        (directory / f"{name}.yaml").write_text(json.dumps(config | settings))
    with pytest.MonkeyPatch.context() as monkeypatch:  # or datasets reports each load to a server
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        yield str(directory)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Each family's directory, and the harness's transformers backend for it."""
    sources = {}
    for family in ("gpt2", "llama"):
        directory = tmp_path_factory.mktemp(family)
        model, tokenizer = save_tiny_model(directory, family)
        # logits_cache misaligns pairs that have the same tokens and different boundaries.
        reference = HFLM(model, tokenizer=tokenizer, batch_size=8, logits_cache=False)
        sources[family] = str(directory), reference
    return sources


def create_requests(arguments):
    return [Instance("loglikelihood", {}, args, index) for index, args in enumerate(arguments)]


def run_harness(backend, task_directory):
    """The harness's own entry point, without its report of the environment."""
    manager = TaskManager(include_path=task_directory, include_defaults=False)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("DISABLE_MULTIPROC", "1")
        monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
        return lm_eval.simple_evaluate(
            backend, tasks=SCORED_TASKS, task_manager=manager, bootstrap_iters=1000
        )


def get_responses(output, task):
    return [response for sample in output["samples"][task] for (response,) in sample["resps"]]


def run_compare(capsys, **settings):
    capsys.readouterr()
    compare.main({"device": "cpu", "windows": 1, "block_size": 16} | settings)
    return capsys.readouterr().out


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_responses_and_scores_match_the_transformers_backend(
    family, sources, task_directory, monkeypatch
):
    monkeypatch.setattr(harness, "MAX_BATCH_SIZE", 10)
    directory, reference = sources[family]
    model = load(directory, "cpu")[0]
    expected = run_harness(reference, task_directory)
    actual = run_harness(HarnessModel(model), task_directory)
    for task in ("choice", "cloze"):
        log_probs, are_greedy = zip(*get_responses(actual, task), strict=True)
        expected_log_probs, expected_are_greedy = zip(*get_responses(expected, task), strict=True)
        assert log_probs == pytest.approx(expected_log_probs, abs=1e-4)
        assert are_greedy == expected_are_greedy
    rolling_log_probs = get_responses(expected, "rolling")
    assert get_responses(actual, "rolling") == pytest.approx(rolling_log_probs, abs=1e-4)
    assert get_responses(actual, "generation") == get_responses(expected, "generation")
    assert len(set(get_responses(actual, "generation"))) > 4

    scores = TaskSuite(",".join(SCORED_TASKS), task_directory).score_model(model)
    assert len(scores) == 5
    for score in scores:
        metrics = expected["results"][score.task]
        assert score.score == pytest.approx(metrics[f"{score.metric},none"], rel=1e-4)
        stderr = metrics[f"{score.metric}_stderr,none"]
        assert score.stderr == (None if stderr == "N/A" else pytest.approx(stderr, rel=1e-4))
        assert score.examples == EXAMPLE_COUNT


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_token_boundaries_and_is_greedy_match_the_transformers_backend(family, sources):
    directory, reference = sources[family]
    model = load(directory, "cpu")[0]
    pairs = [("", "Ann sees"), ("", "<s>Ann"), ("<s>Ann", " sees"), ("Ann sees ", "Bob")]
    pairs += [("Ann.\n", "Bob"), ("Ann se", "es Bob, and Bob knows")]
    for context in ("Ann", "Bob sees", "Cleo likes Dan,", "Dan calls", "Ann fears Bob"):
        greedy_text = model.complete(context, temperature=0, max_new_tokens=2)
        pairs += [(context, greedy_text + suffix) for suffix in ("", " knows")]
    log_probs, are_greedy = zip(*reference.loglikelihood(create_requests(pairs)), strict=True)
    assert model.score_continuations(pairs) == pytest.approx(log_probs, abs=1e-4)
    responses = HarnessModel(model).loglikelihood(create_requests(pairs))
    assert tuple(is_greedy for _, is_greedy in responses) == are_greedy
    assert set(are_greedy) == {True, False}


def test_generation_keeps_request_order_across_settings_and_may_exceed_block_size(sources):
    model = load(sources["gpt2"][0], "cpu")[0]
    cases = [("Ann", 3), ("Bob sees Dan", 60), ("", 3), ("Cleo likes", 5), ("Dan calls Ann", 3)]
    requests = create_requests((text, {"max_gen_toks": count}) for text, count in cases)
    expected = []
    for text, count in cases:
        completion = model.start([text], count, temperature=0)
        completion.finish_decoding()
        expected.append(sources["gpt2"][1].tok_decode(completion.sequences[0].tokens))
    assert HarnessModel(model).generate_until(requests) == expected


def test_compare_scores_a_grouped_gpt2_beside_its_source_and_alone(sources, task_directory, capsys):
    source = sources["gpt2"][0]
    train_with(init_from=source, n_kv_head=1, pool="mean", max_iters=0, out_dir="run")
    settings = {"tasks": "choice, cloze", "include_path": task_directory, "limit": 9}
    report = json.loads(run_compare(capsys, init_from="run", source=source, json=True, **settings))
    assert [(task["metric"], task["examples"]) for task in report["tasks"]] == [
        ("acc", 9),
        ("acc_norm", 9),
        ("perplexity", 9),
    ]
    assert report["tasks"][2]["score"] != pytest.approx(report["tasks"][2]["source_score"])
    for name, prefix in (("run", ""), (source, "source_")):
        single_report = json.loads(run_compare(capsys, init_from=name, json=True, **settings))
        for task, single_task in zip(report["tasks"], single_report["tasks"], strict=True):
            assert task[f"{prefix}score"] == single_task["score"]
            assert task[f"{prefix}stderr"] == single_task["stderr"]

    task = report["tasks"][0]
    source_cell = f"{task['source_score']:.3f} ± {task['source_stderr']:.3f}"
    model_cell = f"{task['score']:.3f} ± {task['stderr']:.3f}"
    change = f"{task['score'] - task['source_score']:+.3f}"
    row_name = "choice: acc, 9 examples"
    table = " ".join(run_compare(capsys, init_from="run", **settings).split())
    assert f"| {row_name} | {model_cell} |" in table
    assert not Path("run/compare.png").exists()
    table = " ".join(run_compare(capsys, init_from="run", source=source, **settings).split())
    assert f"| {row_name} | {source_cell} | {model_cell} | {change} |" in table


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tasks": "choice,helaswag"}, "unknown task helaswag. Did you mean hellaswag?"),
        ({"tasks": "sampled"}, "greedy, but task sampled sets do_sample=True"),
        ({"tasks": "beams"}, "sets num_beams=4"),
        ({"tasks": "unsafe"}, "executes generated code"),
        ({"tasks": "no_data"}, "cannot load no_data: .*missing.jsonl"),
        ({"tasks": ","}, "names no task"),
        ({"tasks": "choice", "limit": 0}, "limit must be at least 1"),
        ({"tasks": "choice", "include_path": "missing"}, "is not a directory"),
        ({"tasks": "choice", "source": "", "plot": "a.png"}, "need a --source"),
        ({}, "need --tasks"),
    ],
)
def test_bad_task_settings_are_refused_before_a_model_is_loaded(
    settings, message, task_directory, monkeypatch
):
    # Index only one directory of the built-in tasks: all of them take ten seconds.
    manager_path = Path(lm_eval.tasks.__file__).parent / "hellaswag/manager.py"
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(manager_path))
    missing_models = {"init_from": "./missing.pt", "source": "./missing.pt"}
    with pytest.raises(ValueError, match=message):
        compare.main(missing_models | {"include_path": task_directory} | settings)


def test_missing_harness_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install lm_eval$"):
        compare.main({"init_from": "./missing.pt", "tasks": "hellaswag"})
