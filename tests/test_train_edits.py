"""Training with an edited model.py, and from checkpoints that another model.py wrote."""

from pathlib import Path

import pytest
from conftest import (
    ROOT,
    TINY,
    assert_same_weights,
    create_random_model,
    format_flags,
    load_file,
    run_python,
    run_train,
    train_with,
)
from edited_models import LATENT_SIZE, apply_edit
from test_processes import TORCHRUN

from nanogqa.formats.sources import load_checkpoint
from nanogqa.training import plan
from nanogqa.training.metrics import get_validation_losses
from nanogqa.training.optimizer import get_muon_row_splits

CACHE_EDITS = ["per-layer-heads", "shared-kv", "mla"]


@pytest.mark.parametrize("edit", [*CACHE_EDITS, "block-subclass"])
def test_edited_model_learns_and_gets_same_weights_with_recompute_and_resume(
    text, monkeypatch, capsys, edit
):
    apply_edit(monkeypatch, edit)
    settings = {"dataset": text, "n_kv_head": 2, "n_layer": 4, "lr_decay_iters": 12}
    run_train(**settings, max_iters=12, out_dir="expected")
    run_train(**settings, max_iters=5, recompute=True)
    train_with(init_from="resume", out_dir="run", max_iters=12)
    assert_same_weights("expected", "run", atol=1e-5)
    losses = get_validation_losses(Path("run"))
    assert losses[12] < 0.7 * losses[0]
    assert "other logits with a cache" not in capsys.readouterr().err


@pytest.mark.parametrize("edit", CACHE_EDITS)
def test_edited_model_gets_same_weights_with_fsdp_and_recompute(text, monkeypatch, edit):
    settings = TINY | {"dataset": text, "n_kv_head": 2, "n_layer": 3}
    arguments = format_flags(**settings, shard=True, recompute=True, out_dir="sharded")
    run_python(*TORCHRUN, ROOT / "tests/edited_models.py", edit, *arguments)
    apply_edit(monkeypatch, edit)
    run_train(**settings)
    assert_same_weights("sharded", "run", atol=1e-4)


@pytest.mark.parametrize("edit", ["in-place", "global-state"])
def test_recompute_that_changes_gradients_is_refused_and_never_the_default(text, monkeypatch, edit):
    apply_edit(monkeypatch, edit)
    run_train(dataset=text, recompute=False, out_dir="expected")
    with pytest.raises(ValueError, match="recompute=True changes this model's gradients"):
        run_train(dataset=text, recompute=True)
    monkeypatch.setattr(plan, "MAX_CPU_ACTIVATIONS", 0)
    run_train(dataset=text)
    assert_same_weights("expected", "run")


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ("per-layer-heads", {"0.attn.c_attn": [48, 24, 24], "1.attn.c_attn": [48, 8, 8]}),
        ("shared-kv", {"0.attn.c_attn": [48, 24, 24], "1.attn.c_attn": [48]}),
        ("mla", {"0.attn.c_down": [LATENT_SIZE], "1.attn.c_up": [96], "1.mlp.c_fc": [128, 128]}),
    ],
)
def test_muon_splits_each_layer_by_its_own_head_counts(monkeypatch, edit, expected):
    apply_edit(monkeypatch, edit)
    model = create_random_model(n_kv_head=3)
    row_splits = get_muon_row_splits(model)
    assert {name: row_splits[model.h.get_submodule(name).weight] for name in expected} == expected


@pytest.mark.parametrize(
    ("edit", "head_counts", "element_count"),
    [
        ("block-subclass", "2", 2 * (2 + 2) * 8),
        ("per-layer-heads", "2/1", 2 * (2 + 1) * 8),
        ("shared-kv", "2/0", 2 * 2 * 8),
        ("mla", "1", 2 * LATENT_SIZE),
    ],
)
def test_run_summary_reports_allocated_cache_and_mha_baseline(
    text, monkeypatch, capsys, edit, head_counts, element_count
):
    apply_edit(monkeypatch, edit)
    run_train(dataset=text, n_kv_head=2, max_iters=0)
    expected = f"{head_counts} K/V heads, KV cache of {4 * element_count} B per token in float32"
    assert f"{expected} (MHA: 512 B)" in capsys.readouterr().err


@pytest.fixture
def edited_run(text, monkeypatch):
    with monkeypatch.context() as patch:
        apply_edit(patch, "block-subclass")
        run_train(dataset=text, out_dir="edited")


@pytest.mark.parametrize(
    "settings",
    [
        {"init_from": "resume", "out_dir": "edited", "max_iters": 8},
        {"init_from": "edited", "n_kv_head": 2},
        {"init_from": "edited", "n_kv_head": 2, "max_iters": 0},
        {"init_from": "edited", "eval_only": True},
    ],
    ids=str,
)
def test_other_model_py_cannot_resume_convert_or_evaluate(edited_run, settings):
    with pytest.raises(ValueError, match="computes another function"):
        train_with(**settings)


@pytest.mark.parametrize("settings", [{}, {"n_kv_head": 4}, {"max_iters": 0}], ids=str)
def test_other_model_py_can_fine_tune_or_save_again(edited_run, settings):
    train_with(init_from="edited", out_dir="run", **settings)
    assert load_checkpoint("run").iter == settings.get("max_iters", 1)
    assert not load_file("run/ckpt.pt")["edits"]
