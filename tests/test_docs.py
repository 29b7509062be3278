"""The docs' Python examples run, and what they quote of model.py is there."""

import re
import shutil
import textwrap

import pytest
from conftest import ROOT, generate_text, run_train

from nanogqa.commands import export

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if find_code_blocks(p, "python")], ids=lambda p: p.name
)
def test_python_examples_run_in_order(page, tmp_path, capsys):
    """A tiny run stands in for GPT-2: a directory of that name takes precedence over the hub."""
    (tmp_path / "a.txt").write_text(generate_text(100))
    run_train(dataset="a.txt", tokenizer="gpt2", block_size=64, max_iters=1)
    shutil.copytree("run", "gpt2")
    export.main({"init_from": "run", "out_dir": "exported"})
    namespace = {}
    for example in find_code_blocks(page, "python"):
        capsys.readouterr()
        exec(example, namespace)
        assert capsys.readouterr().out.strip()


def test_quoted_attention_matches_model_py():
    (quoted,) = find_code_blocks(ROOT / "docs/gqa.md", "py")
    assert textwrap.indent(quoted, 8 * " ") in (ROOT / "model.py").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
