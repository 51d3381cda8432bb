"""smdebug's index files, which say where each record of a step lies in its event file."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from otel_ml.collections import ModeKeys
from otel_ml.store.errors import DamagedData
from otel_ml.store.limits import MAX_RECORD_BYTES, MAX_STEP, checked_shape, load_json

Span = tuple[int, int]  # A record's offset and size.
Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Meta:
    mode: ModeKeys
    mode_step: int
    event_file: str


def encode_records(records: Iterable[tuple[str, Span]]) -> str:
    return ", ".join([f'{_record_start(name)}{start}, "length": {size}}}' for name, (start, size) in records])


def encode(meta: Meta, records: Iterable[str], shapes: Mapping[str, Shape]) -> bytes:
    """An index file. `records` come from `encode_records`."""
    return (
        f'{{"meta": {{"mode": "{meta.mode.name}", "mode_step": {meta.mode_step}, '
        f'"event_file_name": "{meta.event_file}"}}, "tensor_payload": [{", ".join(filter(None, records))}], '
        f'"shape_payload": [{", ".join(map(_shape_entry, shapes, shapes.values()))}]}}'
    ).encode()


def merge(old: bytes, new: bytes, offset: int) -> bytes:
    """One index for two sets of records of a step, of which the new ones were appended at `offset`."""
    first, second = load_json(old), load_json(new)
    meta = parse_meta(first)
    if meta != parse_meta(second):
        raise DamagedData(f"{meta.event_file} already holds step {meta.mode_step} of mode {meta.mode.name}")
    records = parse_records(first)
    records.update({name: (offset + start, size) for name, (start, size) in parse_records(second).items()})
    shapes = parse_shapes(first) | parse_shapes(second)
    # For smdebug, a shape hides the value of the same name.
    shapes = {name: shape for name, shape in shapes.items() if name not in records}
    # A live reader knows a changed index by its size.
    return encode(meta, [encode_records(records.items())], shapes).ljust(len(old) + 1)


def parse_meta(document: dict[str, Any]) -> Meta:
    match document.get("meta"):
        case {"mode": str(mode), "mode_step": int(step), "event_file_name": str(file)} if (
            mode in ModeKeys.__members__ and 0 <= step <= MAX_STEP
        ):
            return Meta(ModeKeys[mode], step, file)
    raise DamagedData("an index that names no valid mode, step and event file")


def parse_records(document: dict[str, Any]) -> dict[str, Span]:
    try:
        entries = document.get("tensor_payload") or []
        records = {entry["tensorname"]: (entry["start_idx"], entry["length"]) for entry in entries}
    except (KeyError, TypeError):
        raise DamagedData("an index entry without a name, an offset and a length") from None
    for name, (start, size) in records.items():
        if type(name) is not str or type(start) is not int or type(size) is not int:
            raise DamagedData("an index entry of the wrong type")
        if not (0 <= start < 2**62 and 0 <= size <= MAX_RECORD_BYTES + 16):
            raise DamagedData(f"an index entry that is negative or longer than {MAX_RECORD_BYTES} bytes")
    return records


def parse_shapes(document: dict[str, Any]) -> dict[str, Shape]:
    try:
        entries = document.get("shape_payload") or []
        shapes = {entry["tensorname"]: checked_shape(entry["shape"]) for entry in entries}
    except (KeyError, TypeError):
        raise DamagedData("a shape entry without a name and a shape") from None
    if not all(type(name) is str for name in shapes):
        raise DamagedData("a shape entry of the wrong type")
    return shapes


@lru_cache(maxsize=1 << 14)
def _record_start(name: str) -> str:
    return f'{{"tensorname": {json.dumps(name)}, "start_idx": '


@lru_cache(maxsize=1 << 14)
def _shape_entry(name: str, shape: Shape) -> str:
    return json.dumps({"tensorname": name, "originalname": name, "shape": [int(size) for size in shape]})
