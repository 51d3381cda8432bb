"""Lay many tensors out as the rows of one, so that each operation serves them all.

Launching an operation costs the host as much as an accelerator takes to run it on millions of values.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

# Values worked on at a time: enough to keep an accelerator busy, with temporaries of about 30 bytes each.
PACK_SIZE = 1 << 22

_ROWS_A_PIECE = 4  # On average. More would need less filling, and leave the host more rows to add up.

Piece = tuple[int, torch.Tensor]  # Its owner's number, and 1 to `PACK_SIZE` flat, contiguous values.


class Pack(NamedTuple):
    values: torch.Tensor  # A matrix. Each piece begins a row, and its last row is filled up.
    owners: NDArray[np.int64]  # Of each row.


def packs(pieces: Iterable[Piece], filler: float, width: int | None = None) -> Iterator[Pack]:
    """The pieces, which are of one type and device, in their order."""
    gathered: list[Piece] = []
    size = 0
    for piece in pieces:
        if gathered and size + piece[1].numel() > PACK_SIZE:
            yield _pack(gathered, filler, width)
            gathered, size = [], 0
        gathered.append(piece)
        size += piece[1].numel()
    if gathered:
        yield _pack(gathered, filler, width)


def _pack(pieces: list[Piece], filler: float, width: int | None) -> Pack:
    owners, tensors = zip(*pieces, strict=True)
    sizes = [tensor.numel() for tensor in tensors]
    width = width or -(-sum(sizes) // (_ROWS_A_PIECE * (len(sizes) - 1) + 1))
    gaps = [-size % width for size in sizes]
    filling = tensors[0].new_full((max(gaps),), filler) if any(gaps) else tensors[0]
    fillings = {gap: (filling[:gap],) if gap else () for gap in set(gaps)}
    parts = [part for tensor, gap in zip(tensors, gaps, strict=True) for part in (tensor, *fillings[gap])]
    values = torch.cat(parts) if len(parts) > 1 else parts[0]
    rows = [-(-size // width) for size in sizes]
    return Pack(values.view(-1, width), np.repeat(np.array(owners, np.int64), rows))
