"""Each stage of a conversion against a reference, and whole conversions through train.py."""

import json
import shutil
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

import pytest
import torch
from conftest import (
    assert_same_weights,
    create_random_model,
    generate_text,
    load_file,
    run_train,
    to_checkpoint,
    train_with,
)
from torch.nn import functional as F
from torch.testing import assert_close

from nanogqa.conversion import pooling
from nanogqa.conversion.calibration import insert_copy_spans, insert_unseen_tokens
from nanogqa.conversion.distillation import AttentionDistiller, compute_final_hidden_states
from nanogqa.conversion.fisher import compute_fisher_statistics
from nanogqa.conversion.fit import LayerFit
from nanogqa.conversion.layerwise import LayerwiseRunner
from nanogqa.conversion.low_rank import WeightedHeads
from nanogqa.conversion.pooling import Pooling
from nanogqa.conversion.regression import RIDGE_PENALTIES, RegressionBatch, solve_ridge_update
from nanogqa.conversion.resume_state import ResumeState
from nanogqa.conversion.source_text import hard_wrap_passage
from nanogqa.evaluation import quality
from nanogqa.formats.sources import build_model, load_checkpoint
from nanogqa.model import GPT
from nanogqa.tokenizer import Tokenizer, create_char_spec

CPU = torch.device("cpu")
ARCHITECTURES = [
    {"arch": "llama"},
    {"arch": "gpt2"},
    {"arch": "gpt2", "bias": False},
    {"qkv_bias": True},
]


def convert_checkpoint(
    source, n_kv_head, method="fit", step_count=3, seed=0, length=80, dtype=torch.float32
):
    directory = Path(mkdtemp(dir="."))
    return Pooling(
        source, n_kv_head, method, step_count, seed, length, None, CPU, dtype, directory
    ).run()


def convert_model(model, *args, **kwargs):
    return build_model(convert_checkpoint(to_checkpoint(model), *args, **kwargs)).eval()


def repeat_kv_heads(model, n_kv_head):
    config = model.config
    weights = model.state_dict()
    for name in [name for name in weights if "c_attn" in name]:
        q, k, v = weights[name].split(config.qkv_sizes)
        heads = torch.cat([k, v]).unflatten(0, (-1, config.head_dim))
        repeated = heads.repeat_interleave(n_kv_head // config.n_kv_head, dim=0)
        weights[name] = torch.cat([q, repeated.flatten(0, 1)])
    source = replace(
        to_checkpoint(model), config=replace(config, n_kv_head=n_kv_head), weights=weights
    )
    return build_model(source).eval()


def compute_kl(teacher, student, idx):
    log_p = teacher(idx).log_softmax(-1)
    return (log_p.exp() * (log_p - student(idx).log_softmax(-1))).sum(-1).mean().item()


def raise_interrupt(*args):
    raise KeyboardInterrupt


def list_hidden_files(directory):
    return sorted({path.name for path in Path(directory).glob(".*")} - {".lock"})


def load_metrics(directory):
    return list(map(json.loads, Path(directory, "metrics.jsonl").read_text().splitlines()))


# ---- Pooling without data


@pytest.mark.parametrize("method", ["mean", "first", "fit"])
@pytest.mark.parametrize("settings", [*ARCHITECTURES, {"qk_norm": True}])
@pytest.mark.parametrize(("n_kv_head", "repeated_count"), [(2, 6), (1, 3), (3, 6)])
def test_pooling_repeated_heads_is_lossless(method, settings, n_kv_head, repeated_count):
    model = create_random_model(**settings, n_kv_head=n_kv_head)
    idx = torch.randint(50, (2, 30))
    repeated = repeat_kv_heads(model, repeated_count)
    assert_close(repeated(idx), model(idx), atol=1e-4, rtol=0)
    converted = convert_model(repeated, n_kv_head, method, dtype=torch.bfloat16)
    assert_close(converted(idx), model(idx), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["h.1.attn.c_attn.weight", "h.1.attn.c_attn.bias"])
def test_mean_and_first_pool_adjacent_heads(name):
    source = to_checkpoint(create_random_model(arch="gpt2"))
    q, k, v = (part.split(8) for part in source.weights[name].chunk(3))
    groups = [k[:3], k[3:], v[:3], v[3:]]
    expected_mean = torch.cat([*q, *(sum(group) / 3 for group in groups)])
    expected_first = torch.cat([*q, *(group[0] for group in groups)])
    assert_close(convert_checkpoint(source, 2, "mean").weights[name], expected_mean)
    assert_close(convert_checkpoint(source, 2, "first").weights[name], expected_first)


def test_random_pooling_reinitializes_kv_from_the_seed():
    def get_kv_weight(model):
        return model.h[1].attn.c_attn.weight[48:]

    source = create_random_model(arch="gpt2")
    converted = convert_model(source, 2, "random")
    kv = get_kv_weight(converted)
    assert_close(get_kv_weight(convert_model(create_random_model(arch="gpt2"), 2, "random")), kv)
    assert not torch.allclose(get_kv_weight(convert_model(source, 2, "random", seed=1)), kv)
    initial_std = get_kv_weight(GPT(converted.config)).std().item()
    assert kv.std().item() == pytest.approx(initial_std, rel=0.1)
    assert not converted.h[1].attn.c_attn.bias[48:].any()
    assert_close(converted.h[1].attn.c_attn.weight[:48], source.h[1].attn.c_attn.weight[:48])


@pytest.mark.parametrize("method", ["fit", "mean", "first", "random"])
def test_conversion_preserves_dtype_and_legacy_edits(method):
    source = replace(
        to_checkpoint(create_random_model().bfloat16()), edits={"MLP.forward": "0123abcd"}
    )
    converted = convert_checkpoint(source, 2, method)
    assert converted.edits == {"MLP.forward": "0123abcd"}
    assert {weight.dtype for weight in converted.weights.values()} == {torch.bfloat16}


# ---- The layerwise fit


@pytest.mark.parametrize("settings", ARCHITECTURES)
def test_fit_is_lossless_for_heads_equal_up_to_a_change_of_basis(settings):
    model = repeat_kv_heads(create_random_model(**settings, n_kv_head=2), 6)
    idx = torch.randint(50, (2, 30))
    with torch.no_grad():
        for block in model.h:
            pair_scales = torch.randn(6, 1, 4).sign() * (torch.rand(6, 1, 4) + 0.5)
            scales = pair_scales.expand(6, 2, 4).flatten()
            for parameter in block.attn.c_attn.parameters():
                parameter.transpose(0, -1).mul_(torch.cat([1 / scales, scales, scales]))
            block.attn.c_proj.weight.div_(scales)
    assert_close(convert_model(model, 2)(idx), model(idx), atol=1e-3, rtol=0)
    assert (convert_model(model, 2, "mean")(idx) - model(idx)).abs().max() > 0.5


@pytest.mark.parametrize("settings", ARCHITECTURES)
def test_fit_groups_equal_heads_that_are_not_adjacent(settings):
    model = repeat_kv_heads(create_random_model(**settings, n_kv_head=3), 6)
    idx = torch.randint(50, (2, 30))
    expected = model(idx)
    rows = torch.arange(48).view(6, 8)[[0, 2, 4, 3, 5, 1]].flatten()
    with torch.no_grad():
        for block in model.h:
            for parameter in block.attn.c_attn.parameters():
                parameter.copy_(parameter[torch.cat([rows, rows + 48, rows + 96])])
            block.attn.c_proj.weight.copy_(block.attn.c_proj.weight[:, rows])
    assert_close(convert_model(model, 3)(idx), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_fused_heads_reach_the_eckart_young_bound(dtype):
    heads = torch.randn(1, 3, 4, 20, dtype=dtype)
    projections = torch.randn(1, 3, 9, 4, dtype=dtype)
    importance = torch.tensor([[1.0, 30.0, 0.2]], dtype=torch.float64)
    groups = torch.tensor([[0, 1, 2]])
    shared, new_projections = WeightedHeads(heads, projections, importance).fuse_groups(groups)
    weight = importance[..., None, None].sqrt() / projections.norm(dim=(2, 3), keepdim=True)
    expected = weight * projections @ heads
    actual = weight * new_projections[:, 0] @ shared
    assert_close(
        (actual - expected).norm(), torch.linalg.svdvals(expected.flatten(0, 2))[4:].norm()
    )


@pytest.mark.parametrize("qkv_index", range(3))
def test_fitted_weights_stay_bounded_if_q_k_or_v_is_zero(qkv_index):
    model = create_random_model()
    model.h[0].attn.c_attn.weight.data.chunk(3)[qkv_index].zero_()
    assert max(weight.abs().max() for weight in convert_model(model, 2).parameters()) < 100


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_fisher_statistics_match_a_backward_pass_through_the_whole_model(arch):
    model = create_random_model(arch=arch)
    tokens = torch.randint(50, (3, 41))
    with torch.no_grad():
        statistics = compute_fisher_statistics(LayerwiseRunner(model, CPU, torch.float32), tokens)

    activations = []
    for block in model.h:
        for layer in (block.attn.c_attn, block.attn.c_proj):
            layer.register_forward_hook(lambda _, args, output: activations.append(output))
    moments = []
    for grad in torch.autograd.grad(model(tokens[:, :-1], tokens[:, 1:]), activations):
        grad = grad[:, 1:].flatten(0, 1)
        moments.append(sum(torch.outer(row, row) / row.norm() for row in grad))
    for layer, qkv_moment, output_moment in zip(
        statistics, moments[::2], moments[1::2], strict=True
    ):
        assert_close(layer.qkv_diagonal, qkv_moment.diag(), rtol=1e-3, atol=1e-7)
        assert_close(layer.output_matrix, output_moment, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("head_index", [0, 4])
def test_closed_form_preserves_the_only_head_that_affects_the_loss(head_index):
    """All heads write equally large outputs, but lm_head reads only those of one head."""
    model = create_random_model(n_layer=1, tie_embeddings=False)
    with torch.no_grad():
        model.h[0].attn.c_proj.weight.copy_(0.2 * torch.eye(48))
        model.h[0].mlp.c_proj.weight.zero_()
        model.wte.weight.mul_(4)
        model.lm_head.weight.mul_(4 * (torch.arange(48) // 8 == head_index))
    idx = torch.randint(50, (8, 80))
    without_attention = deepcopy(model)
    without_attention.h[0].attn.c_proj.weight.data.zero_()
    kl = compute_kl(model, convert_model(model, 1, step_count=0), idx)
    assert kl < 0.1 * compute_kl(model, without_attention, idx)


def test_adam_steps_lower_the_error_of_the_closed_form(monkeypatch):
    model = create_random_model()
    idx = torch.randint(50, (8, 80))
    monkeypatch.setattr(AttentionDistiller, "train", lambda *args: False)
    trained_kl = compute_kl(model, convert_model(model, 1, step_count=20), idx)
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: None)
    closed_form_kl = compute_kl(model, convert_model(model, 1, step_count=20), idx)
    assert trained_kl < 0.95 * closed_form_kl


def test_single_token_sequences_lower_the_error_at_position_0(monkeypatch):
    model = create_random_model(block_size=1024)
    idx = torch.arange(model.config.vocab_size)[:, None]
    monkeypatch.setattr(AttentionDistiller, "train", lambda *args: False)

    def compute_error():
        return (convert_model(model, 1, step_count=8, length=1024)(idx) - model(idx)).norm()

    error = compute_error()
    monkeypatch.setattr(pooling, "select_single_token_sequences", lambda tokens: tokens[1:])
    assert error < 0.9 * compute_error()


def generate_regression_batches(true_update, batch_count):
    """Inputs of unequal variance. Every tenth token is an outlier, with weight 0."""
    for _ in range(batch_count):
        inputs = torch.randn(2, 200, 8) * torch.linspace(1, 4, 8)
        residuals = inputs @ true_update.T
        residuals[:, ::10] = 1e3
        token_weights = torch.ones(2, 200)
        token_weights[:, ::10] = 0
        yield RegressionBatch(inputs, residuals, token_weights)


def test_ridge_update_matches_analytic_shrinkage_for_independent_inputs():
    true_update = torch.randn(5, 8)
    variance = torch.linspace(1, 4, 8) ** 2
    validation, *batches = generate_regression_batches(true_update, 40)
    shrinkage = variance / (variance + min(RIDGE_PENALTIES) * (variance + 0.1 * variance.mean()))
    update = solve_ridge_update(batches, validation, torch.float32)
    assert (update - true_update * shrinkage).norm() < 0.05 * update.norm()


def test_ridge_update_is_zero_if_it_raises_the_validation_error():
    true_update = torch.randn(5, 8)
    validation = next(generate_regression_batches(-true_update, 1))
    batches = generate_regression_batches(true_update, 5)
    assert not solve_ridge_update(batches, validation, torch.float32).any()


# ---- Distillation


def test_distillation_step_matches_adafactor_on_the_whole_model():
    teacher = create_random_model()
    student = convert_model(teacher, 2, "mean")
    idx = torch.randint(50, (4, 30))
    expected = deepcopy(student)
    parameters = [parameter for block in expected.h for parameter in block.attn.parameters()]
    targets = teacher(idx)[:, ::2].softmax(-1).flatten(0, 1).detach()
    F.cross_entropy(expected(idx)[:, ::2].flatten(0, 1), targets).backward()
    torch.optim.Adafactor(parameters, eps=(1e-15, 1e-3)).step()

    with torch.no_grad():
        outputs = compute_final_hidden_states(LayerwiseRunner(teacher, CPU, torch.float32), [idx])
        runner = LayerwiseRunner(student, CPU, torch.float32)
        AttentionDistiller(runner, [idx], outputs).train_step(0)
    assert_close(student.state_dict(), expected.state_dict())


def test_distillation_lowers_kl_on_unseen_text(trained, monkeypatch):
    source = load_checkpoint(trained)
    teacher = build_model(source).eval()
    idx = torch.tensor(source.tokenizer.encode(generate_text(100, seed=1))[:1024]).view(-1, 32)

    def compute_converted_kl():
        converted = convert_checkpoint(source, 1, step_count=30, length=32)
        return compute_kl(teacher, build_model(converted).eval(), idx)

    distilled_kl = compute_converted_kl()
    monkeypatch.setattr(AttentionDistiller, "train", lambda *args: False)
    assert distilled_kl < 0.8 * compute_converted_kl()


@pytest.mark.parametrize("stored_dtype", [torch.float32, torch.bfloat16])
def test_distillation_is_reverted_if_validation_loss_rises(trained, monkeypatch, stored_dtype):
    source = load_checkpoint(trained)
    source.weights = {name: weight.to(stored_dtype) for name, weight in source.weights.items()}

    def randomize_weights(self, batch_index):
        for weight in self.attention_layers.parameters():
            weight.normal_()

    monkeypatch.setattr(AttentionDistiller, "train_step", randomize_weights)
    reverted = convert_checkpoint(source, 1, length=32).weights
    monkeypatch.setattr(AttentionDistiller, "train", lambda *args: True)
    assert_close(reverted, convert_checkpoint(source, 1, length=32).weights, atol=0, rtol=0)


# ---- Calibration data


def test_only_unseen_ids_are_inserted_in_proportion_to_their_number():
    tokens = torch.randint(50, (16, 1025))
    assert torch.equal(insert_unseen_tokens(tokens, 50, [], 0.5), tokens)
    result = insert_unseen_tokens(tokens, 100, [], 0.5)
    inserted = result[result != tokens]
    assert len(inserted) / tokens.numel() == pytest.approx(0.25, abs=0.03)
    assert set(inserted.tolist()) == set(range(50, 100))


def test_special_ids_are_not_inserted():
    tokens = torch.randint(17, 50, (16, 1024))
    assert insert_unseen_tokens(tokens, 50000, [], 0.3).min() < 17
    assert insert_unseen_tokens(tokens, 50000, list(range(17)), 0.3).min() == 17


def test_hard_wrap_breaks_long_lines_and_preserves_words():
    text = "The river rises in the northern hills. " * 12 + "\n\n    return sea"
    tokenizer = Tokenizer(create_char_spec(sorted(set(text))))
    wrapped = tokenizer.decode(hard_wrap_passage(tokenizer, tokenizer.encode(text)))
    assert wrapped.split() == text.split()
    assert wrapped.endswith("\n\n    return sea")
    assert max(map(len, wrapped.split("\n"))) <= 80


def test_copy_spans_include_long_distances():
    tokens = torch.arange(32 * 1024).view(32, 1024) + 10**6
    insert_copy_spans(tokens, 10**6)
    distances = []
    for sequence in tokens:
        ids, counts = sequence.unique(return_counts=True)
        distances += [(sequence == token).nonzero().diff(dim=0).sum() for token in ids[counts > 1]]
    assert max(distances) > 500


# ---- Through train.py


def test_n_kv_head_flag_converts_and_fit_loses_less_than_mean(trained, capsys):
    loss_increase = {}
    for method in ("fit", "mean"):
        train_with(init_from=trained, n_kv_head=1, pool=method, out_dir=method, fit_iters=60)
        first, *_, last = (line for line in load_metrics(method) if "val_loss" in line)
        loss_increase[method] = first["val_loss"] - first["source_val_loss"]
        assert last["iter"] == 8  # 5% of the source's steps
        labels = [line.split(":")[0] for line in capsys.readouterr().out.splitlines()]
        assert labels == [
            "before pooling",
            f"after pooling ({method})",
            "against the source",
            "after uptraining",
        ]
    assert loss_increase["fit"] < 0.1 * loss_increase["mean"]
    assert load_file("fit/ckpt.pt")["model_args"]["n_kv_head"] == 1


def test_source_limits_n_kv_head_and_fixes_the_other_model_settings(trained, capsys):
    settings = {"n_kv_head": 2, "block_size": 8, "n_layer": 9, "pool": "mean", "max_iters": 0}
    train_with(init_from=trained, **settings, out_dir="a")
    assert "n_layer=2 (not 9)" in capsys.readouterr().err
    with pytest.raises(ValueError, match="has 2 K/V heads"):
        train_with(init_from="a", n_kv_head=4)
    with pytest.raises(ValueError, match="choose from 1, 2, 4"):
        train_with(init_from=trained, n_kv_head=3)
    train_with(init_from="a", block_size=64, max_iters=0, out_dir="b")
    model_args = load_file("b/best.pt")["model_args"]
    assert (model_args["n_kv_head"], model_args["block_size"]) == (2, 32)
    assert_close(load_file("a/best.pt")["model"], load_file("b/best.pt")["model"])


@pytest.mark.parametrize("line", ["Ann sees Bob.\n", "你好世界天地玄黄宇宙洪荒"])
def test_run_with_deleted_dataset_converts_without_uptraining(line, capsys):
    Path("a.txt").write_text(line * 100)
    run_train(dataset="a.txt", out_dir="source")
    Path("a.txt").unlink()
    settings = {"init_from": "source", "n_kv_head": 2, "fit_iters": 2, "out_dir": "run"}
    with pytest.raises(ValueError, match=r"a\.txt, which no longer exists.*--dataset"):
        train_with(**settings, max_iters=2)
    train_with(**settings)
    assert "Converting without a dataset" in capsys.readouterr().err
    converted = load_checkpoint("run")
    assert (converted.config.n_kv_head, converted.iter) == (2, 0)


def test_uptraining_with_a_teacher_resumes_exactly_without_the_source(trained):
    shutil.copytree(trained, "source")
    settings = {"init_from": "source", "n_kv_head": 1, "fit_iters": 4, "lr_decay_iters": 6}
    settings["dtype"] = "bfloat16"
    train_with(**settings, max_iters=6, out_dir="expected")
    train_with(**settings, max_iters=6, out_dir="no_teacher", distill=0)
    train_with(**settings, max_iters=3, out_dir="run")
    shutil.rmtree("source")
    train_with(init_from="resume", out_dir="run", max_iters=6)
    assert_same_weights("expected", "run")
    teacher_weights = load_file("run/ckpt.pt")["teacher"]["model"]
    assert_close(teacher_weights, load_file(trained / "best.pt")["model"])
    with pytest.raises(AssertionError):
        assert_same_weights("expected", "no_teacher")


# ---- Resuming


def interrupt_call(monkeypatch, owner, method_name, call_number):
    """Raise KeyboardInterrupt in one call of a method. Returns each call's first argument."""
    method = getattr(owner, method_name)
    first_arguments = []

    def record_or_interrupt(self, *args):
        first_arguments.append(args[0])
        if len(first_arguments) == call_number:
            raise KeyboardInterrupt
        return method(self, *args)

    monkeypatch.setattr(owner, method_name, record_or_interrupt)
    return first_arguments


def test_interrupted_fit_resumes_after_the_last_finished_layer(trained, monkeypatch, capsys):
    settings = {"init_from": trained, "n_kv_head": 2, "fit_iters": 10, "max_iters": 0}
    train_with(**settings, out_dir="expected")
    calls = interrupt_call(monkeypatch, LayerFit, "run", 2)
    with pytest.raises(KeyboardInterrupt):
        train_with(**settings, out_dir="run")
    train_with(**settings, out_dir="run")
    assert len(calls) == 3
    assert "after 1 of 2 layers" in capsys.readouterr().err
    assert_same_weights("expected", "run")
    assert Path("run/ckpt.pt").samefile("run/best.pt")
    assert not list_hidden_files("run")
    train_with(init_from="resume", out_dir="run", max_iters=2)
    assert load_file("run/ckpt.pt")["iter"] == 2


def test_interrupted_distillation_resumes_from_the_last_save(trained, monkeypatch):
    settings = {"init_from": trained, "n_kv_head": 1, "fit_iters": 45, "max_iters": 0}
    train_with(**settings, out_dir="expected")
    batch_indices = interrupt_call(monkeypatch, AttentionDistiller, "train_step", 13)
    with pytest.raises(KeyboardInterrupt):
        train_with(**settings, out_dir="run")
    train_with(**settings, out_dir="run")
    assert len(batch_indices) == 13 + 5  # steps 11 to 15 follow the save at step 10
    assert batch_indices[13:16] == batch_indices[10:13]
    assert_same_weights("expected", "run")


def test_resume_state_tolerates_rounding_but_not_a_changed_signature():
    signature = torch.tensor([0.05, 1.25, -3.0])  # the first two are on rounding boundaries
    ResumeState(Path("run"), "key", signature - 1e-6).save("layer-0", [])
    assert "layer-0" in ResumeState(Path("run"), "key", signature + 1e-6)
    assert "layer-0" not in ResumeState(Path("run"), "another key", signature)
    assert "layer-0" not in ResumeState(Path("run"), "key", signature * 1.01)


@pytest.mark.parametrize("init_from", ["source", "run", "run/best.pt"])
@pytest.mark.parametrize(("phase", "max_iters"), [("report", 0), ("report", 4), ("uptraining", 4)])
def test_conversion_interrupted_after_saving_resumes_without_fitting(
    trained, monkeypatch, capsys, init_from, phase, max_iters
):
    settings = {"n_kv_head": 2, "fit_iters": 2, "max_iters": max_iters, "eval_interval": 2}
    train_with(**settings, init_from=trained, out_dir="expected")
    expected_report = capsys.readouterr().out
    shutil.copytree(trained, Path(init_from).parts[0])
    embed = GPT.embed

    def interrupt_after_step_2_is_saved(model, *args):
        path = Path("run/ckpt.pt")
        if model.training and path.exists() and load_file(path)["iter"] == 2:
            raise KeyboardInterrupt
        return embed(model, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if phase == "report":
            patch.setattr(quality, "evaluate_model", raise_interrupt)
        patch.setattr(GPT, "embed", interrupt_after_step_2_is_saved)
        train_with(**settings, init_from=init_from, out_dir="run")
    assert load_checkpoint("run").config.n_kv_head == 2
    monkeypatch.setattr(Pooling, "run", lambda self: pytest.fail("the fit ran again"))
    train_with(**settings, init_from=init_from, out_dir="run")
    assert_same_weights("expected", "run")
    assert capsys.readouterr().out.replace("step 4", "after uptraining") == expected_report
    assert load_metrics("run") == load_metrics("expected")
    assert not list_hidden_files("run")
    assert len(list(Path().glob("run.*"))) == (init_from != "source")


@pytest.mark.parametrize("changed_input", ["weight", "dataset"])
@pytest.mark.parametrize(
    ("owner", "name"), [(AttentionDistiller, "train"), (quality, "evaluate_model")]
)
def test_interrupted_conversion_restarts_if_an_input_changed(
    trained, monkeypatch, changed_input, owner, name
):
    shutil.copy(trained / "best.pt", "source.pt")
    Path("a.txt").write_text(generate_text(200))
    settings = {"init_from": "source.pt", "dataset": "a.txt", "n_kv_head": 2}
    settings |= {"fit_iters": 3, "max_iters": 0}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, raise_interrupt)
        train_with(**settings, out_dir="run")
    if changed_input == "weight":
        saved = load_file("source.pt")
        saved["model"]["h.1.attn.c_attn.weight"][40, 1] += 1
        torch.save(saved, "source.pt")
    else:
        Path("a.txt").write_text(generate_text(200, seed=1))
    train_with(**settings, out_dir="run")
    train_with(**settings, out_dir="expected")
    assert_same_weights("expected", "run")
    assert not list_hidden_files("run")
