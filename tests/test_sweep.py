import json
import random
import shutil
from pathlib import Path
from statistics import mean

import pytest
from conftest import ROOT, TINY, format_flags, load_file, train_with
from edited_attention import CACHED_ELEMENTS, EDITS

from nanogqa import configurator
from nanogqa.commands import sweep
from nanogqa.commands.sweep import common, intervals, plotting, scratch_report
from nanogqa.commands.sweep.common import SweepConfig
from nanogqa.commands.sweep.grid import build_grid, find_grid_edge
from nanogqa.commands.sweep.pretrained_report import get_added_loss
from nanogqa.training.metrics import append_metrics

SMALL_DECODE = {"decode_batch": 2, "decode_context": 8}


def run_sweep(*args, **settings):
    """Run the command in the directory `s`, and return its results.json."""
    flags = format_flags(**SMALL_DECODE | {"out_dir": "s"} | settings)
    sweep.main(configurator.parse_args([*args, *flags], *sweep.SETTINGS))
    return json.loads(Path("s/results.json").read_text())


def get_checkpoint_mtimes():
    return {path: path.stat().st_mtime_ns for path in Path("s").rglob("ckpt.pt")}


def assert_plots_exist(*names):
    for name in names:
        assert Path(f"s/{name}.png").read_bytes().startswith(b"\x89PNG")
        pdf = Path(f"s/{name}.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
        assert f"({name}.png)" in Path("s/report.md").read_text()


@pytest.fixture
def scratch_settings(text):
    return TINY | {"dataset": text, "heads": 2, "pools": "", "seeds": 1}


@pytest.fixture
def figures(monkeypatch):
    """The figures that a sweep draws, in order."""
    created = []
    create_panels = plotting.create_panels

    def record_figure(*args):
        figure, panels = create_panels(*args)
        created.append(figure)
        return figure, panels

    monkeypatch.setattr(plotting, "create_panels", record_figure)
    return created


def test_a_sweep_reports_every_cell_and_reuses_its_runs(text, capsys):
    overrides = TINY | {"dataset": str(text), "out_dir": "s", "max_iters": 40, "fit_iters": 2}
    overrides |= {"heads": (2,), "pools": ("fit", "mean"), "decode_batch": 3, "decode_context": 36}
    sweep.main(overrides | {"seeds": 1})
    assert "5 of 5 runs remain: about" in capsys.readouterr().err
    mtimes = {path: path.stat().st_mtime_ns for path in Path("s").glob("*/*/ckpt.pt")}
    sweep.main(overrides | {"seeds": 2})
    output = capsys.readouterr()
    assert "5 of 10 runs remain" in output.err
    assert mtimes == {path: path.stat().st_mtime_ns for path in mtimes}

    results = json.loads(Path("s/results.json").read_text())
    for run in results["runs"]:
        saved = load_file(f"s/seed{run['seed']}/kv{run['n_kv_head']}-{run['method']}/ckpt.pt")
        assert saved["val_loss"] == run["val_loss"]
        assert saved["iter"] == (40 if run["method"] == "scratch" else 2)
        assert saved["model_args"]["n_kv_head"] == run["n_kv_head"]
    assert len({run["val_loss"] for run in results["runs"]}) == 10
    assert [row["kv_cache_bytes"] for row in results["decoding"]] == [300 * 512, 300 * 256]
    assert [row["kv_bytes_per_token"] for row in results["best"][:2]] == [512, 256]
    assert Path("s/report.md").read_text().startswith(output.out)
    assert_plots_exist("loss_vs_cache", "curves", "tradeoff")
    train_with(init_from="resume", out_dir="s/seed1337/kv2-scratch", max_iters=45)
    train_with(init_from="s/seed1338/kv4-scratch", out_dir="s/seed1337/kv2-fit", eval_only=True)
    sweep.main(overrides | {"seeds": 2})
    assert json.loads(Path("s/results.json").read_text())["runs"] == results["runs"]
    with pytest.raises(ValueError, match="other max_iters"):
        sweep.main(overrides | {"max_iters": 41})


@pytest.mark.parametrize(
    ("two_head_losses", "one_head_losses", "expected"),
    [
        ([1.01, 1.014], [1.2, 1.2], "2 is the fewest within 0.02 nats of MHA (+0.011 ±0.013)"),
        ([1.01, 1.014], [], "n_kv_head=2 is the fewest"),
        ([1.1, 1.1], [1.2, 1.2], "keep MHA"),
        ([1.0, 1.016], [1.2, 1.2], "About --seeds=4 would"),  # 3.18 x 0.0099 / sqrt(4) < 0.02
    ],
)
def test_recommendation_accounts_for_seed_variance(two_head_losses, one_head_losses, expected):
    losses = {4: [1.0, 1.002], 2: two_head_losses, 1: one_head_losses}
    assert expected in scratch_report.format_recommendation(losses, 0.02, "MHA")


@pytest.mark.parametrize(
    ("degrees_of_freedom", "expected"),
    [(1, 12.706), (2, 4.303), (3, 3.182), (4, 2.776), (9, 2.262), (30, 2.042), (120, 1.980)],
)
def test_t_quantiles_match_the_published_table(degrees_of_freedom, expected):
    assert intervals.compute_t_quantile(degrees_of_freedom) == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("seed_count", [2, 3, 6])
def test_intervals_cover_the_true_mean_in_95_percent_of_trials(seed_count):
    rng = random.Random(seed_count)
    samples = [[rng.gauss(3, 0.1) for _ in range(seed_count)] for _ in range(3000)]
    estimates = map(intervals.estimate_mean, samples)
    coverage = mean(abs(estimate.mean - 3) < estimate.margin for estimate in estimates)
    assert coverage == pytest.approx(0.95, abs=0.012)


@pytest.mark.parametrize(
    "name",
    ["report.md", "results.json", "settings.json", "tradeoff.png", "curves.pdf", "grid.png"],
)
def test_a_sweep_does_not_overwrite_user_files(text, name):
    Path(name).write_text("{}")
    with pytest.raises(ValueError, match="refusing to overwrite"):
        sweep.main(TINY | {"dataset": str(text), "out_dir": "."})
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [(name, "{}")]


def test_a_sweep_without_conversions_can_match_the_parameters(text):
    overrides = TINY | {
        "dataset": str(text),
        "out_dir": "s",
        "heads": (1,),
        "pools": (),
        "seeds": 1,
    }
    sweep.main(overrides | {"match_parameters": True, "decode_batch": 2, "decode_context": 8})
    runs = json.loads(Path("s/results.json").read_text())["runs"]
    weights = [
        load_file(f"s/seed1337/kv{heads}-scratch/best.pt")["model"].values() for heads in (4, 1)
    ]
    counts = [sum(t.numel() for t in tensors if t.dim() == 2) for tensors in weights]
    assert [run["parameters"] for run in runs] == counts == [counts[0]] * 2
    assert f"{counts[0]:,}" in Path("s/report.md").read_text()


def test_a_sweep_reports_the_allocation_and_parameters_of_an_edited_model(text, monkeypatch):
    monkeypatch.setattr("nanogqa.model.CausalSelfAttention", EDITS["per_layer_heads"])
    overrides = TINY | {"dataset": str(text), "out_dir": "s", "heads": (2,), "pools": ()}
    sweep.main(overrides | {"seeds": 1, "decode_batch": 2, "decode_context": 8})
    row = json.loads(Path("s/results.json").read_text())["decoding"][1]
    assert row["kv_bytes_per_token"] == 4 * CACHED_ELEMENTS["per_layer_heads"]
    weights = load_file("s/seed1337/kv2-scratch/best.pt")["model"].values()
    assert row["parameters"] == sum(weight.numel() for weight in weights if weight.dim() == 2)


def test_a_sweep_scales_a_presets_muon_lr_with_learning_rate(text):
    settings = TINY | {"dataset": text, "out_dir": "s", "heads": 1, "pools": "", "seeds": 1}
    settings |= {"decode_batch": 2, "decode_context": 8, "learning_rate": 0.005}
    sweep.main(
        configurator.parse_args(["mha_shakespeare", *format_flags(**settings)], *sweep.SETTINGS)
    )
    assert load_file("s/seed1337/kv1-scratch/ckpt.pt")["settings"]["muon_lr"] == 0.01


def test_pretrained_sweep_converts_evaluates_and_reuses_runs(trained, capsys):
    overrides = {"init_from": str(trained), "out_dir": "s", "fit_iters": 4, "decode_batch": 2}
    sweep.main(overrides | {"heads": (2,)})
    mtime = Path("s/kv2/best.pt").stat().st_mtime_ns
    sweep.main(overrides)
    assert Path("s/kv2/best.pt").stat().st_mtime_ns == mtime
    rows = json.loads(Path("s/results.json").read_text())["runs"]
    assert [(row["n_kv_head"], row["kv_bytes_per_token"]) for row in rows] == [
        (heads, 2 * 2 * heads * slot) for heads in (4, 2, 1) for slot in (16, 12)
    ]
    assert rows[0]["kl"] < 1e-4 < rows[-1]["kl"] and all(r["decode_tokens_per_s"] > 0 for r in rows)
    assert "The smallest cache within 0.02 nats" in capsys.readouterr().out
    assert_plots_exist("loss_vs_cache", "tradeoff")


def test_vary_takes_each_arms_best_mean_and_survives_divergence(scratch_settings, capsys, figures):
    settings = scratch_settings | {"seeds": 2, "pools": "mean", "eval_interval": 2}
    results = run_sweep(**settings, vary="learning_rate", values="1e30,1e-4,1e-2,0.01")
    stdout = capsys.readouterr().out
    assert stdout.count("diverged (2 of 2)") == 2 and "edge" not in stdout
    diverged_values = [run["value"] for run in results["runs"] if run["diverged"]]
    assert diverged_values == [1e30] * 4

    def read_losses(value, n_kv_head):
        paths = sorted(Path(f"s/learning_rate={value}").glob(f"*/kv{n_kv_head}-scratch/ckpt.pt"))
        return [load_file(path)["val_loss"] for path in paths]

    cache_plot = figures[0].axes[0].containers[0]
    for index, n_kv_head in enumerate([4, 2]):
        best = results["best"][index]
        first, second = read_losses(0.01, n_kv_head)
        assert mean([first, second]) < mean(read_losses(0.0001, n_kv_head))
        assert (best["value"], best["grid_edge"]) == (0.01, None)
        center = (first + second) / 2
        margin = 12.7062 * abs(first - second) / 2
        assert best["val_loss"] == pytest.approx({"mean": center, "margin": margin}, rel=1e-4)
        assert f"{center:.3f} ±{margin:.3f}" in stdout
        error_bar = cache_plot.lines[2][0].get_segments()[index].flatten().tolist()
        size = 128 * n_kv_head
        assert error_bar == pytest.approx([size, center - margin, size, center + margin], rel=1e-4)
        curve = figures[1].axes[0].lines[index]
        assert list(curve.get_xdata()) == [2, 4, 6]
        assert curve.get_ydata()[-1] == pytest.approx(center)
    assert {run["value"] for run in results["runs"] if run["method"] != "scratch"} == {0.01}
    top_labels = figures[0].axes[2].get_xticklabels(which="both")
    assert [label.get_text() for label in top_labels] == ["2", "4"]
    assert_plots_exist("loss_vs_cache", "curves", "grid", "tradeoff")

    rerun = run_sweep(**settings, vary="learning_rate", values="1e-4,1e-2,1e30")
    assert "0 of 16 runs remain" in capsys.readouterr().err
    assert rerun["runs"] == results["runs"]


def test_the_best_value_has_the_lowest_mean_and_no_diverged_seed(scratch_settings, monkeypatch):
    """The losses are given. For MHA, 0.1 and 0.3 each have a better single run than 0.2."""
    losses = {
        (4, 0.1): [1.0, 2.0],
        (4, 0.2): [1.4, 1.4],
        (4, 0.3): [0.5, 1e9],
        (2, 0.1): [1.5, 1.5],
        (2, 0.2): [1.6, 1.6],
        (2, 0.3): [1.7, 1.7],
    }

    def write_metrics(settings):
        loss = losses[settings["n_kv_head"], settings["dropout"]][settings["seed"] - 1337]
        append_metrics(Path(settings["out_dir"]), {"iter": 6, "val_loss": loss})

    monkeypatch.setattr(common, "run_or_resume", write_metrics)
    results = run_sweep(**scratch_settings | {"seeds": 2}, vary="dropout", values="0.1,0.2,0.3")
    choices = [(arm["value"], arm["grid_edge"]) for arm in results["best"]]
    assert choices == [(0.2, None), (0.1, "lowest")]
    report = Path("s/report.md").read_text()
    assert "0.1 (edge)" in report and "diverged (1 of 2)" in report
    assert "For n_kv_head=2, the best dropout is at the edge of the grid. Add a lower" in report


def test_vary_reuses_the_runs_of_a_sweep_without_it(scratch_settings, capsys):
    run_sweep(**scratch_settings)
    mtimes = get_checkpoint_mtimes()
    results = run_sweep(**scratch_settings, vary="n_layer", values="1,2")
    output = capsys.readouterr()
    assert "2 of 4 runs remain" in output.err
    assert mtimes.items() < get_checkpoint_mtimes().items()
    for arm in results["best"]:
        assert arm["kv_bytes_per_token"] == 64 * arm["n_kv_head"] * arm["value"]
        assert arm["val_loss"]["margin"] is None
    assert "one seed, so no confidence interval" in output.out and "±" not in output.out


@pytest.mark.parametrize(
    ("flags", "expected_muon_lrs"), [({}, [0.01, 0.04]), ({"muon_lr": 0.05}, [0.05, 0.05])]
)
def test_a_varied_learning_rate_scales_muon_lr_as_a_flag_does(flags, expected_muon_lrs):
    preset = {"out_dir": "s", "learning_rate": 0.01, "muon_lr": 0.02}
    config = SweepConfig(vary="learning-rate", values=("2e-2,5e-3",))
    grid = build_grid(config, [preset, flags], {})
    assert [point.train_settings["muon_lr"] for point in grid] == expected_muon_lrs


@pytest.mark.parametrize(
    ("key", "values", "expected_edges"),
    [
        ("weight_decay", "1,0,0.1", {0: None, 0.1: None, 1: "highest"}),
        ("warmup_iters", "auto,1k,10", {10: "lowest", 1024: "highest", None: None}),
        ("qk_norm", "false,true", {False: None, True: None}),
        ("optimizer", "muon,adamw", {"muon": None, "adamw": None}),
    ],
)
def test_values_are_typed_and_only_numbers_have_edges(key, values, expected_edges):
    grid = build_grid(SweepConfig(vary=key, values=(values,)), [{"out_dir": "s"}], {})
    assert {point.value: find_grid_edge(point.value, grid) for point in grid} == expected_edges


@pytest.mark.parametrize(
    ("key", "values", "message"),
    [
        ("learning_rat", "1", "Did you mean learning_rate"),
        ("learning_rate", "", "give both vary and values"),
        ("", "1,2", "give both vary and values"),
        ("learning_rate", "1e-3,fast", "learning_rate must be a number, not 'fast'"),
        ("learning_rate", "1e-3,0", "learning_rate must be above 0"),
        ("n_embd", "32,34", "n_head=4 must divide n_embd=34"),
        ("optimizer", "muon,sgd", "must be one of"),
        ("seed", "1,2", "vary=seed is not supported"),
        ("batch_size", "2,4", "Set --eval_iters=0"),
        ("fit_iters", "2,4", "affects only conversions"),
    ],
)
def test_an_invalid_grid_is_refused_before_any_write(scratch_settings, key, values, message):
    with pytest.raises(ValueError, match=message):
        run_sweep(**scratch_settings, vary=key, values=values)
    assert not Path("s").exists()


def test_a_sweep_in_which_everything_diverges_reports_it_and_fails(scratch_settings, capsys):
    with pytest.raises(ValueError, match="diverged for every n_kv_head"):
        run_sweep(**scratch_settings | {"pools": "mean"}, learning_rate=1e30)
    assert capsys.readouterr().out.count("diverged (1 of 1)") == 2


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_the_table_and_plots_precede_timing(
    is_pretrained, scratch_settings, trained, monkeypatch, capsys
):
    def raise_memory_error(*args):
        raise MemoryError

    monkeypatch.setattr(common, "measure_decoding", raise_memory_error)
    pretrained_settings = {"init_from": trained, "pool": "mean", "heads": 2}
    with pytest.raises(MemoryError):
        run_sweep(**pretrained_settings if is_pretrained else scratch_settings)
    stdout = capsys.readouterr().out
    assert "Added loss" in stdout and Path("s/report.md").read_text().startswith(stdout)
    assert json.loads(Path("s/results.json").read_text())["runs"]
    assert_plots_exist("loss_vs_cache")


def test_mha_cache_size_comes_from_the_formula_for_an_edited_model(scratch_settings, monkeypatch):
    monkeypatch.setattr("nanogqa.model.CausalSelfAttention", EDITS["per_layer_heads"])
    baseline = run_sweep(**scratch_settings)["best"][0]
    assert baseline["kv_bytes_per_token"] == 4 * 2 * (4 + 1) * 8
    assert baseline["mha_kv_bytes_per_token"] == 4 * 2 * (4 + 4) * 8
    report = Path("s/report.md").read_text()
    assert "62.5%" in report and "Added loss is over n_kv_head=4" in report


def test_pretrained_sweep_varies_the_uptraining_rate(trained, text, capsys):
    settings = {"init_from": trained, "pool": "mean", "heads": 2, "vary": "learning_rate"}
    settings |= {"values": "1e-7,3e-3,1e30"}
    with pytest.raises(ValueError, match="affects only uptraining"):
        run_sweep(**settings)
    results = run_sweep(**settings, dataset=text, max_iters=10)
    slow, best, diverged = (candidate["loss"] for candidate in results["grid"])
    assert best < slow and diverged is None
    assert [(row["value"], row["grid_edge"]) for row in results["runs"][2:]] == [(3e-3, None)] * 2
    assert load_file(f"{results['runs'][2]['model']}/ckpt.pt")["settings"]["learning_rate"] == 3e-3
    assert "diverged" in capsys.readouterr().out
    assert_plots_exist("loss_vs_cache", "curves", "tradeoff")


def copy_released_sweep(name):
    """Copy a sweep that b4ecd65 ran to `s`, without the runs that a test repeats.

    Returns the results.json of the whole sweep.
    """
    shutil.copytree(ROOT / "tests/released/b4ecd65", ".", dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/released/b4ecd65-sweeps" / name, "s")
    return json.loads(Path("s/results.json").read_text())


def test_a_released_sweep_continues_with_its_own_recipe():
    released = copy_released_sweep("scratch")
    mtimes = get_checkpoint_mtimes()
    settings = TINY | {"dataset": "input.txt", "n_layer": 1, "n_head": 2, "n_embd": 8}
    settings |= {"max_iters": 20, "learning_rate": 0.01, "pools": "mean", "seeds": 2}
    for _ in range(2):
        results = run_sweep(**settings)
    assert mtimes.items() < get_checkpoint_mtimes().items()
    expected, actual = (
        {
            (run["seed"], run["n_kv_head"], run["method"]): run["val_loss"]
            for run in contents["runs"]
        }
        for contents in (released, results)
    )
    assert actual == pytest.approx(expected, abs=2e-3)


def test_a_released_pretrained_sweep_continues():
    released = copy_released_sweep("pretrained")
    settings = {"init_from": "run", "pool": "mean", "learning_rate": 0.005, "device": "cpu"}
    with pytest.raises(ValueError, match="other data"):
        run_sweep(**settings)
    results = run_sweep(**settings, dataset="input.txt")
    for expected, actual in zip(released["runs"], results["runs"], strict=True):
        assert get_added_loss(actual) == pytest.approx(get_added_loss(expected), abs=2e-3)
