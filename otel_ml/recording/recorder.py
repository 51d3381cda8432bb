"""The recorder takes in finished steps, and hands them to the pipeline in batches."""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from otel_ml import _cost
from otel_ml._faults import contain, let_through
from otel_ml._threads import Background
from otel_ml.recording.components.ledger import Ledger
from otel_ml.recording.halting import Halt
from otel_ml.recording.lane import RUN, Lane
from otel_ml.recording.options import Options
from otel_ml.recording.signals import postponed
from otel_ml.recording.stacks import Sites
from otel_ml.recording.undecided import copy_of
from otel_ml.recording.waits import Waits
from otel_ml.telemetry.rows import Alike, pack, pack_alike, unpack
from otel_ml.telemetry.stamps import OTHER, now
from otel_ml.telemetry.step import TRAIN, Afterthought, Reading, Step

if TYPE_CHECKING:
    from otel_ml.recording.catalog import Catalog, Look, Use
    from otel_ml.recording.nesting import Nesting
    from otel_ml.recording.pipeline import Pipeline
    from otel_ml.recording.profiling import Profiled
    from otel_ml.store.notes import Note
    from otel_ml.telemetry.system import Accelerator

Found = tuple[str, Any, tuple["Use", ...]]

BATCH = 4096
TICK_SECONDS = 4.0  # How long a finished step can stay unwritten.
UNDECIDED_SECONDS = 0.25  # And before that, one that is undecided. Most are decided much sooner.
_RAW_NANOSECONDS = 50_000_000  # How long raw tensors may pile up.
MAX_WAITING = 256  # Steps that an accelerator may lag behind before we wait for it.


class Watcher(Protocol):
    """Reads a model's tensors around a step that is marked by hand and is due."""

    def step_begins(self, step: Step) -> None: ...

    def step_ends(self, step: Step) -> None: ...


class Activity(NamedTuple):
    phase: str
    last_end: int  # Of any step, or 0.


class Program(Protocol):
    """What the recorder cannot tell from finished steps."""

    def activity(self) -> Activity | None: ...

    def catch_up(self) -> None:
        """Hand over the steps that a fast path has only noted so far."""

    def undecided(self) -> list[Step]:
        """Copies of the steps that are over, and wait for what comes next."""

    def settle_loop(self) -> None:
        """The calling thread's loop is over."""


class Recorder:
    """Thread-safe. It imports nothing heavy and starts no thread until there is something to record."""

    def __init__(self, options: Options, program: Program) -> None:
        self.options, self.program = options, program
        self.lanes: dict[str, Lane] = {}
        self.components = Ledger(self)
        self.last: Step | None = None
        self.hyperparameters: dict[str, Any] = dict(options.settings.hyperparameters)
        self.watchers: list[Watcher] = []
        self.accelerators: list[Callable[[], list[Accelerator]]] = []  # Adapters add to this.
        self.nesting: Nesting | None = None  # Set if spans go to the application's provider.
        self.profiled: Profiled | None = None
        self.on_waking: Callable[[], None] = lambda: None
        self.on_failure: Callable[[], None] = lambda: None
        self._pipeline: Pipeline | None = None
        self._take_global_number = itertools.count().__next__  # The run folder numbers all modes together.
        self._reserved: int | None = None
        self._resumed: dict[str, int] = {}
        self.halt = Halt(armed=bool(options.settings.stop_on))
        self.waits = Waits()
        self.sites = Sites()
        self._waiting: deque[Step] = deque()
        self._notes: deque[Note] = deque(maxlen=BATCH)
        self.lock = threading.RLock()
        self._drained = 0
        self._stopped = threading.Event()
        self._ticker: threading.Thread | None = None

    @property
    def pipeline(self) -> Pipeline:
        return self._pipeline or self.wake()

    @property
    def awake(self) -> bool:
        return self._pipeline is not None

    @property
    def catalog(self) -> Catalog:
        return self.pipeline.catalog

    def lane(self, mode: str) -> Lane:
        return self.lanes.get(mode) or self.lanes.setdefault(mode, self.catalog.lane(mode, self.ranks))

    @property
    def ranks(self) -> int:
        return self.options.origin.identity().world_size

    def skip_to(self, mode: str, number: int) -> None:
        """Number the next step so, unless that has been used. It wakes nothing: the rank may be unknown."""
        if not self.awake:
            self._resumed[mode] = number
        elif number > (lane := self.lane(mode)).upcoming:
            lane.skip_to(number)
            if mode == TRAIN:
                self._take_global_number = itertools.count(max(self._take_global_number(), number)).__next__
                self._reserved = None

    def wanted(self, named: Iterable[tuple[str, Any, str]], look: Look) -> list[Found]:
        """Of tensors with their names and home collections, those that are due, as `read` takes them."""
        route = self.catalog.route
        due: dict[tuple[Use, ...], tuple[Use, ...]] = {}
        wanted = []
        for name, tensor, home in named:
            if (now_due := due.get(uses := route(name, home))) is None:
                now_due = due[uses] = tuple(use for use in uses if use.due(look))
            if now_due:
                wanted.append((name, tensor, now_due))
        return wanted

    def read(self, step: Step, found: Iterable[Found], *, settled: bool) -> list[Reading]:
        from otel_ml.recording.reading import read
        from otel_ml.tensors import cpu_time_ns

        started = cpu_time_ns()
        readings = read(step, found, settled=settled)
        self.pipeline.budget.summaries.charge(cpu_time_ns() - started)
        return readings

    def note(
        self, kind: str, data: Mapping[str, Any], mode: str | None = None, step: int | None = None
    ) -> None:
        """From any thread, without waiting. It goes out with the next batch."""
        from otel_ml.store.notes import Note

        self._notes.append(Note(kind, mode, step, time.time_ns(), data))

    def afterthought(self) -> Afterthought:
        """What is saved before any step belongs to the first train step, which may never come."""
        self.program.catch_up()
        afterthought = Afterthought(now(), self.last)
        if self.last is None:
            afterthought.number = self.lane(TRAIN).first
            afterthought.due = self.lane(TRAIN).due(afterthought.number)
            if self._reserved is None:
                self._reserved = self._take_global_number()
            afterthought.global_number = self._reserved
        return afterthought

    def file_afterthought(self, afterthought: Afterthought) -> None:
        if afterthought.has_values:
            self.finish(afterthought)

    def salvage(self, step: Step) -> None:
        """It turned out to be no step, but what the user saved in it is kept."""
        if step.live:
            self.pipeline.destinations.abandon_live(step.live, now())
        if step.has_values:
            afterthought = self.afterthought()
            afterthought.saved, afterthought.late = step.saved, step.late
            afterthought.readings = {name: each for name, each in step.readings.items() if each.by_hand}
            afterthought.has_values = bool(step.saved or step.late or afterthought.readings)
            self.file_afterthought(afterthought)

    def finish(self, step: Step) -> None:
        if self.waits.ended:
            self.waits.lay_over(step)
        if step.has_values or step.due or step.error or step.caller or not step.number or self._waiting:
            self._finish_notable(step)
            return
        self.last = step
        step.global_number = self._take_global_number()
        finished = self.lanes[step.mode].finished
        finished.append(pack(step))
        if len(finished) >= BATCH:
            self.drain()

    def finish_alike(self, mode: str, steps: Alike, numbers: Sequence[int] = ()) -> None:
        """One or more steps that ran before their lane's `quiet_until`. Without `numbers`, the next ones."""
        lane = self.lanes[mode]
        numbers = numbers or lane.take_numbers(len(steps.starts))
        if self.waits.ended or self._waiting or self.halt.armed:
            for row in pack_alike(steps, numbers, numbers):
                self.finish(unpack(row, mode))
            return
        global_numbers = list(itertools.islice(iter(self._take_global_number, None), len(numbers)))
        rows = pack_alike(steps, numbers, global_numbers)
        self.last = unpack(rows[-1], mode)
        lane.finished += rows
        if len(lane.finished) >= BATCH:
            self.drain()

    def _finish_notable(self, step: Step) -> None:
        lane = self.lanes[step.mode]
        # Until it is drained, the error can still be marked on it. A row of such steps would pile up.
        may_have_failed = step.left and not (self.last is not None and self.last.left)
        if step.counts:
            self.last = step
            if step.due or step.number == lane.first:
                self.sites.note()
            reserved = self._reserved if step.mode == TRAIN and step.number == lane.first else None
            step.global_number = self._take_global_number() if reserved is None else reserved
        if step.late or self._waiting:
            self._waiting.append(step)
            self._release()
        else:
            lane.finished.append(step)
        if may_have_failed:
            return
        if step.counts and step.has_values and lane.paced and RUN in step.due:
            # The budget must hear of a summary's cost before the next, and this early batch is part of it.
            pace, started = self.pipeline.budget.summaries, time.thread_time_ns()
            spent = pace.spent
            with _cost.measured():
                self.drain()
                pace.charge(max(time.thread_time_ns() - started - (pace.spent - spent), 0))
        elif (
            len(lane.finished) >= BATCH
            or (step.readings and now() - self._drained > _RAW_NANOSECONDS)
            or (self.halt.armed and self.halt.is_urgent(step))
        ):
            self.drain()

    def drain(self) -> None:
        """Process every finished step, on the calling thread: another would cost the same CPU and more."""
        with postponed(), self.lock, _cost.measured():  # In this order: no handler may run with the lock.
            self.components.drain()
            batches = {lane: lane.finished[:] for lane in list(self.lanes.values()) if lane.finished}
            for lane, batch in batches.items():
                del lane.finished[: len(batch)]  # Other threads may have appended meanwhile.
            notes = [self._notes.popleft() for _ in range(len(self._notes))]
            if (batches or notes) and not self._stopped.is_set():
                try:
                    self.pipeline.process(batches, notes, self.hyperparameters)
                except Exception as error:
                    contain(error, "processing steps")
            self._drained = now()

    def look_for_providers(self) -> None:
        with self.lock:
            destinations = self.pipeline.destinations
            if destinations.look_for_providers():
                self.on_waking()  # So that we still end before they do.
            if destinations.shares_traces and self.nesting is None:
                from otel_ml.recording.nesting import Nesting

                self.nesting = Nesting(self)

    def tick(self, *, urgent: bool = False) -> None:
        """Process what has finished, and send what is due. It is `urgent` if no other may follow."""
        with self.lock, _cost.measured():
            if not self._stopped.is_set():
                self.look_for_providers()
                self.program.catch_up()
                undecided = [*map(copy_of, self._waiting.copy()), *self.program.undecided()]
                self.drain()
                due = now() - UNDECIDED_SECONDS * 1e9
                overdue = urgent or any(step.end < due for step in undecided)
                self.pipeline.file_undecided(undecided if overdue else ())
                activity = self.program.activity()
                self.pipeline.send(Activity(OTHER, now()) if self.components.is_idle(activity) else activity)

    def catch_up(self, final: bool) -> None:
        """Return once the application's providers have everything."""
        if final:
            self.program.settle_loop()
        self._release(everything=True)
        self.tick()
        self.pipeline.destinations.wait_for_application()

    def flush(self) -> None:
        """Return once the run folder has everything up to the last finished step."""
        with self.lock:
            self.program.catch_up()
            self._release(everything=True)
            self.drain()
            if (folder := self.pipeline.folder) is not None:
                folder.write_collections()
                folder.outbox.wait()

    def close(self) -> None:
        try:
            self._release(everything=True)
            self.drain()
        finally:
            with self.lock:
                self.components.close()
                self._stopped.set()
                if self._pipeline is not None:
                    self._pipeline.close()
        if self._ticker is not None:
            self._ticker.join()

    def _release(self, *, everything: bool = False) -> None:
        """Pass on, in order, the steps whose accelerator has caught up.

        Only the program's threads come here: a query from ours could break a graph capture under way.
        """
        if not self._waiting:
            return
        from otel_ml.recording.settling import finish_late

        with self.lock:
            # Waiting for the newest as well would leave the accelerator with nothing to do.
            most = 0 if everything else MAX_WAITING // (2 if len(self._waiting) > MAX_WAITING else 1)
            while self._waiting:
                step = self._waiting[0]
                if len(self._waiting) <= most and not all(late.ready() for late in step.late):
                    break
                try:
                    finish_late(step)
                except Exception as error:
                    contain(error, "fetching results from the accelerator")
                finally:
                    self.lanes[step.mode].finished.append(self._waiting.popleft())

    def wake(self) -> Pipeline:
        try:
            with self.lock:
                return self._pipeline or self._start()
        except Exception as error:
            let_through(error)
            self.on_failure()  # Or every step would try again.
            raise

    def _start(self) -> Pipeline:
        from otel_ml.recording import reading  # noqa: F401 Imported now, so that no step is charged for it.
        from otel_ml.recording.pipeline import Pipeline

        pipeline = Pipeline(self)
        if pipeline.folder is not None:
            self._take_global_number = itertools.count(pipeline.folder.writer.first_free_step).__next__
        self._pipeline = pipeline
        for mode, number in self._resumed.items():
            self.skip_to(mode, number)
        if self.options.sandbox is not None:
            return pipeline
        self.look_for_providers()
        ticker = Background("otel-ml ticker", self._tick, pipeline)
        with suppress(RuntimeError):  # No thread can start while the interpreter exits.
            ticker.start()
            self._ticker = ticker
        self.on_waking()
        return pipeline

    def _tick(self, pipeline: Pipeline) -> None:
        while not self._stopped.wait(max(min(TICK_SECONDS, pipeline.destinations.seconds), 0.05)):
            try:
                self.tick()
            except Exception as error:
                contain(error, "sending telemetry")
