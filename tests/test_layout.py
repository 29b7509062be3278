"""The import order of the packages, the root file aliases and the optional dependencies."""

import ast
import graphlib
from pathlib import Path

from conftest import ROOT, TINY, format_flags, run_python, run_sample

# Each may import only those before it, and itself.
LAYERS = [
    "model", "configurator", "utils", "tokenizer", "formats", "corpus", "inference", "evaluation",
    "conversion", "training", "train", "sample", "commands",
]  # fmt: skip


def build_import_graph():
    """Each nanogqa module -> the nanogqa modules that it imports, including inside functions."""
    paths = [*ROOT.glob("nanogqa/**/*.py"), *ROOT.glob("*.py")]  # a root file replaces its alias
    files = {
        ".".join(p.relative_to(ROOT).with_suffix("").parts)
        .removeprefix("nanogqa.")
        .removesuffix(".__init__"): p
        for p in paths
        if p.stem != "__main__" and p != ROOT / "nanogqa/__init__.py"
    }
    graph = {}
    for module, path in files.items():
        names = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    is_submodule = submodule.removeprefix("nanogqa.") in files
                    names.add(submodule if is_submodule else node.module)
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
        graph[module] = {name for name in files if f"nanogqa.{name}" in names}
    return graph


def test_imports_follow_the_layer_order():
    graph = build_import_graph()
    assert not graph["model"] and "training" in graph["train"]
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
    for module, dependencies in graph.items():
        for dependency in dependencies:
            ranks = [LAYERS.index(name.split(".")[0]) for name in (dependency, module)]
            assert ranks[0] <= ranks[1], f"{module} imports {dependency}"


def test_a_users_own_model_py_is_never_imported():
    for name in ("model", "configurator", "train", "sample"):
        Path(f"{name}.py").write_text("USER = True")
    check = "import model, nanogqa.train, nanogqa.sample; print(model.USER, nanogqa.GPT.__name__)"
    assert run_python("-c", check).stdout == "True GPT\n"


def test_in_a_checkout_both_names_give_one_class():
    assert (
        run_python("-c", "import nanogqa, model; print(nanogqa.GPT is model.GPT)").stdout
        == "True\n"
    )


WITHOUT_OPTIONAL_PACKAGES = """
import runpy, sys
for name in "safetensors huggingface_hub numba matplotlib tokenizers pyarrow transformers".split():
    sys.modules[name] = None
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_core_packages_suffice_and_a_missing_one_names_its_install_command(text):
    run_python("-c", WITHOUT_OPTIONAL_PACKAGES, "train.py", *format_flags(**TINY, dataset=text))
    assert (
        "decode:"
        in run_python("-c", WITHOUT_OPTIONAL_PACKAGES, "sample.py", "--max_new_tokens=9").stdout
    )
    process = run_python(
        "-c", WITHOUT_OPTIONAL_PACKAGES, "sample.py", "--init_from=gpt2", check=False
    )
    assert process.stderr.endswith("pip install huggingface_hub\n")


def test_sampling_needs_no_writable_cache_directory(trained, monkeypatch):
    monkeypatch.setenv("NANOGQA_CACHE", "/dev/null/cache")
    assert len(run_sample(out_dir=trained, compile=True, max_new_tokens=3)["tokens"][0]) == 3
