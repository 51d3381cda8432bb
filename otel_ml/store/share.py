"""Brings a process's recorder and its stand-alone exporters to one attempt, whichever of them comes first."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Any

from otel_ml.store.launch import Identity, Origin
from otel_ml.store.layout import DEFAULT_PARENT

if TYPE_CHECKING:
    from otel_ml.store.writer import RunWriter


class Share:
    """The hold of all exporters with one `chosen` folder. With none, they go where the recorder goes."""

    def __init__(self, chosen: str | None, origin: Origin, out_dir: str | None) -> None:
        self.chosen, self.origin = chosen, origin
        self.lock = threading.RLock()
        self.recorded: set[str] = set()  # Runs whose spans and points a recorder writes here by itself.
        self.writer: RunWriter | None = None
        self._out_dir = out_dir  # The recorder's.
        self._working_directory = os.getcwd()
        self._used: tuple[str, str] | None = None  # The launch that has written, and its folder.
        self._holders = 0

    @property
    def path(self) -> str:
        return self.chosen or self._out_dir or self._default(self.origin.identity(), self._working_directory)

    def start(self) -> None:
        """S3 needs a thread, and the first export may come at exit, when it is too late to start one."""
        with self.lock:
            if self.writer is None and self.path.startswith("s3://"):
                self._open().start()

    def open(self) -> RunWriter:
        """The writer, to write with. Hold `lock` meanwhile."""
        if self._used is None and self.writer is not None and not self.writer.led:
            self._open(afresh=self.writer.member.launch != self.origin.identity().launch)
        writer = self._open()
        self._used = writer.member.launch, writer.root
        return writer

    def release(self) -> None:
        with _process.lock:
            self._holders -= 1
            if self._holders:
                return
            del _process.shares[self.chosen]
        self._let_go()

    def _open(self, *, afresh: bool = False) -> RunWriter:
        from otel_ml.store.writer import RunWriter

        if afresh:
            self._let_go()
        if self.writer is None:
            self.writer = RunWriter.shared(self.path, **_settings(self.origin.identity()))
        return self.writer

    def _default(self, identity: Identity, working_directory: str) -> str:
        """A folder that the launch has begun keeps its name, though the run may get another id."""
        if self._used is not None and self._used[0] == identity.launch:
            return self._used[1]
        return default_path(identity, working_directory)

    def _let_go(self) -> None:
        with self.lock:
            writer, self.writer = self.writer, None
            if writer is not None:
                writer.close()

    def _expect(self, origin: Origin, out_dir: str | None) -> None:
        with self.lock:
            if self.writer is not None and self.writer.led:
                self._let_go()
                self._used = None
            elif self.origin.settled is not None:
                return  # It is filing an earlier run, whose last spans may still be on their way.
            if self._used is not None:
                origin.carry_on(self.origin)
            self.origin, self._out_dir = origin, out_dir

    def _follow(self, origin: Origin, writer: RunWriter) -> None:
        if self.chosen in (None, writer.root):
            with self.lock:
                if self.writer is not writer and writer.hold():
                    self._let_go()
                    self.writer = writer
                self.origin = origin
                self.recorded.add(origin.identity().run_id)


def hold(chosen: str | None, run_id: str | None) -> Share:
    """For an exporter, which calls `release` once. `run_id` counts only where there is no recorder."""
    with _process.lock:
        share = _process.shares.get(chosen)
        if share is None:
            share = Share(chosen, _process.origin or Origin(run_id), _process.out_dir)
            if _process.origin is not None and _process.writer is not None:
                share._follow(_process.origin, _process.writer)
            _process.shares[chosen] = share
        share._holders += 1
        return share


def announce(origin: Origin | None, out_dir: str | None = None) -> None:
    """Say that a recorder has started, and may come to write; or with None, that it has ended."""
    with _process.lock:
        if _process.origin is not None:
            _process.origin.end()
        if origin is not None:
            origin.begin(out_dir)
        _process.origin, _process.out_dir, _process.writer = origin, out_dir, None
        for share in _process.shares.values():
            if origin is not None:
                share._expect(origin, out_dir)


def lead(origin: Origin, out_dir: str | None, working_directory: str, upload_timeout: float) -> RunWriter:
    """The recorder's writer. The exporters' attempt becomes its own, unless another recorder had that."""
    from otel_ml.store.writer import RunWriter

    identity = origin.settle()
    with _process.lock:
        if out_dir is None:
            default = _process.shares[None]._default if None in _process.shares else default_path
            out_dir = default(identity, working_directory)
        writer = RunWriter.leading(out_dir, **_settings(identity), upload_timeout=upload_timeout)
        _process.writer = writer
        for share in _process.shares.values():
            share._follow(origin, writer)
        return writer


def default_path(identity: Identity, working_directory: str) -> str:
    return os.path.join(working_directory, DEFAULT_PARENT, identity.run_id)


def _settings(who: Identity) -> dict[str, Any]:
    return {"run_id": who.run_id, "launch": who.launch, "worker": who.worker, "num_workers": who.world_size}


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.shares: dict[str | None, Share] = {}
        # The running recorder's.
        self.origin: Origin | None = None
        self.out_dir: str | None = None
        self.writer: RunWriter | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self.lock, self.writer = threading.RLock(), None
        for share in self.shares.values():
            share.lock, share.writer = threading.RLock(), None


_process = _Process()
