import random
import runpy
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TINY, format_flags, load_file, run_python, run_train

from nanogqa.__main__ import COMMANDS
from nanogqa.configurator import build_config, parse_args
from nanogqa.model import GPT
from nanogqa.sample import SampleConfig
from nanogqa.train import SETTINGS, TrainConfig


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("--dropout=0", {"dropout": 0.0}),
        ("--max_iters=1e4", {"max_iters": 10000}),
        ("--max_iters=10_000 --block_size=2k", {"max_iters": 10000, "block_size": 2048}),
        ("--compile=false", {"compile": False}),
        ("--compile=auto", {"compile": None}),
        ("--compile --bias False", {"compile": True, "bias": False}),
        ("--n_kv_head 2", {"n_kv_head": 2}),
        ("--n-kv-head=2", {"n_kv_head": 2}),
        ("--grad_clip=1. --min_lr=.5e-4", {"grad_clip": 1.0, "min_lr": 5e-5}),
    ],
)
def test_flag_formats_are_parsed(args, expected):
    assert repr(parse_args(args.split(), *SETTINGS)) == repr(expected)


@pytest.mark.parametrize("text", ["1984", "a=b", '"Hi"', "None", "", "--x", "a,b\\n"])
def test_string_values_are_unchanged(text):
    assert parse_args([f"--start={text}", f"--stop={text}"], SampleConfig) == {
        "start": text,
        "stop": (text,),
    }


@pytest.mark.parametrize("seed", range(10))
def test_preset_and_flags_parse_to_same_settings(seed):
    rng = random.Random(seed)
    settings = {
        "max_iters": rng.randrange(10**9),
        "min_lr": rng.random() * 10 ** rng.randint(-9, 20),
    }
    settings |= {"bias": rng.random() < 0.5, "out_dir": str(rng.random()), "n_kv_head": None}
    Path("p.py").write_text("\n".join(f"{key} = {value!r}" for key, value in settings.items()))
    assert (
        parse_args(["p.py"], *SETTINGS)
        == parse_args(format_flags(**settings), *SETTINGS)
        == settings
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--n_kv_heads=2", "Did you mean n_kv_head"),
        ("typo.py", "n_kv_heads in typo.py. Did you mean n_kv_head"),
        ("broken.py", "broken.py does not run"),
        ("missing.py", "gqa8_shakespeare"),
        ("--max_iters=1.5", "whole number"),
        ("--max_iters=-1", "negative"),
        ("--learning_rate=nan", "must be a number"),
        ("--bias=maybe", "True or False"),
        ("--arch=bert", "llama, gpt2"),
        ("--n_head", "needs a value"),
        ("n_head=4", "--n_head=4"),
        ("--batch_size=0", "at least 1"),
        ("--dropout=1", "below 1"),
    ],
)
def test_invalid_setting_error_names_cause(args, message):
    Path("typo.py").write_text("n_kv_heads = 2")
    Path("broken.py").write_text("n_head = ")
    with pytest.raises(ValueError, match=message):
        TrainConfig(**parse_args([args], *SETTINGS))


def test_preset_may_import_and_compute_and_flags_override_it():
    lines = [
        "import math",
        "from math import pi",
        "_n = 2",
        "n_head = 2 * _n  # import n_head",
        "seed = 1",
    ]
    Path("mine.py").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert parse_args(["--seed=7", "mine.py"], *SETTINGS) == {
        "out_dir": "out/mine",
        "n_head": 4,
        "seed": 7,
    }


@pytest.mark.parametrize("preset", sorted(path.stem for path in ROOT.glob("config/*.py")))
def test_every_preset_is_valid(preset):
    overrides = parse_args([preset], *SETTINGS)
    written = runpy.run_path(ROOT / f"config/{preset}.py")
    cfg = build_config(TrainConfig, overrides)
    assert cfg.out_dir == f"out/{preset}"
    if cfg.init_from == "scratch":
        with torch.device("meta"):
            attn = GPT(cfg.build_model_config(overrides, 65)).h[-1].attn
        d = written["n_embd"] // written["n_head"]
        assert len(attn.c_attn.weight) == (written["n_head"] + 2 * written["n_kv_head"]) * d


def test_shakespeare_presets_differ_only_in_n_kv_head():
    presets = [
        asdict(TrainConfig(**parse_args([f"{n}_shakespeare"], *SETTINGS)))
        for n in ("mha", "gqa8", "mqa")
    ]
    assert [(p.pop("n_kv_head"), p["n_head"]) for p in presets] == [(16, 16), (8, 16), (1, 16)]
    assert len({str(p | {"out_dir": ""}) for p in presets}) == 1


def test_lr_schedule_warms_up_and_decays():
    cfg = TrainConfig(warmup_iters=3, lr_decay_iters=7, learning_rate=1.0, min_lr=0.2)
    assert list(map(cfg.get_lr, range(9))) == pytest.approx(
        [0.25, 0.5, 0.75, 1, 1, 1, 0.6, 0.2, 0.2]
    )


def test_lr_schedule_without_decay_steps_runs(text):
    run_train(dataset=text, warmup_iters=10, lr_decay_iters=10, max_iters=12, device="auto")
    assert load_file("run/ckpt.pt")["iter"] == 12


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_user_error_prints_one_line_without_traceback():
    result = run_python("train.py", "--device=cuda", check=False)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "cuda is not available" in result.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_command_prints_help_and_rejects_unknown_setting(name):
    for arg, expected in (("--help", "  --"), ("--typo=1", "unknown setting")):
        result = run_python("-m", "nanogqa", name, arg, check=False)
        assert expected in result.stdout + result.stderr


def test_missing_cxx_compiler_warns_once_and_trains_uncompiled(text, tmp_path):
    environment = {"CXX": "/nonexistent", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "empty")}
    result = run_python(
        "train.py", *format_flags(**TINY, dataset=text, compile=True), **environment
    )
    assert result.stderr.count("Running uncompiled") == 1 and "Traceback" not in result.stderr
    assert load_file("out/default/ckpt.pt")["iter"] == 6
