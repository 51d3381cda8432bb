"""Write to whatever the output is: any terminal, or a pipe that may close.

A command's result goes to stdout and all else to stderr. No colours or other escape codes are written.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sys
from typing import TextIO

from otel_ml._faults import printable

_NARROWEST, _WIDEST = 40, 80
_GLYPHS = "▁▂▃▄▅▆▇█▏▎▍▌▋▊▉µ"
_IN_ASCII = str.maketrans(_GLYPHS, "_.:-=+*#|||||##u")


def width() -> int:
    """The columns to wrap text to."""
    return min(max(shutil.get_terminal_size().columns, _NARROWEST), _WIDEST)


def say(text: str, stream: TextIO | None = None) -> bool:
    """Print a result. Returns False if the reader has gone, as `head` does, which is no error."""
    stream = stream or sys.stdout
    if stream is None:
        return False
    encoding = getattr(stream, "encoding", None) or "utf-8"
    if _GLYPHS.encode(encoding, "ignore").decode(encoding) != _GLYPHS:
        text = text.translate(_IN_ASCII)
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError as error:
        _abandon(stream)
        if not _is_closed_pipe(error):
            raise
        return False
    return True


def aside(text: str) -> None:
    """Print what is no part of the result. If that fails, there is nobody left to tell."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            say(text, sys.stderr)


def warn(message: str) -> None:
    """One line on stderr, whatever the message holds."""
    aside(f"otel-ml: {printable(message)}")


def _is_closed_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and error.errno == errno.EINVAL)


def _abandon(stream: TextIO) -> None:
    """Without this, Python would fail again as it flushes the stream at exit."""
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
