"""One worker's event file and index for one step."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from otel_ml._faults import warn_once
from otel_ml.store import events, index
from otel_ml.store.checksum import Buffer
from otel_ml.store.disk import DiskFolder
from otel_ml.store.errors import DamagedData
from otel_ml.store.limits import MAX_JSON_BYTES


class StepFiles(NamedTuple):
    event_file: str
    index_file: str
    records: list[Buffer]
    index_json: bytes


def storable(tensors: Mapping[str, Any]) -> tuple[dict[str, NDArray[Any]], dict[str, index.Shape]]:
    """The tensors that an event file can hold, and the shapes of empty ones, which smdebug cannot read."""
    arrays, shapes = {}, {}
    for name, value in tensors.items():
        try:
            array = np.asarray(value)
            if array.size:
                arrays[name] = events.storable(array)
            else:
                shapes[name] = array.shape
        except (TypeError, ValueError) as error:
            warn_once(("unstorable", name), f"{name!r} was not saved: {error}")
    return arrays, shapes


def encode(
    meta: index.Meta,
    stamp: events.Stamp,
    arrays: Mapping[str, NDArray[Any]],
    reductions: Mapping[str, Mapping[str, float]],
    shapes: Mapping[str, index.Shape],
) -> tuple[list[Buffer], bytes]:
    """The records and their index. Reductions go first, where their offsets stay the same between steps."""
    plan = events.plan_reductions(reductions, stamp)
    records: list[Buffer] = [plan.encode(reductions, stamp)]
    spans, offset = [], len(records[0])
    for name, array in arrays.items():
        pieces = events.encode_tensor(name, array, stamp)
        size = sum(map(len, pieces))
        records += pieces
        spans.append((name, (offset, size)))
        offset += size
    return records, index.encode(meta, [_index_entries(plan), index.encode_records(spans)], shapes)


def store(folder: DiskFolder, files: StepFiles, may_exist: bool) -> None:
    """The events go first, so that an index never names what is not there yet."""
    if not (may_exist and folder.exists(files.index_file)):
        folder.put(files.event_file, *files.records)
        folder.put(files.index_file, files.index_json)
        return
    try:
        old = folder.read(files.index_file, MAX_JSON_BYTES)
        merged = index.merge(old, files.index_json, folder.size(files.event_file))
    except DamagedData as error:
        raise OSError(f"cannot add to {files.index_file}: {error}") from None
    folder.append(files.event_file, *files.records)
    folder.put(files.index_file, merged)


@lru_cache(maxsize=8)
def _index_entries(plan: events.ReductionPlan) -> str:
    spans = zip(accumulate(plan.sizes, initial=0), plan.sizes, strict=False)
    return index.encode_records(zip(plan.names, spans, strict=True))
