"""An alias of the root train.py in a checkout. The wheel installs that file at this path."""

from typing import TYPE_CHECKING

from nanogqa.utils.checkout import alias_root_module

if TYPE_CHECKING:
    from train import *  # noqa: F403

alias_root_module(__name__)
