"""Notes: small facts about a run that are neither a step's times nor a tensor's summary.

A reader skips the kinds and keys that it does not know. Above each kind are the keys of its `data`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from otel_ml.collections import ModeKeys
from otel_ml.store import frames
from otel_ml.store.errors import DamagedData
from otel_ml.store.limits import load_json
from otel_ml.store.streams import Cursor, Streams

STREAM = "notes"

# No progress for `seconds` in `phase`, against a `usual` step. `state` is "stalled", "resumed", or with
# several ranks "excused", with an `excuse`. `waiting` for other ranks is true, false, or null if it may be.
# `stack` is outermost first, and `where` its innermost frame of the user's.
STALL = "stall"
# What ended the process. `cause` is "exception", "memory", "interrupt" or "signal", which the program may
# have `handled`. With `error`, `message`, `phase`, `where`, `stack` and `resident` bytes.
FAILURE = "failure"
# Bytes: `resident`, their `limit`, and if there are `accelerators`, each one's `allocated`, `reserved` and
# `peak`.
MEMORY = "memory"
# Totals so far, of those above 0: `traces` and `metrics` not delivered, `files` and `raw` steps not written,
# `series` over the limit, and bytes `pruned`.
DROPPED = "dropped"

# Parameters that are fingerprinted together, once: `key`, `names`, the hash's `method`, and `group`, which is
# the first of the ranks that must hold the same values, or null. Read both with `fingerprints.compare`.
ROSTER = "roster"
# The weights as a train step began: a `roster`'s key, and `hashes`, eight hex digits for each of its names.
FINGERPRINT = "fingerprint"

# The first NaN or Inf of a model, which was at `step - ago`. `where` is "input", "module", "weights",
# "gradient", "loss" or "unknown", and `subject` names it. If known: `operation`, `after` (the layer before),
# `tensor`, its counts `nan`, `inf` and `size`, `batch_finite`, and how many `others` of the parameters are
# hit.
ORIGIN = "origin"
# `modules`: by name, its `activation`, `units`, `rows` (values seen of each), `after`, and either `dead` (the
# share of units that were silent on every row) or `saturated` (the share of values in the flat tails).
UNITS = "units"
# Of parameters whose gradient is not zero: `ratios` of an update's norm to the weights', by name; those that
# are `unchanged` since the last such note; and of these, the `unowned`, which are in no optimizer, and the
# `resting`, whose model is also in evaluation mode. If the optimizer's groups differ, their learning `rates`,
# by parameter.
UPDATES = "updates"
# `compiler` compiled `function` for the `count`th time, in `seconds`. If known: `reason`, and that it
# `gave_up`.
RECOMPILE = "recompile"
# A boosted model's largest `shares` of the total gain, by feature; how many `features` it has, and has
# `used`.
IMPORTANCE = "importance"

# On the first step of a further training in one process, which is `resumed` if its model was trained before.
# With `shared`, instead: optimizers with losses of their own have begun to take turns, as in a GAN.
TRAINING = "training"
# From this step on, other programs leave this one its `own_share` of the time.
LOAD = "load"
# What the setting `rules` chose, by its keys. A later check starts from these.
RULES = "rules"
# What a rule found while the program ran, with the keys that `otel-ml check --json` gives a finding.
FINDING = "finding"


class Note(NamedTuple):
    kind: str
    mode: str | None  # "train", "eval" or "predict", if it is about a step.
    step: int | None
    time: int  # In Unix nanoseconds.
    data: Mapping[str, Any]  # What `json` can write. Numbers may be NaN or infinite.


def encode(notes: Sequence[Note]) -> bytes:
    rows = [(*note[:-1], dict(note.data)) for note in notes]
    return frames.encode(frames.NOTES, ModeKeys.GLOBAL, frames.describe(notes=rows))


class NoteCursor:
    """A place in one worker's notes."""

    def __init__(self, streams: Streams, worker: str) -> None:
        self._source = streams.source
        self._cursor = Cursor(streams, worker, STREAM, frames.NOTES)

    def read(self) -> Iterator[Note]:
        """Those not yet read, in the order of writing."""
        for name, frame in self._cursor.read():
            try:
                yield from _decode(frame.description)
            except DamagedData as error:
                self._source.damaged(name, error)


_TYPES = (str, str | None, int | None, int, dict)


def _decode(description: bytes) -> list[Note]:
    rows = load_json(description).get("notes")
    if not isinstance(rows, list) or not all(map(_is_note, rows)):
        raise DamagedData("a note of the wrong form")
    return [Note(*row[: len(_TYPES)]) for row in rows]


def _is_note(row: object) -> bool:
    return isinstance(row, list) and len(row) >= len(_TYPES) and all(map(isinstance, row, _TYPES))
