"""What a process and its forks know together. A data loader forks anew for every epoch."""

from __future__ import annotations

import mmap
import zlib

_SLOTS = 1024


class SharedSet:
    """Of text, by its hash, in memory that a fork does not copy. It may forget an item, and needs no lock."""

    def __init__(self) -> None:
        self._slots = memoryview(mmap.mmap(-1, 4 * _SLOTS)).cast("I")

    def __contains__(self, text: str) -> bool:
        mark = _mark(text)
        return self._slots[mark % _SLOTS] == mark

    def add(self, text: str) -> None:
        mark = _mark(text)
        self._slots[mark % _SLOTS] = mark

    def discard(self, text: str) -> None:
        if text in self:
            self._slots[_mark(text) % _SLOTS] = 0


def _mark(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace")) or 1


unanswered = SharedSet()  # The backends that were last tried in vain.
