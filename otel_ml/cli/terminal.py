"""Write to whatever the output is: any terminal, or a pipe that may close.

A command's result goes to stdout and all else to stderr. No colours or other escape codes are written.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import sys
from collections.abc import Mapping
from typing import IO, Any, TextIO

from otel_ml._faults import printable
from otel_ml._text import finite_or_text

_NARROWEST, WIDEST = 40, 80
# Our own characters, and what stands for each set where it cannot all be encoded.
_IN_ASCII = {"▁▂▃▄▅▆▇█▏▎▍▌▋▊▉": "_.:-=+*#|||||##", "µ": "u"}


def width() -> int:
    """The columns to wrap text to."""
    return min(max(shutil.get_terminal_size().columns, _NARROWEST), WIDEST)


def say(text: str, stream: TextIO | None = None) -> bool:
    """Print a result. Returns False if the reader has gone, as `head` does, which is no error."""
    stream = stream or sys.stdout
    if stream is None:
        return False
    encoding = getattr(stream, "encoding", None) or "utf-8"
    for glyphs, plain in _IN_ASCII.items():
        if glyphs.encode(encoding, "ignore").decode(encoding) != glyphs:
            text = text.translate(str.maketrans(glyphs, plain))
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError as error:
        _abandon(stream)
        if not _is_closed_pipe(error):
            raise
        return False
    return True


def say_json(document: Mapping[str, Any]) -> None:
    """Strict JSON, in ASCII. A number that is not finite becomes a string."""
    say(json.dumps(_strict(document), indent=2, allow_nan=False))


def binary_output() -> IO[bytes]:
    """Stdout, with a buffer of its own, so that a closed pipe leaves nothing to flush at exit."""
    return open(os.devnull if sys.stdout is None else os.dup(sys.stdout.fileno()), "wb")


def aside(text: str) -> None:
    """Print what is no part of the result. If that fails, there is nobody left to tell."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            say(text, sys.stderr)


def warn(message: str) -> None:
    """One line on stderr, whatever the message holds."""
    aside(f"otel-ml: {printable(message)}")


def _strict(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    return finite_or_text(value) if isinstance(value, float) else value


def _is_closed_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and error.errno == errno.EINVAL)


def _abandon(stream: TextIO) -> None:
    """Without this, Python would fail again as it flushes the stream at exit."""
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
