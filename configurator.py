"""A preset file and --key=value arguments, checked against a dataclass of settings.

    python train.py config/gqa8_shakespeare.py --n_kv_head=2

A preset is a Python file of assignments, and the command line overrides it. Each setting's help
is the comment on its line of the dataclass.
"""

import ast
import difflib
import inspect
import math
import re
import runpy
import sys
from collections.abc import Callable, Iterable
from dataclasses import fields
from io import TextIOWrapper
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

ROOT = Path(__file__).parent  # holds config/ and data/, in a checkout and in an install
Settings = dict[str, Any]
NUMBER_PATTERN = re.compile(
    r"(?P<sign>-?)(?P<digits>(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[-+]?\d+)?)(?P<suffix>k?)", re.I
)
TYPE_DESCRIPTIONS: dict[object, str] = {
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    str: "text",
}


class Overrides(Settings):
    layers: list[Settings]  # the keys of each preset, in order, and then of the command line


def format_suggestion(name: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def parse_number(key: str, text: str) -> float | None:
    """Accepts 10_000, 1e4 and 2k (2,048). None if `text` is not a finite number."""
    match = NUMBER_PATTERN.fullmatch(text)
    if not match:
        return None
    if match["sign"]:
        raise ValueError(f"{key} cannot be negative, but is {text}")
    number = float(match["digits"]) * (1024 if match["suffix"] else 1)
    return number if math.isfinite(number) else None


def convert_value(key: str, value: object, hint: object) -> object:
    """Convert a command-line string or a preset's value to the type `hint`."""
    if get_origin(hint) in (Union, UnionType):
        (hint,) = (option for option in get_args(hint) if option is not NoneType)
        if value is None or (hint is not str and str(value).lower() in ("none", "auto")):
            return None
    if get_origin(hint) is tuple:  # numbers are split at commas; a string is one item
        item_hint = get_args(hint)[0]
        if not isinstance(value, list | tuple):
            value = [value] if item_hint is str else re.findall("[^,]+", str(value))
        return tuple(convert_value(key, item, item_hint) for item in value)
    if get_origin(hint) is dict and isinstance(value, dict):
        return value
    text = str(value)
    if get_origin(hint) is Literal:
        if text in get_args(hint):
            return text
        raise ValueError(f"{key} must be one of {', '.join(get_args(hint))}, not {value!r}")
    if hint is str and isinstance(value, str | Path):
        return text
    if hint is bool and text.lower() in ("true", "1", "false", "0"):
        return text.lower() in ("true", "1")
    if hint is int and text.isdecimal():
        return int(text)
    number = parse_number(key, text) if hint in (int, float) else None
    if number is not None and hint is float:
        return number
    if number is not None and number.is_integer():
        return int(number)
    description = TYPE_DESCRIPTIONS.get(hint, f"a {hint} in a preset")
    raise ValueError(f"{key} must be {description}, not {value!r}")


def read_preset(name: str) -> tuple[Path, Settings]:
    """Run a file or a bundled preset. Imports, functions and `_names` are not settings."""
    bundled_paths = {path.stem: path for path in (ROOT / "config").glob("*.py")}
    stem = name.removeprefix("config/").removesuffix(".py")
    path = Path(name) if Path(name).is_file() else bundled_paths.get(stem)
    if path is None:
        raise ValueError(f"no preset {name}. The bundled ones: {', '.join(sorted(bundled_paths))}")
    try:
        namespace = runpy.run_path(str(path))
    except Exception as error:
        raise ValueError(f"{path} does not run: {type(error).__name__}: {error}") from error
    nodes = ast.walk(ast.parse(path.read_bytes()))
    imported = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    return path, {
        key: value
        for key, value in namespace.items()
        if not (
            key.startswith("_") or key in imported or callable(value) or inspect.ismodule(value)
        )
    }


def pop_flag_value(key: str, hint: object, args: list[str]) -> str:
    """The value of a flag without `=`: the next argument, which a boolean flag may omit."""
    if hint in (bool, bool | None):
        has_value = args and args[0].lower() in ("true", "false", "0", "1", "auto")
        return args.pop(0) if has_value else "true"
    if not args or args[0].startswith("--"):
        raise ValueError(f"--{key} needs a value: --{key}=...")
    return args.pop(0)


def parse_args(argv: list[str], *classes: type) -> Settings:
    """The settings that `argv` sets, converted to their types. Defaults are not included.

    If two classes have the same key, the first class gives its type.
    """
    hints = {key: hint for cls in classes[::-1] for key, hint in get_type_hints(cls).items()}

    def parse_setting(key: str, value: object, location: str) -> object:
        if key not in hints:
            raise ValueError(
                f"unknown setting {key} {location}.{format_suggestion(key, hints)} See --help."
            )
        return convert_value(key, value, hints[key])

    presets: list[Settings] = []
    flags: Settings = {}
    args = list(argv)
    while args:
        arg = args.pop(0)
        if arg.startswith("--"):
            key, equals_sign, text = arg[2:].partition("=")
            key = key.replace("-", "_")
            if not equals_sign and key in hints:
                text = pop_flag_value(key, hints[key], args)
            value = parse_setting(key, text, "on the command line")
            flags[key] = flags.get(key, ()) + value if isinstance(value, tuple) else value
        elif "=" in arg and not Path(arg).is_file():
            raise ValueError(f"settings start with two dashes: --{arg.lstrip('-')}")
        else:
            path, values = read_preset(arg)
            preset: Settings = {"out_dir": f"out/{path.stem}"} if "out_dir" in hints else {}
            preset |= {key: parse_setting(key, values[key], f"in {path}") for key in values}
            presets.append(preset)
    layers = [*presets, flags]
    overrides = Overrides(item for layer in layers for item in layer.items())
    overrides.layers = layers
    return overrides


def build_config[T](cls: type[T], settings: Settings) -> T:
    """The dataclass `cls`, from those of the settings that are its fields."""
    return cls(**{key: settings[key] for key in get_type_hints(cls) if key in settings})


def format_usage(*classes: type) -> str:
    lines: dict[str, str] = {}
    for cls in classes:
        comments = dict(re.findall(r"^ +(\w+): .*  # (.*)$", inspect.getsource(cls), re.MULTILINE))
        for field in fields(cls):
            display_forms: dict[object, object] = {None: "auto", "\n": r"'\n'"}
            default = display_forms.get(field.default, field.default)
            if isinstance(default, tuple):
                default = ",".join(map(str, default))
            line = f"  {f'--{field.name}={default}':<34} {comments.get(field.name, '')}"
            lines.setdefault(field.name, line)
    return "\n".join([inspect.getdoc(classes[0]) or "", "", *lines.values()])


def run_command(command: Callable[[Settings], object], *classes: type) -> None:
    """Run a command on sys.argv. A user's mistake ends it with a message, not a traceback."""
    if isinstance(sys.stdout, TextIOWrapper):  # a notebook's is not
        sys.stdout.reconfigure(encoding="utf-8")  # samples can hold any character
    try:
        if {"--help", "-h"} & set(sys.argv[1:]):
            print(format_usage(*classes))
        else:
            command(parse_args(sys.argv[1:], *classes))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as in `| head`
        sys.stdout = None  # or flushing it at exit would print an error
        sys.exit(141)
    except Exception as error:
        is_user_error = isinstance(error, ValueError | OSError | MemoryError | ModuleNotFoundError)
        if sys.flags.dev_mode or not (is_user_error or type(error).__name__ == "OutOfMemoryError"):
            raise  # `python -X dev` shows every traceback
        sys.exit(f"error: {error}")
