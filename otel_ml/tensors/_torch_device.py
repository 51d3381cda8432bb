"""Summarise tensors where they are, with torch operations that never wait for the device.

No shape depends on a value, which rules out `item`, `nonzero`, `bincount` and indexing by a mask.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from otel_ml.tensors import _torch_layouts as layouts
from otel_ml.tensors import _torch_private as private
from otel_ml.tensors._host import complete, summarize_values
from otel_ml.tensors._moments import Moments, combine, from_sums
from otel_ml.tensors._numpy_values import from_dense
from otel_ml.tensors._slots import FLOAT32, FLOAT64, Format, from_counts
from otel_ml.tensors._torch_values import exact_float, host_view
from otel_ml.tensors.summary import EMPTY, Summary

# Values worked on at a time: enough to fill an accelerator, with temporaries of some tens of megabytes.
PIECE_SIZE = 1 << 20

_FORMATS = {torch.float32: (FLOAT32, torch.int32), torch.float64: (FLOAT64, torch.int64)}

# A table of counts has a row for each sign. Its first columns count what belongs to no bucket.
_NAN, _INF, _ZERO, _BUCKETS = range(4)
_FIRST_BUCKET = {FLOAT32: 8 * -149 - 1, FLOAT64: 8 * -1022 - 1}


class _Entry(NamedTuple):
    """How to read one tensor's share of a transfer."""

    outputs: slice
    format: Format | None  # None if the outputs are the values themselves.
    zeros: int
    repeats: int
    magnitudes: bool


class Batch:
    """The summaries of some tensors of one device, on their way to the host in a single transfer."""

    def __init__(self, device: torch.device, tensors: dict[int, torch.Tensor]) -> None:
        self._entries: dict[int, _Entry | None] = {}
        outputs: list[torch.Tensor] = []
        for place, tensor in tensors.items():
            local = layouts.unwrap(tensor)
            self._entries[place] = None if local is None else _launch(local, outputs)
        self._types = [(str(output.dtype).removeprefix("torch."), output.nbytes) for output in outputs]
        with private.unobserved():
            self._buffer, self._event = _fetch(outputs, device)

    def ready(self) -> bool:
        return self._event is None or bool(self._event.query())

    def result(self) -> dict[int, Summary]:
        if self._event is not None:
            self._event.synchronize()
        data, start, outputs = host_view(self._buffer, "uint8"), 0, []
        for dtype, size in self._types:
            outputs.append(data[start : start + size].view(dtype))
            start += size
        with np.errstate(all="ignore"):
            return {
                place: _read(entry, outputs) if entry else EMPTY for place, entry in self._entries.items()
            }


def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return bool(getattr(torch.xpu.get_device_properties(device), "has_fp64", False))
    return device.type in ("cpu", "cuda")


def _launch(tensor: torch.Tensor, outputs: list[torch.Tensor]) -> _Entry:
    """Queue a tensor's work on its device, and append what must be fetched to `outputs`."""
    stored, start = layouts.take_apart(tensor), len(outputs)
    widest = torch.float64 if has_float64(tensor.device) else torch.float32
    exact = torch.float64 if tensor.is_complex() else exact_float(tensor.dtype)
    format = None
    with private.unobserved():
        if exact.itemsize <= widest.itemsize:
            format = _FORMATS[exact][0]
            outputs += _measure(stored, exact, widest, tensor.device)
        else:  # Rounding wide integers or magnitudes to float32 could change their buckets.
            pieces = stored.pieces(PIECE_SIZE)
            outputs += [piece.to(torch.complex64) if piece.is_complex() else piece for piece in pieces]
    return _Entry(slice(start, len(outputs)), format, stored.zeros, stored.repeats, tensor.is_complex())


def _measure(
    stored: layouts.Stored, exact: torch.dtype, widest: torch.dtype, device: torch.device
) -> list[torch.Tensor]:
    """The table of counts, then each piece's sums."""
    format = _FORMATS[exact][0]
    size = sum(block.numel() for block in stored.blocks)
    table = torch.zeros(2 * _width(format), dtype=torch.int32 if size < 2**31 else torch.int64, device=device)
    one, outputs = table.new_ones(1), [table]
    for piece in stored.pieces(PIECE_SIZE):
        if piece.is_complex():
            real, imaginary = (_widen(part.to(exact_float(part.dtype))) for part in (piece.real, piece.imag))
            piece = torch.hypot(real, imaginary)
        piece = piece.to(exact)
        table.index_add_(0, _cells(piece), one.expand(len(piece)))
        outputs.append(_sums(_widen(piece) if widest == torch.float64 else piece))
    return outputs


def _width(format: Format) -> int:
    return _BUCKETS + 8 * (format.bias + 1) - _FIRST_BUCKET[format]


def _cells(piece: torch.Tensor) -> torch.Tensor:
    """Where each value is counted in the flattened table."""
    format, integer = _FORMATS[piece.dtype]
    bits = piece.view(integer)
    magnitude = bits & torch.iinfo(integer).max
    if format == FLOAT32:  # A subnormal is its bits times 2**-149. Its exponent may go below zero here.
        lifted = magnitude.to(torch.float32).view(integer) - (149 << format.mantissa_bits)
        below = torch.where(magnitude < format.smallest_normal, lifted, magnitude)
    else:
        below = magnitude.clamp(min=format.smallest_normal)
    below = below.clamp_(max=format.infinity).sub_(1)
    carries = _carries(piece.dtype).to(piece.device, non_blocking=True)
    below += carries.index_select(0, (below >> format.shift) & 7)
    cells = (below >> format.shift).add_(_BUCKETS - 8 * format.bias - _FIRST_BUCKET[format])
    cells.masked_fill_(magnitude == 0, _ZERO)
    cells.masked_fill_(magnitude == format.infinity, _INF)
    cells.masked_fill_(magnitude > format.infinity, _NAN)
    return cells.add_(bits < 0, alpha=_width(format))


@functools.cache
def _carries(dtype: torch.dtype) -> torch.Tensor:
    """Kept on the host, where it outlives every copy in flight. No stream has to wait for another's copy."""
    format, integer = _FORMATS[dtype]
    return torch.tensor(format.carries, dtype=integer, device="cpu")


def _widen(piece: torch.Tensor) -> torch.Tensor:
    """Convert to float64, keeping the subnormals that a device in flush-to-zero mode would drop."""
    wide = piece.to(torch.float64)
    if piece.dtype == torch.float64:
        return wide
    bits = piece.view(torch.int32)
    magnitude = bits & 0x7FFFFFFF
    subnormal = magnitude.to(torch.float64).mul_(2.0**-149).copysign_(wide)
    return torch.where(magnitude < FLOAT32.smallest_normal, subnormal, wide)


def _sums(piece: torch.Tensor) -> torch.Tensor:
    """The finite values' minimum and maximum, then the arguments of `from_sums`."""
    format, integer = _FORMATS[piece.dtype]
    other = piece.isfinite().logical_not_()
    size = (len(piece) - other.sum()).to(piece.dtype)
    low, high = piece.masked_fill(other, math.inf).amin(), piece.masked_fill(other, -math.inf).amax()
    exponent = torch.maximum(low.abs(), high.abs()).view(integer) & format.infinity
    # Some devices divide by way of the reciprocal, which must then be normal too.
    unit = exponent.clamp(format.smallest_normal, format.infinity - 2 * format.smallest_normal).view(
        piece.dtype
    )
    distances = (piece / unit).masked_fill_(other, 0)
    center = (distances.sum() / size).clamp(low / unit, high / unit)
    distances.sub_(center).masked_fill_(other, 0)
    return torch.stack([low, high, size, unit, center, distances.sum(), distances.square_().sum()])


def _fetch(outputs: list[torch.Tensor], device: torch.device) -> tuple[torch.Tensor, Any]:
    """Start the transfer. Returns its target, and an event that marks its end unless it has ended."""
    if not outputs:
        return torch.empty(1, dtype=torch.uint8, device="cpu"), None
    joined = torch.cat([output.view(torch.uint8) for output in outputs])
    backend: Any = getattr(torch, device.type, None)
    if not hasattr(backend, "Event"):
        return joined.cpu(), None
    buffer, event = joined.to("cpu", non_blocking=True), backend.Event()
    if hasattr(backend, "current_stream"):
        event.record(backend.current_stream(device))
    else:
        event.record()
    return buffer, event


def _read(entry: _Entry, outputs: list[NDArray[Any]]) -> Summary:
    own = outputs[entry.outputs]
    if entry.format is not None:
        stored = _assemble(entry.format, own[0].reshape(2, -1), [sums.tolist() for sums in own[1:]])
    else:
        stored = summarize_values(from_dense(np.concatenate(own), "Tensor")) if own else EMPTY
    return complete(stored, entry.zeros, entry.repeats, entry.magnitudes)


def _assemble(format: Format, table: NDArray[Any], rows: list[list[float]]) -> Summary:
    low, high = min((row[0] for row in rows), default=0.0), max((row[1] for row in rows), default=0.0)
    moments = functools.reduce(combine, (from_sums(int(row[2]), *row[3:]) for row in rows), Moments())
    nans, infs = int(table[:, _NAN].sum()), int(table[:, _INF].sum())
    return from_counts(table[:, _BUCKETS:], _FIRST_BUCKET[format], moments, low, high, nans, infs)
