"""One process's share of a run folder, which its span and metric exporters fill together."""

from __future__ import annotations

import os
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
        self._share = share.hold(_chosen_folder(out_dir), _from_variable("run_id"))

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
                writer.limit_size(_from_variable("max_folder_size"))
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
    """The argument or else the variable. Raises SettingError."""
    return resolve({"out_dir": out_dir}, _only("OTEL_ML_OUT_DIR")).out_dir


def _from_variable(setting: str) -> Any:
    try:
        return getattr(resolve({}, _only(f"OTEL_ML_{setting.upper()}")), setting)
    except SettingError as error:
        warn_once(setting, f"{error}; it is ignored")
        return None


def _only(variable: str) -> dict[str, str]:
    """A bad value of a setting that an exporter does not use must not stop it."""
    return {variable: os.environ.get(variable, "")}
