"""One process's share of a run folder, which its span and metric exporters fill together."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any, Literal
from weakref import WeakKeyDictionary

from otel_ml._faults import warn_once
from otel_ml.settings import SettingError, resolve
from otel_ml.store import share
from otel_ml.store.writer import RunWriter
from otel_ml_exporters._filing import Filing
from otel_ml_exporters._own_signals import other_metrics, other_spans

Signal = Literal["spans", "metrics"]

_filings: WeakKeyDictionary[RunWriter, Filing] = WeakKeyDictionary()


class SharedRun:
    """The run ends with its recorder, or else when the last exporter that holds it lets go."""

    def __init__(self, out_dir: str | os.PathLike[str] | None) -> None:
        self._share = share.hold(_chosen_folder(out_dir), _given_run_id())

    @property
    def path(self) -> str:
        return self._share.path

    def start(self) -> None:
        self._share.start()

    def write(self, signal: Signal, encode: Callable[[Any], str], data: Any) -> None:
        with self._share.lock:
            if recorded := self._share.recorded:
                data = other_spans(data, recorded) if signal == "spans" else other_metrics(data, recorded)
            if not data:
                return
            line, writer = encode(data), self._share.open()
            if not writer.led and writer not in _filings:
                writer.limit_size(_given_size())
            writer.append_line(signal, line)
            # A recorder keeps the step table and the collections itself, and no step may count twice.
            if not writer.led:
                filing = _filings.get(writer) or _filings.setdefault(writer, Filing())
                (filing.spans if signal == "spans" else filing.metrics)(writer, data)

    def flush(self) -> None:
        if writer := self._share.writer:
            writer.flush()

    def release(self) -> None:
        self._share.release()


def _chosen_folder(out_dir: str | os.PathLike[str] | None) -> str | None:
    """The argument or else the variable, in a spelling that is the same for the same folder."""
    path = os.fsdecode(out_dir or os.environ.get("OTEL_ML_OUT_DIR", "").strip())
    if not path:
        return None
    if re.match(r"s3://[^/]", path):
        return path.rstrip("/")
    if "://" in path or "\0" in path:
        key = "out_dir" if out_dir else "OTEL_ML_OUT_DIR"
        raise ValueError(f"{key} must be a folder or s3://bucket/prefix, not {path!r}")
    return os.path.abspath(os.path.expanduser(path))


def _given_size() -> int | None:
    name = "OTEL_ML_MAX_FOLDER_SIZE"
    try:
        return resolve({}, {name: os.environ.get(name, "")}).max_folder_size
    except SettingError as error:
        warn_once(name, f"{error}; it is ignored")
        return None


def _given_run_id() -> str | None:
    run_id = os.environ.get("OTEL_ML_RUN_ID", "").strip()
    if run_id in (".", "..") or not run_id.isprintable() or {"/", "\\"} & set(run_id):
        warn_once("run id", f"OTEL_ML_RUN_ID must be usable as one folder name, so {run_id!r} is ignored")
        return None
    return run_id or None
