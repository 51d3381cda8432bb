"""One parser for each kind of value. Each takes the value itself, or the text that spells it."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from otel_ml.collections.collection import checked_regexes
from otel_ml.collections.keys import BUILT_IN
from otel_ml.settings.given import Given, is_blank

_BOOLEANS = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}
_MAX_RUN_ID_BYTES = 200  # File systems allow 255.
_NOT_ON_WINDOWS = '<>:"|?*'


def boolean(given: Given) -> bool:
    word = str(given.value).strip().lower()
    if word not in _BOOLEANS:
        raise given.refuse("true, 1, yes or on, or false, 0, no or off")
    return _BOOLEANS[word]


def as_number(value: Any) -> float:
    """NaN, which fails every comparison, for what is not a number."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def whole_number(given: Given, least: int = 0) -> int:
    number = as_number(given.value)
    if not (number >= least and number.is_integer()):
        raise given.refuse(f"a whole number, {least} or more")
    return given.value if type(given.value) is int else int(number)


def interval(given: Given) -> int:
    return whole_number(given, least=1)


def step_range(given: Given) -> range:
    """Both ends count."""
    value = given.value
    if isinstance(value, range) and value and value.step == 1 and value.start >= 0:
        return value
    text = "-".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    match = re.fullmatch(r"\s*([0-9]{1,15})\s*(?:-\s*([0-9]{1,15})\s*)?", text)
    if not (match and (steps := range(int(match[1]), int(match[2] or match[1]) + 1))):
        raise given.refuse("a step's number, or the first and the last as in 100-105")
    return steps


def size(given: Given) -> int:
    """Bytes, or so many of a unit."""
    match = re.fullmatch(r"(.*?)\s*(?:([kmgt])(i?))?b?", str(given.value).strip().lower(), re.DOTALL)
    assert match is not None  # Every part may be empty.
    number = as_number(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    if not 100_000 <= number < math.inf:
        raise given.refuse("a size of 100kB or more, such as 500MB or 2GiB")
    return int(number)


def seconds(given: Given) -> float:
    number = as_number(given.value)
    if not 0 <= number < math.inf:
        raise given.refuse("a number of seconds, 0 or more")
    return number


def items(given: Given) -> list[Given]:
    """The items of a list or of comma-joined text. Anything else is a list of one."""
    value = given.value.split(",") if isinstance(given.value, str) else given.value
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, bytes | Mapping) or not isinstance(value, Iterable):
        return [given]
    return [given.part(item) for item in value if not is_blank(item)]


def steps(given: Given) -> list[int]:
    return [whole_number(item) for item in items(given)]


def name(given: Given) -> str:
    if not isinstance(given.value, str) or is_blank(given.value):
        raise given.refuse("a name")
    return given.value.strip()


def names(given: Given) -> list[str]:
    return [name(item) for item in items(given)]


def workers(given: Given) -> str:
    if (word := str(given.value).strip().lower()) not in ("one", "all"):
        raise given.refuse("one or all")
    return word


def adapters(given: Given) -> frozenset[str]:
    return frozenset(adapter.lower() for adapter in names(given))


def collection_name(given: Given) -> str:
    """Built-in names are known in any letter case. The user's own keep theirs."""
    text = name(given)
    return text.lower() if text.lower() in BUILT_IN else text


def _split_regexes(text: str) -> list[str]:
    """Split at commas, except those that belong to a regex, as in `a{1,3}`, `[,;]`, `(a,b)` and `\\,`."""
    parts, depth = [""], 0
    for token in re.findall(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\{\d*,\d*\}|.", text, re.DOTALL):
        depth += (token == "(") - (token == ")")
        if token == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def regexes(given: Given) -> tuple[str, ...]:
    if isinstance(given.value, str):
        given = given.part(_split_regexes(given.value))
    patterns: list[str] = []
    for item in items(given):
        if not isinstance(item.value, str):
            raise item.refuse("a regular expression as text, or a list of them")
        try:
            patterns += checked_regexes(item.value.strip())
        except ValueError as error:
            raise item.refuse("a regular expression", error.__context__) from None
    return tuple(patterns)


def run_id(given: Given) -> str:
    value = given.value
    text = str(value).strip() if isinstance(value, str | int) and not isinstance(value, bool) else ""
    is_one_name = text not in ("", ".", "..") and text.isprintable() and not {"/", "\\"} & set(text)
    if not is_one_name or len(text.encode()) > _MAX_RUN_ID_BYTES:
        raise given.refuse(f"usable as one folder name (no slashes, at most {_MAX_RUN_ID_BYTES} bytes)")
    if sys.platform == "win32" and set(text) & set(_NOT_ON_WINDOWS):
        raise given.refuse(f"usable as one folder name (on Windows, none of {_NOT_ON_WINDOWS})")
    return text


def path(given: Given) -> str:
    if not isinstance(given.value, str | os.PathLike) or "\0" in os.fsdecode(given.value):
        raise given.refuse("a path")
    return os.path.expanduser(os.fsdecode(given.value).strip())


def out_dir(given: Given) -> str:
    allowed = "a folder or s3://bucket/prefix"
    text = path(given)
    # One slash is enough, because pathlib drops the other. Two letters, because C:/ is a drive.
    url = re.fullmatch(r"([A-Za-z][A-Za-z0-9+.-]+)://?(.*)", text, re.DOTALL)
    if url:
        bucket = url[2].partition("/")[0]
        if url[1].lower() != "s3" or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", bucket):
            raise given.refuse(allowed)
        return f"s3://{url[2].rstrip('/')}"
    try:
        folder = os.path.abspath(text)
    except OSError:
        raise given.refuse(allowed, "it is relative, and the working directory is gone") from None
    existing = nearest_existing(folder)
    if os.path.exists(existing) and not os.path.isdir(existing):
        raise given.refuse(allowed, f"{existing} is a file")
    return folder


def nearest_existing(absolute: str) -> str:
    """The path or the nearest of its parents that exists; failing that its root, such as a missing drive."""
    while not os.path.exists(absolute) and absolute != os.path.dirname(absolute):
        absolute = os.path.dirname(absolute)
    return absolute
