"""Stands for the root file configurator.py, which the wheel holds in this place."""

from typing import TYPE_CHECKING

from nanogqa.checkout import become_root_file

if TYPE_CHECKING:
    from configurator import *  # noqa: F403

become_root_file(__name__)
