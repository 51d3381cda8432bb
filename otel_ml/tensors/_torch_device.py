"""Summarise tensors where they are, with torch operations that never wait for the device.

No shape depends on a value, which rules out `item`, `nonzero`, `bincount` and indexing by a mask. Tensors of
one type are worked on together, so launches grow with the number of values, and not with that of tensors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from otel_ml.tensors import _torch_layouts as layouts
from otel_ml.tensors import _torch_packs as packing
from otel_ml.tensors import _torch_private as private
from otel_ml.tensors import _torch_streams as streams
from otel_ml.tensors._host import complete, summarize_values
from otel_ml.tensors._moments import Moments, combine, from_sums
from otel_ml.tensors._numpy_values import from_dense
from otel_ml.tensors._slots import FLOAT32, FLOAT64, Format, from_counts
from otel_ml.tensors._torch_values import exact_float, host_view
from otel_ml.tensors.summary import EMPTY, Summary

_FORMATS = {torch.float32: (FLOAT32, torch.int32), torch.float64: (FLOAT64, torch.int64)}
_PACKED_AS_THEY_ARE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# A tensor's table of counts has a row for each sign. Its first columns count what belongs to no bucket.
_NAN, _INF, _ZERO, _BUCKETS = range(4)
_FIRST_BUCKET = {FLOAT32: 8 * -149 - 1, FLOAT64: 8 * -1022 - 1}
_SUMS = 7  # For each row of a pack.


class _Entry(NamedTuple):
    """What the host knows of a tensor."""

    place: int
    size: int  # Of what it stores.
    zeros: int
    repeats: int
    magnitudes: bool


class _Group(NamedTuple):
    """How to read the share of a transfer that some tensors of one type have."""

    entries: list[_Entry]
    outputs: slice
    format: Format | None  # None if the outputs are the values themselves.
    owners: list[int]  # Of each row of sums.


class Batch:
    """The summaries of some tensors of one device, on their way to the host in a single transfer."""

    def __init__(self, device: torch.device, tensors: dict[int, torch.Tensor]) -> None:
        self._places = list(tensors)
        self._groups: list[_Group] = []
        outputs: list[torch.Tensor] = []
        by_type: dict[torch.dtype, dict[int, layouts.Stored]] = {}
        for place, tensor in tensors.items():
            if (local := layouts.unwrap(tensor)) is None:
                continue
            stored = layouts.take_apart(local)
            if layouts.needs_copy(tensor):  # At once, or a quantised model would be held in full precision.
                with private.unobserved():
                    self._groups.append(_launch({place: stored}, local.dtype, device, outputs))
            else:
                by_type.setdefault(local.dtype, {})[place] = stored
        with private.unobserved():
            self._groups += [_launch(members, dtype, device, outputs) for dtype, members in by_type.items()]
            self._types = [(str(output.dtype).removeprefix("torch."), output.nbytes) for output in outputs]
            self._buffer, self._moment = _fetch(outputs, device)

    def ready(self) -> bool:
        return self._moment is None or self._moment.passed()

    def result(self) -> dict[int, Summary]:
        if self._moment is not None:
            self._moment.wait()
        data, start, outputs = host_view(self._buffer, "uint8"), 0, []
        for dtype, size in self._types:
            outputs.append(data[start : start + size].view(dtype))
            start += size
        summaries = dict.fromkeys(self._places, EMPTY)
        with np.errstate(all="ignore"):
            for group in self._groups:
                read = _read_values if group.format is None else _read_measures
                for entry, stored in zip(group.entries, read(group, outputs[group.outputs]), strict=True):
                    summaries[entry.place] = complete(stored, entry.zeros, entry.repeats, entry.magnitudes)
        return summaries


def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return bool(getattr(torch.xpu.get_device_properties(device), "has_fp64", False))
    return device.type in ("cpu", "cuda")


# On the device


def _launch(
    members: dict[int, layouts.Stored], dtype: torch.dtype, device: torch.device, outputs: list[torch.Tensor]
) -> _Group:
    """Queue the work of tensors of one type, and append what must be fetched to `outputs`."""
    entries = [
        _Entry(place, sum(block.numel() for block in each.blocks), each.zeros, each.repeats, dtype.is_complex)
        for place, each in members.items()
    ]
    pieces = (
        (owner, piece)
        for owner, each in enumerate(members.values())
        for piece in each.pieces(packing.PACK_SIZE)
    )
    widest = torch.float64 if has_float64(device) else torch.float32
    exact = torch.float64 if dtype.is_complex else exact_float(dtype)
    start, owners = len(outputs), list[int]()
    if exact.itemsize > widest.itemsize:  # Rounding wide integers or magnitudes could change their buckets.
        outputs += [piece.to(torch.complex64) if dtype.is_complex else piece for _, piece in pieces]
        return _Group(entries, slice(start, len(outputs)), None, owners)
    format = _FORMATS[exact][0]
    counter = torch.int32 if max(each.size for each in entries) < 2**31 else torch.int64
    outputs.append(tables := torch.zeros(len(entries), 2 * _width(format), dtype=counter, device=device))
    for pack in packing.packs(((owner, _as_floats(piece, exact)) for owner, piece in pieces), math.nan):
        values = pack.values.to(exact)
        _count(values, pack.owners, tables)
        outputs.append(_sums(_widen(values) if widest == torch.float64 else values))
        owners += pack.owners.tolist()
    return _Group(entries, slice(start, len(outputs)), format, owners)


def _as_floats(piece: torch.Tensor, exact: torch.dtype) -> torch.Tensor:
    if piece.dtype in _PACKED_AS_THEY_ARE:
        return piece
    if piece.is_complex():
        real, imaginary = (_widen(part.to(exact_float(part.dtype))) for part in (piece.real, piece.imag))
        return torch.hypot(real, imaginary)
    return piece.to(exact)


def _width(format: Format) -> int:
    return _BUCKETS + 8 * (format.bias + 1) - _FIRST_BUCKET[format]


def _count(values: torch.Tensor, owners: NDArray[np.int64], tables: torch.Tensor) -> None:
    """Add each row's values to its owner's table."""
    format, integer = _FORMATS[values.dtype]
    first, last = int(owners[0]), int(owners[-1])
    given = np.concatenate([format.carries, (owners - first) * tables.shape[1]])
    sent = streams.upload(given.astype(f"i{integer.itemsize}"), values.device)
    cells = _cells(values, sent[:8]).add_(sent[8:, None]).view(-1)
    tables[first : last + 1].view(-1).index_add_(0, cells, tables.new_ones(1).expand(cells.shape))


def _cells(values: torch.Tensor, carries: torch.Tensor) -> torch.Tensor:
    """Where each value is counted in a flattened table."""
    format, integer = _FORMATS[values.dtype]
    bits = values.view(integer)
    magnitude = bits & torch.iinfo(integer).max
    if format == FLOAT32:  # A subnormal is its bits times 2**-149. Its exponent may go below zero here.
        cells = magnitude.to(torch.float32).view(integer).sub_(149 << format.mantissa_bits)
        cells = torch.where(magnitude < format.smallest_normal, cells, magnitude)
    else:
        cells = magnitude.clamp(min=format.smallest_normal)
    cells.clamp_(max=format.infinity).sub_(1)
    cells += carries.index_select(0, (cells >> format.shift).bitwise_and_(7).view(-1)).view_as(cells)
    cells >>= format.shift
    cells += _BUCKETS - 8 * format.bias - _FIRST_BUCKET[format]
    cells.masked_fill_(magnitude == 0, _ZERO)
    cells.masked_fill_(magnitude == format.infinity, _INF)
    cells.masked_fill_(magnitude > format.infinity, _NAN)
    return cells.add_(bits < 0, alpha=_width(format))


def _widen(values: torch.Tensor) -> torch.Tensor:
    """Convert to float64, keeping the subnormals that a device in flush-to-zero mode would drop."""
    wide = values.to(torch.float64)
    if values.dtype == torch.float64 or values.is_cuda:  # Torch's CUDA kernels have no such mode.
        return wide
    bits = values.view(torch.int32)
    magnitude = bits & 0x7FFFFFFF
    subnormal = magnitude.to(torch.float64).mul_(2.0**-149).copysign_(wide)
    return torch.where(magnitude < FLOAT32.smallest_normal, subnormal, wide, out=wide)


def _sums(rows: torch.Tensor) -> torch.Tensor:
    """For each row: its finite values' minimum and maximum, then the arguments of `from_sums`."""
    format, integer = _FORMATS[rows.dtype]
    other = (rows.abs() < math.inf).logical_not_()
    size = (rows.shape[1] - other.sum(1, keepdim=True)).to(rows.dtype)
    low = rows.masked_fill(other, math.inf).amin(1, keepdim=True)
    high = rows.masked_fill(other, -math.inf).amax(1, keepdim=True)
    exponent = torch.maximum(low.abs(), high.abs()).view(integer) & format.infinity
    # Some devices divide by way of the reciprocal, which must then be normal too.
    unit = exponent.clamp(format.smallest_normal, format.infinity - 2 * format.smallest_normal)
    unit = unit.view(rows.dtype)
    distances = (rows / unit).masked_fill_(other, 0)
    center = (distances.sum(1, keepdim=True) / size).clamp(low / unit, high / unit)
    total = distances.sub_(center).masked_fill_(other, 0).sum(1, keepdim=True)
    return torch.cat([low, high, size, unit, center, total, distances.square_().sum(1, keepdim=True)], 1)


def _fetch(outputs: list[torch.Tensor], device: torch.device) -> tuple[torch.Tensor, streams.Moment | None]:
    """Start the transfer. Returns its target, and the moment of its end unless it has ended."""
    if not outputs:
        return torch.empty(1, dtype=torch.uint8, device="cpu"), None
    joined = torch.cat([output.view(-1).view(torch.uint8) for output in outputs])
    if not streams.has_events(device):
        return joined.cpu(), None
    moment = streams.fetch(joined)
    return moment.brings, moment


# On the host


def _read_values(group: _Group, outputs: list[NDArray[Any]]) -> Iterator[Summary]:
    values, start = np.concatenate(outputs) if outputs else np.empty(0), 0
    for entry in group.entries:
        own, start = values[start : start + entry.size], start + entry.size
        yield summarize_values(from_dense(own, "Tensor")) if entry.size else EMPTY


def _read_measures(group: _Group, outputs: list[NDArray[Any]]) -> Iterator[Summary]:
    assert group.format is not None
    tables, first = outputs[0].reshape(len(group.entries), 2, -1), _FIRST_BUCKET[group.format]
    sums = (row for output in outputs[1:] for row in output.reshape(-1, _SUMS).tolist())
    by_owner: list[list[list[float]]] = [[] for _ in group.entries]
    for owner, row in zip(group.owners, sums, strict=True):
        by_owner[owner].append(row)
    for entry, table, rows in zip(group.entries, tables, by_owner, strict=True):
        low, high = min((row[0] for row in rows), default=0.0), max((row[1] for row in rows), default=0.0)
        moments = functools.reduce(combine, (from_sums(int(row[2]), *row[3:]) for row in rows), Moments())
        infs = int(table[:, _INF].sum())
        nans = entry.size - moments.size - infs  # The table's count has a pack's filling in it.
        yield from_counts(table[:, _BUCKETS:], first, moments, low, high, nans, infs)
