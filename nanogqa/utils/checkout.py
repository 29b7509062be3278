"""Makes the root files of a checkout importable as nanogqa.model, nanogqa.train and so on.

The wheel installs those files inside the package, and omits this module.
"""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def alias_root_module(name: str) -> None:
    """Replace the module `name`, such as nanogqa.model, with the root file of the same name."""
    top_level_name = name.removeprefix("nanogqa.")
    root_spec = PathFinder.find_spec(name, [str(ROOT)])
    assert root_spec and root_spec.loader
    top_level_spec = PathFinder.find_spec(top_level_name)
    top_level_path = getattr(
        sys.modules.get(top_level_name), "__file__", top_level_spec and top_level_spec.origin
    )
    if top_level_path and str(Path(top_level_path).resolve()) == root_spec.origin:
        sys.modules[name] = import_module(top_level_name)  # so that model.GPT is nanogqa.GPT
    else:  # `import model` finds nothing, or finds a user's own file
        sys.modules[name] = module_from_spec(root_spec)
        root_spec.loader.exec_module(sys.modules[name])
