"""Write one worker's share of a run."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import Any, Literal

from numpy.typing import NDArray

from otel_ml.collections import CollectionManager, ModeKeys
from otel_ml.store import attempts, events, index, layout, notes, step_files, table
from otel_ml.store.destination import Destination, DiskDestination
from otel_ml.store.folder import is_s3
from otel_ml.store.limits import MAX_STEP
from otel_ml.store.pruning import Quota
from otel_ml.store.summaries import encode as encode_summaries
from otel_ml.tensors import Summary
from otel_ml.tensors.shards import Shard

_NOTHING: Mapping[str, Any] = MappingProxyType({})


class RunWriter:
    """Claims its attempt on the first write, so one that is never written to leaves nothing.

    Methods are thread-safe, raise OSError when they fail, and never wait for the network before `close`.
    A forked child needs a writer of its own, with a name such as `worker_0-1234`.
    """

    def __init__(
        self,
        out_dir: str | os.PathLike[str],
        *,
        run_id: str,
        launch: str,
        worker: str = "worker_0",
        num_workers: int = 1,
        upload_timeout: float = 30.0,
    ) -> None:
        self._location = os.fspath(out_dir)
        self.root = _absolute(self._location)  # The script may change directory before its first step.
        self.member = attempts.Member(run_id, launch, layout.encode_worker(worker), num_workers)
        self.led = False  # A recorder keeps the step table and the collections, or did.
        self.first_free_step = 0  # The global steps below it were used before the recorder came.
        self.left_in: str | None = None  # After `end`, the folder that holds what could not be uploaded.
        self.upload_timeout = upload_timeout
        self._quota = Quota(self.member)
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._destination: Destination | None = None
        self._holders = 1
        self._finished = True
        self._hyperparameters: dict[str, Any] = {}
        self._segments: dict[str, tuple[int, int]] = {}
        # A guest may have the name of an earlier one, whose files it must add to.
        self._first_segment = time.time_ns() // 1000 if self.member.is_guest else 0
        self._highest_step = MAX_STEP if self.member.is_guest else -1

    @classmethod
    def shared(cls, out_dir: str | os.PathLike[str], **settings: Any) -> RunWriter:
        """The process's one writer for a folder, with the first caller's settings. Each closes it once."""
        key = _absolute(os.fspath(out_dir))
        with _shared.lock:
            writer = _shared.writers.get(key)
            if writer is None or not writer.hold():
                writer = _shared.writers[key] = cls(out_dir, **settings)
            return writer

    @classmethod
    def leading(cls, out_dir: str | os.PathLike[str], **settings: Any) -> RunWriter:
        """A recorder's writer: the shared one, if it is the same worker's and no recorder has had it."""
        own = cls(out_dir, **settings)
        with _shared.lock:
            writer = _shared.writers.get(own.root)
            if writer is None or not writer._give_way(own):
                writer = _shared.writers[own.root] = own
            writer.led = True
            return writer

    def attempt_number(self) -> int | None:
        """Claims the attempt. None for S3, where that would wait for the network."""
        if is_s3(self.root)[0]:
            return None
        with self._writing():
            location = self._open().location
        return 1 if location == self.root else int(os.path.basename(location))

    @property
    def location(self) -> str:
        """The attempt's folder or URL, or `out_dir` before the claim."""
        return self._location if self._destination is None else self._destination.location

    @property
    def pruned(self) -> int:
        """The bytes that were deleted to keep the folder within its size."""
        return self._quota.pruned

    def limit_size(self, folder_bytes: int | None) -> None:
        """Of the attempt, which its ranks share evenly. None is the default for each rank."""
        self._quota.resize(folder_bytes)

    def start(self) -> None:
        """Start the uploader for S3 now: while Python exits, it may be too late. This writes nothing."""
        if is_s3(self.root)[0]:
            with self._writing():
                self._open()

    def write_collections(self, manager: CollectionManager) -> None:
        data = attempts.collections_json(manager, self.member.num_workers)
        with self._writing():
            self._open().put(layout.collections_file(self.member.worker), data)

    def write_hyperparameters(self, hyperparameters: Mapping[str, Any]) -> None:
        """Add to those written before."""
        with self._writing():
            merged = {**self._hyperparameters, **hyperparameters}
            data = json.dumps(merged, default=str, skipkeys=True).encode()
            self._open().put(layout.hyperparameters_file(self.member.worker), data)
            self._hyperparameters = merged

    def write_step(
        self,
        mode: ModeKeys,
        mode_step: int,
        global_step: int,
        time_ns: int,
        *,
        tensors: Mapping[str, NDArray[Any]] = _NOTHING,
        reductions: Mapping[str, Mapping[str, float]] = _NOTHING,
        shapes: Mapping[str, tuple[int, ...]] = _NOTHING,
        summaries: Mapping[str, Summary] = _NOTHING,
        shards: Mapping[str, Shard] = _NOTHING,
        raw: bool = True,
    ) -> None:
        """Save a step's tensors, or add to a step saved before. The arrays must not change during the call.

        A tensor that has only a summary stays out of smdebug's files, and so does its shape. To index that
        shape all the same, list the tensor in `reductions`, with none if need be.
        Only a step that is not `raw` may be refused for the folder's size.
        """
        mode_step, global_step = int(mode_step), int(global_step)
        if not (0 <= mode_step <= MAX_STEP and 0 <= global_step <= MAX_STEP):
            raise OSError(f"steps run from 0 to {MAX_STEP}, so {mode_step} cannot be saved")
        arrays, indexed_shapes = step_files.storable(tensors)
        for name, shape in shapes.items():
            if name not in arrays and (name in reductions or name not in summaries):
                indexed_shapes[name] = shape
        if summaries:
            self._append(
                "summaries",
                encode_summaries(mode, (mode_step, global_step, time_ns), summaries, shapes, shards),
            )
        if arrays or indexed_shapes or any(reductions.values()):
            meta = index.Meta(mode, mode_step, layout.event_file(global_step, self.member.worker))
            stamp = events.stamp(mode, mode_step, global_step, time_ns)
            content = step_files.encode(meta, stamp, arrays, reductions, indexed_shapes)
            index_file = layout.index_file(global_step, self.member.worker)
            self._quota.admit_events(sum(map(len, content[0])) + len(content[1]), raw=raw)
            self._add_step(global_step, step_files.StepFiles(meta.event_file, index_file, *content))

    def write_file(self, name: str, data: bytes) -> None:
        with self._writing():
            self._open().put(name, data)

    def append_steps(self, block: table.StepBlock) -> None:
        if len(block.steps) or block.scalars:
            self._append("steps", table.encode(block))

    def append_notes(self, new: Sequence[notes.Note]) -> None:
        self._append(notes.STREAM, notes.encode(new))

    def append_line(self, signal: Literal["spans", "metrics"], line: str) -> None:
        """Add one line of OTLP JSON."""
        self._append(signal, line.removesuffix("\n").encode(errors="backslashreplace") + b"\n")

    def flush(self) -> None:
        """Start uploading what is spooled for S3, without waiting. On disk there is nothing to do."""
        if self._destination is not None and os.getpid() == self._pid:
            self._destination.flush()

    def end(self) -> None:
        """Close, and finish this worker's share now. Other holders may still add lines to it."""
        with self._writing():
            destination = self._destination
            if destination is not None and is_s3(self.root)[0]:
                # Later lines need a new uploader, and new segments, as it would replace the earlier ones.
                self._destination = None
                self._segments = {stream: (number + 1, 0) for stream, (number, _) in self._segments.items()}
        try:
            if destination is not None:
                destination.close(self._finished, self.upload_timeout)
                self._location, self.left_in = destination.location, destination.left_in
        finally:
            self.close()

    def close(self, finished: bool = True) -> None:
        """The run ends when all its ranks have closed as `finished`. For S3, waits up to `upload_timeout`."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._holders:
                return
            self._holders -= 1
            self._finished &= finished
            if self._holders:
                return
        with _shared.lock:
            if _shared.writers.get(self.root) is self:
                del _shared.writers[self.root]
        if self._destination is not None:
            self._destination.close(self._finished, self.upload_timeout)

    def hold(self) -> bool:
        """Become a further holder, unless it is closed."""
        with self._lock:
            self._holders += self._holders > 0
            return self._holders > 0

    def _give_way(self, to: RunWriter) -> bool:
        ours, theirs = self.member, to.member
        with self._lock:
            written = bool(self._segments)
            if self.led or not written or (ours.launch, ours.worker) != (theirs.launch, theirs.worker):
                return False
            if not self.hold():
                return False
            self.led = True
            if not ours.is_guest:
                self.first_free_step = self._highest_step + 1
                if ours.run_id != theirs.run_id:
                    with suppress(OSError):  # The recorder's own writes will fail too, and say so.
                        self._open().put(layout.RUN_ID, theirs.run_id.encode())
            self.upload_timeout = to.upload_timeout
            return True

    def _writing(self) -> threading.RLock:
        # In a child, the lock may be held for ever by a thread that did not survive the fork.
        if os.getpid() != self._pid:
            raise OSError("a forked process cannot write with its parent's writer")
        return self._lock

    def _open(self) -> Destination:
        if not self._holders:
            raise OSError(f"the writer of {self.location} is closed")
        if self._destination is None:
            if is_s3(self.root)[0]:
                from otel_ml.store.uploader import S3Destination

                self._destination = S3Destination(self.root, self.member, self._quota)
            else:
                self._destination = DiskDestination(self.root, self.member, self._quota)
        return self._destination

    def _add_step(self, step: int, files: step_files.StepFiles) -> None:
        with self._writing():
            may_exist = step <= self._highest_step
            self._highest_step = max(step, self._highest_step)
            self._open().add_step(files, may_exist)

    def _append(self, stream: str, data: bytes) -> None:
        with self._writing():
            destination = self._open()
            number, size = self._segments.get(stream, (self._first_segment, 0))
            self._quota.count(len(data))
            destination.append(layout.segment_file(self.member.worker, stream, number), data)
            size += len(data)
            full = size >= min(destination.segment_bytes, self._quota.piece)
            self._segments[stream] = (number + 1, 0) if full else (number, size)


def _absolute(path: str) -> str:
    return path.rstrip("/") if is_s3(path)[0] else os.path.abspath(os.path.expanduser(path))


class _Shared:
    def __init__(self) -> None:
        self.reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.lock = threading.RLock()
        self.writers: dict[str, RunWriter] = {}


_shared = _Shared()
