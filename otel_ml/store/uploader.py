"""Send a spool to S3, on a thread of its own."""

from __future__ import annotations

import threading
import time

from otel_ml import _faults
from otel_ml._text import shell_word
from otel_ml._threads import Background
from otel_ml.store import attempts, step_files
from otel_ml.store.disk import DiskFolder
from otel_ml.store.errors import DamagedData
from otel_ml.store.folder import is_s3
from otel_ml.store.limits import MAX_JSON_BYTES
from otel_ml.store.pruning import Quota
from otel_ml.store.s3 import Client, Refused, S3Folder, import_botocore
from otel_ml.store.spool import SEGMENT_BYTES, Earlier, Spool

# Between rounds, each of which costs a request for each file that grew. After one with nothing to send,
# the next comes sooner, or a kill would lose this much on top of the recorder's batch.
INTERVAL, _IDLE_INTERVAL = 2.0, 0.25
PART_BYTES = 32 << 20
_LONGEST_PAUSE = 30.0
_PAUSE_WHILE_CLOSING = 0.5
_FAILURES_BEFORE_A_WARNING = 3


class S3Destination:
    segment_bytes = SEGMENT_BYTES
    left_in: str | None = None

    def __init__(self, url: str, member: attempts.Member, quota: Quota) -> None:
        # On this thread, because a fork in the middle of another thread's import leaves the child stuck.
        import_botocore()
        self.location = url
        self._url, self._member, self._quota = url, member, quota
        self._spool: Spool | None = None
        self._root = self._open_root(timeout=20.0)
        self._remote: S3Folder | None = None
        self._wake = threading.Event()
        self._deadline: float | None = None  # Set by `close`.
        self._finished = False
        self._done = False
        self._lost = False
        self._problem: object = "the time ran out"
        self._thread: threading.Thread | None = Background("otel-ml-s3", self._work)
        try:
            self._thread.start()
        except RuntimeError:  # Python is exiting, so `close` comes next and does the uploading.
            self._thread = None

    def put(self, name: str, data: bytes) -> None:
        self._open_spool().put(name, data)

    def append(self, name: str, data: bytes) -> None:
        quota = self._quota
        self._open_spool().append(name, data, min(self.segment_bytes, quota.piece), quota.limit)

    def add_step(self, files: step_files.StepFiles, may_exist: bool) -> None:
        self._open_spool().add_step(files, may_exist)

    def flush(self) -> None:
        self._wake.set()

    def close(self, finished: bool, timeout: float) -> None:
        self._finished = finished
        self._deadline = time.monotonic() + timeout
        self._wake.set()
        if self._spool is None:
            return
        if self._thread is None:
            self._root = self._open_root(timeout=max(0.1, timeout / 2))
            self._work()
        else:
            self._thread.join(min(timeout, threading.TIMEOUT_MAX))
        if self._done and not self._lost:
            self._spool.discard()
            return
        path = self.left_in = self._spool.folder.path
        message = f"not everything reached {self.location} ({self._problem}); the rest stays in {path}"
        message += f" (send it with: otel-ml replay --upload {shell_word(path)})"
        _faults.logger.warning("otel-ml: %s", _faults.printable(message))  # Too important to be rationed.
        self._spool.close(finished)

    def _open_root(self, timeout: float) -> S3Folder:
        _, bucket, prefix = is_s3(self._url)
        return S3Folder(Client(timeout, tries=1), bucket or "", prefix or "")

    def _open_spool(self) -> Spool:
        if self._spool is None:
            self._spool = Spool(self._member, self._url)
            self._wake.set()  # Claim at once, so that launches get their attempts in order.
        return self._spool

    def _work(self) -> None:
        failures = 0
        while not self._done and not self._out_of_time():
            self._wake.clear()
            closing = self._deadline is not None
            idle = self._spool is None or not self._spool.waiting()
            try:
                self._round(closing)
                failures = 0
            except Exception as error:  # Whatever it is, the spool keeps the data for the next round.
                failures, self._problem = failures + 1, error
                if closing and isinstance(error, Refused):
                    return
                if not closing and (isinstance(error, Refused) or failures == _FAILURES_BEFORE_A_WARNING):
                    _faults.warn_once(
                        self._url, f"cannot upload, so the run is kept on disk for now: {error}"
                    )
            if not self._done:
                self._pause(failures, idle)

    def _pause(self, failures: int, idle: bool) -> None:
        if self._deadline is not None:
            time.sleep(_PAUSE_WHILE_CLOSING if failures else 0)
            return
        usual = min(_IDLE_INTERVAL, INTERVAL) if idle else INTERVAL
        self._wake.wait(min(0.25 * 2 ** min(failures, 10), _LONGEST_PAUSE) if failures else usual)

    def _out_of_time(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    def _round(self, closing: bool) -> None:
        if self._spool is not None:
            remote = self._claim(self._spool)
            for name in self._spool.waiting():
                if self._out_of_time():
                    return
                self._send(self._spool, remote, name)
            self._prune(remote)
            if closing and self._finished:
                attempts.finish(remote, self._member)
        self._done = closing

    def _prune(self, remote: S3Folder) -> None:
        try:
            self._quota.enforce(remote)
        except Refused as error:  # Leave to write need not be leave to delete.
            _faults.warn_once((self._url, "prune"), f"cannot keep the run within max_folder_size: {error}")

    def _claim(self, spool: Spool) -> S3Folder:
        if self._remote is None:
            claimed = attempts.claim(self._root, self._member)
            assert isinstance(claimed, S3Folder)
            self._remote, self.location = claimed, claimed.path
            spool.label(claimed.path)
        return self._remote

    def _send(self, spool: Spool, remote: S3Folder, name: str) -> None:
        try:
            parcel, captured = spool.take(name)
            if parcel.continues and parcel.index_file:
                spool.prepend(name, fetch_earlier_records(spool.folder, remote, name, parcel.index_file))
                parcel, captured = spool.take(name)
            if parcel.keep:
                remote.put(name, captured)
            else:
                upload(spool.folder, remote, name, parcel.size)
            if parcel.index_file:
                remote.put(parcel.index_file, captured)
            spool.sent(parcel)
        except (DamagedData, FileNotFoundError) as error:  # One such file must not hold up all the others.
            spool.abandon(name)
            self._lost, self._problem = True, error


def upload(source: DiskFolder, remote: S3Folder, name: str, size: int) -> None:
    starts = range(0, size, PART_BYTES)
    parts = (source.read_range(name, at, min(PART_BYTES, size - at)) for at in starts)
    if len(starts) > 1:
        remote.put_parts(name, parts)
    else:
        remote.put(name, b"".join(parts))


def fetch_earlier_records(folder: DiskFolder, remote: S3Folder, name: str, index_file: str) -> Earlier | None:
    """An object cannot be appended to, so a step that grows after its upload is sent again whole."""
    try:
        earlier = Earlier(f"{name}.earlier.tmp", remote.read(index_file, MAX_JSON_BYTES))
    except FileNotFoundError:
        return None
    folder.put(earlier.file)
    for start in range(0, remote.size(name), PART_BYTES):
        folder.append(earlier.file, remote.read_range(name, start, PART_BYTES))
    return earlier
