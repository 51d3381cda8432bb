"""Write to whatever the output is: any terminal, or a pipe that may close."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import TextIO

_GLYPHS = "▁▂▃▄▅▆▇█▏▎▍▌▋▊▉µ"
_IN_ASCII = str.maketrans(_GLYPHS, "_.:-=+*#|||||##u")


def say(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    if _GLYPHS.encode(encoding, "ignore").decode(encoding) != _GLYPHS:
        text = text.translate(_IN_ASCII)
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def abandon_output() -> None:
    """The reader has gone, as `head` does. Without this, Python would fail again as it flushes at exit."""
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
