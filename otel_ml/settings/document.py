"""Turn a config file's bytes into a dict, however the file was saved or typed."""

from __future__ import annotations

import json
import re
import site
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from otel_ml.settings import values
from otel_ml.settings.given import Given, SettingError

_MAX_BYTES = 1 << 20

# A list of objects and a // comment are mistakes, but mistakes in JSON, so its parser explains them best.
_JSON_OPENING = re.compile(r"[\s\u200b\ufeff]*(\{|\[\s*[{\]]|//)")

# Strings and comments come first, so that nothing inside them is taken for a slip.
_SLIPS = re.compile(
    r'''"""[\s\S]*?"""|"(?:\\.|[^"\\\n])*"|'{3}[\s\S]*?'{3}|'[^'\n]*'|#.*'''
    r"|(?P<word>\b(?:true|false|null)\b)|(?P<space>[^\S\n]|[\u200b\ufeff])",
    re.IGNORECASE,
)


def load(given: Given) -> tuple[str, dict[str, Any]]:
    """The path of the file that `given` names, and its content."""
    path = values.path(given)
    text = _read(path, given)
    is_json = _JSON_OPENING.match(text)
    try:
        document = _parse(text, json.loads if is_json else _parse_toml)
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise SettingError(
            f"{path} ({given.key}) is not valid {'JSON' if is_json else 'TOML'}: {reason}"
        ) from None
    if not isinstance(document, dict):
        raise SettingError(f"{path} ({given.key}) must hold one JSON object, not a list")
    return path, document


def _read(path: str, given: Given) -> str:
    allowed = "a TOML or JSON file"
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise given.refuse(allowed, "it is over 1 MB")
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise given.refuse(allowed, error.strerror) from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise given.refuse(allowed, f"line {line} is not UTF-8; save the file as UTF-8") from None
    return re.sub(r"\r+\n|\r", "\n", text)


def _parse(text: str, parser: Callable[[str], Any]) -> Any:
    try:
        return parser(text)
    except ValueError:
        return parser(_SLIPS.sub(_mend, text))


def _mend(match: re.Match[str]) -> str:
    """`True` and a no-break space are errors to both parsers, yet neither can mean anything else."""
    return match[0].lower() if match["word"] else " " if match["space"] else match[0]


def _parse_toml(text: str) -> Any:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        if find_spec("tomli") is None:
            _import_from_later_site("tomli")
        import tomli as tomllib
    return tomllib.loads(text)


def _import_from_later_site(name: str) -> None:
    """While Python reads our `.pth` file, the site folders that come after ours are not yet on its path."""
    before = sys.path[:]
    sys.path += [site.getusersitepackages(), *site.getsitepackages()]
    try:
        import_module(name)
    finally:
        sys.path[:] = before
