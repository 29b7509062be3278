"""Shortens a command's start and exit. It acts on import, which must precede torch's."""

import atexit
import gc
import sys

# Importing torch creates many long-lived objects, which the garbage collector would traverse
# repeatedly during the import and again at exit. Triton's must be collected at exit, or its
# bindings report them as leaks.
gc.set_threshold(1_000_000)
atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
