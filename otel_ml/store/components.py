"""Components' statistics. Each process keeps its totals in one small file, which it replaces as they grow.

So they are exact however many spans were sampled out or pruned. `folding` joins the files of past processes.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from otel_ml.store import layout
from otel_ml.store.errors import DamagedData
from otel_ml.store.folder import open_folder
from otel_ml.store.limits import MAX_JSON_BYTES, load_json
from otel_ml.store.watch import DAMAGE, Source
from otel_ml.tensors.summary import EMPTY, SCALE, Buckets, Summary, merge

if TYPE_CHECKING:
    from otel_ml.store.run import Run

MODES = ("predict", "eval", "train")  # In the order in which they are shown.
# After so many seconds without a call, a process begins a new file. So one that is much older is final.
LONGEST_PAUSE = 12 * 3600
FILE = re.compile(r"([^/]+)/components-(?:[0-9a-f]+|folded-([0-9]{1,20}))\.json")

_READINGS = 3
_WIDEST = 64 << SCALE  # No bucket of a duration lies farther from one second.


class ComponentStats(NamedTuple):
    """The calls of one component, in one pipeline and mode. Times are in seconds."""

    pipeline: str
    name: str
    mode: str
    errors: int = 0
    duration: Summary = EMPTY
    first_item: Summary = EMPTY  # How long its streams took to yield something.
    share: float | None = None  # Of its pipeline's time. Calls that overlap can take more than all of it.
    recursive: float = 0.0  # The time of the calls that were inside another of its own.

    @property
    def is_pipeline(self) -> bool:
        return self.name == self.pipeline

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.duration.count

    @property
    def sum(self) -> float:
        return self.duration.mean * self.count if self.count else 0.0

    @property
    def taken(self) -> float:
        """What it took of its pipeline's time."""
        return max(self.sum - self.recursive, 0.0)

    @property
    def p50(self) -> float:
        return self.duration.quantile(0.5)

    @property
    def p95(self) -> float:
        return self.duration.quantile(0.95)

    @property
    def p99(self) -> float:
        return self.duration.quantile(0.99)

    @property
    def max(self) -> float:
        return self.duration.max

    def __repr__(self) -> str:
        fields = ("pipeline", "name", "mode", "count", "errors")
        shown = [f"{key}={getattr(self, key)!r}" for key in fields]
        shown += [f"{key}={getattr(self, key):.3g}" for key in ("p50", "p95", "p99")]
        return f"ComponentStats({', '.join(shown)})"


class Filed(NamedTuple):
    """One file's contents."""

    rows: list[ComponentStats]
    ended: bool = False  # It will not be replaced.
    holds: Sequence[str] = ()  # The files that were folded into it, and may yet lie beside it.


def together(rows: Iterable[ComponentStats]) -> ComponentStats:
    """Their calls as one, under the first's names."""
    rows = list(rows)
    return rows[0]._replace(
        errors=sum(row.errors for row in rows),
        duration=merge(row.duration for row in rows),
        first_item=merge(row.first_item for row in rows),
        recursive=sum(row.recursive for row in rows),
    )


def merged(rows: Iterable[ComponentStats]) -> list[ComponentStats]:
    """One for each pipeline, name and mode, with its share. Stages follow their pipeline, slowest first."""
    groups: dict[tuple[str, str, str], list[ComponentStats]] = {}
    for row in rows:
        groups.setdefault((row.pipeline, row.name, row.mode), []).append(row)
    joined = [group[0] if len(group) == 1 else together(group) for group in groups.values()]
    whole = {(row.pipeline, row.mode): row.taken for row in joined if row.is_pipeline}

    def place(row: ComponentStats) -> tuple[Any, ...]:
        total = whole.get((row.pipeline, row.mode), 0)
        return MODES.index(row.mode), -total, row.pipeline, not row.is_pipeline, -row.taken, row.name

    return [
        row._replace(share=row.taken / total if (total := whole.get((row.pipeline, row.mode))) else None)
        for row in sorted(joined, key=place)
    ]


def file_of(worker: str, token: str) -> str:
    """A worker that is named after its process id may have the name of an earlier one, but not its token."""
    return f"{layout.WORKERS}/{worker}/components-{token}.json"


def folded_name(rank: str, number: int) -> str:
    return f"{rank}/components-folded-{number}.json"


def folding_of(name: str) -> int:
    """The number of a folded file, of which a rank's highest counts. 0 for any other."""
    return int(match[2] or 0) if (match := FILE.fullmatch(name)) else 0


def encode(rows: Iterable[ComponentStats], *, ended: bool = False, holds: Sequence[str] = ()) -> bytes:
    listed = [
        {
            **{key: getattr(row, key) for key in ("pipeline", "name", "mode", "errors", "recursive")},
            **{key: _plain(each) for key in ("duration", "first_item") if (each := getattr(row, key)).count},
        }
        for row in rows
    ]
    return json.dumps({"components": listed, "ended": ended, "holds": holds}, separators=(",", ":")).encode()


def decode(data: bytes) -> Filed:
    try:
        document = load_json(data)
        rows = [_row(**fields) for fields in document["components"]]
        return Filed(rows, document.get("ended") is True, [str(name) for name in document.get("holds", ())])
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise DamagedData(f"not the statistics of components ({error})") from None


def read(run: Run, worker: str | None = None) -> list[ComponentStats]:
    """Those of one worker, or of all together."""
    run._stored.check_worker(worker)
    return _read(run._stored.source, worker)


def read_attempt(location: str) -> list[ComponentStats]:
    """For a process that knows its attempt's folder, whatever has begun there since."""
    return _read(Source(open_folder(location)), None)


def _read(source: Source, worker: str | None) -> list[ComponentStats]:
    for _ in range(_READINGS):
        names = _names(source, worker)
        contents = list(source.folder.read_each([f"{layout.WORKERS}/{n}" for n in names], MAX_JSON_BYTES))
        if not any(isinstance(data, FileNotFoundError) for data in contents):  # Or it was folded meanwhile.
            break
    files = {}
    for name, data in zip(names, contents, strict=True):
        try:
            if isinstance(data, Exception):
                raise data
            files[name] = decode(data)
        except DAMAGE as error:
            source.damaged(f"{layout.WORKERS}/{name}", error)
    held = {name for each in files.values() for name in each.holds}
    return merged(row for name, each in files.items() if name not in held for row in each.rows)


def _names(source: Source, worker: str | None) -> list[str]:
    own, folded = [], {}
    for name in sorted(source.folder.files(layout.WORKERS, 2), key=lambda name: (folding_of(name), name)):
        if (match := FILE.fullmatch(name)) and worker in (None, layout.decode_worker(match[1])):
            if match[2]:
                folded[match[1]] = name
            else:
                own.append(name)
    return [*own, *folded.values()]


def _plain(summary: Summary) -> dict[str, Any]:
    figures = {key: getattr(summary, key) for key in ("min", "max", "mean", "std")}
    return {**figures, "offset": summary.positive.offset, "counts": list(summary.positive.bucket_counts)}


def _row(
    pipeline: str,
    name: str,
    mode: str,
    errors: int,
    duration: Any,
    first_item: Any = None,
    recursive: Any = 0.0,
    **later: object,
) -> ComponentStats:
    if not (isinstance(pipeline, str) and isinstance(name, str) and mode in MODES and _is_count(errors)):
        raise ValueError("a name, mode or count is impossible")
    if not 0 <= recursive < math.inf:
        raise ValueError("a time is impossible")
    first = EMPTY if first_item is None else _summary(first_item)
    return ComponentStats(pipeline, name, mode, errors, _summary(duration), first, recursive=float(recursive))


def _summary(fields: Any) -> Summary:
    least, most, mean, std = figures = [float(fields[key]) for key in ("min", "max", "mean", "std")]
    offset, counts = fields["offset"], tuple(fields["counts"])
    placed = type(offset) is int and -_WIDEST < offset < _WIDEST - len(counts)
    timed = 0 < least <= most and all(0 <= each < 2**64 for each in figures)
    if not (placed and timed and all(map(_is_count, counts)) and (count := sum(counts))):
        raise ValueError("a histogram is impossible")
    l2 = math.sqrt(count) * math.hypot(mean, std)
    return Summary(count, least, most, mean, std, l2, 0, 0, 0, SCALE, Buckets(offset, counts), Buckets())


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63
