"""Each diff in docs/architecture.md, applied to model.py in a copy of the checkout."""

import ast
import json
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from conftest import ROOT, TINY, format_flags, run_python

from nanogqa.commands import export

MODEL_SOURCE = (ROOT / "model.py").read_text()
DIFFS = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
MHA_ENTRY_SIZES = [8] * 16  # the cached vectors of a token: 2 layers x (K, V) x 4 heads of size 8


@dataclass
class Edit:
    engine: str  # the one that a CPU selects
    settings: dict = field(default_factory=dict)
    entry_sizes: list = field(default_factory=lambda: MHA_ENTRY_SIZES)

    @property
    def changes_cache(self):
        return self.entry_sizes != MHA_ENTRY_SIZES


EDITS = {  # in the page's order
    "qk-norm": Edit("torch", {"unit_qk": True}),
    "window": Edit("torch", {"window": 5}),
    "relu2": Edit("numba"),
    "in-place": Edit("numba"),
    "soft-cap": Edit("numba"),
    "layer-heads": Edit("numba", {"layer_kv_heads": "4,1"}, [8] * (2 * 4 + 2 * 1)),
    "shared-kv": Edit("torch", {}, [8] * (2 * 4)),
    "mla": Edit("torch", {"kv_rank": 12}, [12 + 8] * 2),
}
DIFF_BY_NAME = dict(zip(EDITS, DIFFS, strict=True))


def apply_diff(text, diff):
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        before, after = ("".join(x[1:] for x in lines if x[0] != sign) for sign in "+-")
        assert text.count(before) == 1, before
        text = text.replace(before, after)
    return text


def run_edited_model(model_source, dataset, settings):
    for name in ("train.py", "sample.py", "configurator.py"):
        shutil.copy(ROOT / name, name)
    ignore = shutil.ignore_patterns("inference", "__pycache__")
    shutil.copytree(ROOT / "nanogqa", "nanogqa", ignore=ignore)
    Path("nanogqa/inference").symlink_to(ROOT / "nanogqa/inference")  # reuses the built kernels
    Path("model.py").write_text(model_source)
    settings = TINY | {"dataset": dataset, "max_iters": 60, "block_size": 32} | settings
    script = ROOT / "tests/run_edited_model.py"
    stdout = run_python(script, *format_flags(**settings), PYTHONPATH=str(Path.cwd())).stdout
    return json.loads(stdout.splitlines()[-1])


def assert_decoding_matches_uncached(result, engine):
    expected = result["uncached"]
    assert len(set(expected)) > 3
    assert result["generate"] == expected
    assert result["single"]["tokens"] == [expected]
    for name in ("shared", "torch", "int8"):
        assert result[name]["tokens"] == [expected[:16]] * 3
    for name in ("single", "shared", "int8"):
        assert result[name]["engine"] == engine
        assert result[name]["stderr"].count("Falling back") == (engine == "torch")
        assert "another function" not in result[name]["stderr"]


def assert_cache_bytes(result, entry_sizes):
    token_counts = {"single": 32, "shared": 12 + 3 * 16, "int8": 12 + 3 * 16}
    for name, token_count in token_counts.items():
        entry_bytes, mha_bytes = (
            sum(size + 4 if name == "int8" else 4 * size for size in sizes)
            for sizes in (entry_sizes, MHA_ENTRY_SIZES)
        )
        assert result[name]["kv_bytes_per_token"] == entry_bytes
        assert result[name]["kv_cache_bytes"] == token_count * entry_bytes
        assert result[name]["mha_kv_cache_bytes"] == token_count * mha_bytes


@pytest.mark.parametrize("name", EDITS)
def test_edit_trains_decodes_and_converts_or_is_rejected(name, text):
    edit = EDITS[name]
    diff = DIFF_BY_NAME[name]
    assert len(re.findall(r"^[+-]", diff, re.MULTILINE)) <= (26 if edit.changes_cache else 10)
    result = run_edited_model(apply_diff(MODEL_SOURCE, diff), text, edit.settings)
    assert "other logits with a cache" not in result["train_stderr"]
    assert result["trained"]["val_loss"] < 1.5  # from 3.3
    assert edit.settings.items() <= result["trained"]["config"].items()
    assert_decoding_matches_uncached(result["trained"], edit.engine)
    assert_cache_bytes(result["trained"], edit.entry_sizes)

    if name == "in-place":  # it computes what the stock model computes
        assert result["export_error"] is None
    else:
        assert re.match(r"ValueError: .*model\.py", result["export_error"])
        assert not Path("exported").exists()
        with pytest.raises(ValueError, match=r"model\.py"):  # under the stock model.py
            export.main({"init_from": "run", "out_dir": "exported"})

    if edit.changes_cache:
        assert re.match(r"(SystemExit|ValueError): .*model\.py", str(result["conversion_error"]))
    else:
        assert result["conversion_error"] is None
    if name not in ("layer-heads", "mla"):  # shared-kv converts with --pool=mean
        assert (edit.settings | {"n_kv_head": 2}).items() <= result["converted"]["config"].items()
        assert_decoding_matches_uncached(result["converted"], edit.engine)


def rename_private_names(source):
    """Rename every local variable, and every function that no other product file mentions."""
    paths = [*ROOT.glob("nanogqa/**/*.py"), ROOT / "train.py", ROOT / "sample.py"]
    other_code = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    public_names = {node.attr for node in other_code if isinstance(node, ast.Attribute)}
    public_names |= {node.name for node in other_code if isinstance(node, ast.alias)}
    public_names |= {"forward", "generate"}
    tree = ast.parse(source)
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    private_names = {node.name for node in functions if "__" not in node.name} - public_names
    assert {"make_norm", "decode_tokens", "apply_top_p"} <= private_names
    for function in functions:
        variables = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
        local_names = {node.id for node in variables if isinstance(node.ctx, ast.Store)}
        local_names -= {argument.arg for argument in function.args.args}
        for node in variables:
            if node.id in local_names:
                node.id += "_renamed"
    return re.sub(rf"\b({'|'.join(private_names)})\b", r"\1_renamed", ast.unparse(tree))


def test_renaming_locals_and_private_functions_changes_nothing(text):
    result = run_edited_model(rename_private_names(MODEL_SOURCE), text, {})
    assert_decoding_matches_uncached(result["trained"], "numba")
    assert_cache_bytes(result["trained"], MHA_ENTRY_SIZES)
    assert result["conversion_error"] is None
    assert result["export_error"] is None
    export.main({"init_from": "run", "out_dir": "stock"})  # under the stock model.py
    for name in ("model.safetensors", "config.json"):
        assert Path("stock", name).read_bytes() == Path("exported", name).read_bytes()
