"""An alias of the root model.py in a checkout. The wheel installs that file at this path."""

from typing import TYPE_CHECKING

from nanogqa.utils.checkout import alias_root_module

if TYPE_CHECKING:
    from model import *  # noqa: F403

alias_root_module(__name__)
