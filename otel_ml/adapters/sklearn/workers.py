"""Follow a pipeline into joblib's threads and processes.

A worker process only notes its calls down. They travel back with the task's result and count in the process
that asked for the work, so its statistics are whole when `fit` returns, whatever `n_jobs` was.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from operator import itemgetter
from typing import Any, ClassVar

from otel_ml._faults import contain
from otel_ml.adapters.base import Patches
from otel_ml.adapters.sklearn import calls, composites, private
from otel_ml.adapters.sklearn.composites import Stages
from otel_ml.adapters.sklearn.entries import Entry, count
from otel_ml.adapters.sklearn.scopes import Roster, Scope, scope
from otel_ml.adapters.stages.guards import Guard, Guarded
from otel_ml.adapters.stages.hooks import Hooks
from otel_ml.recording import active
from otel_ml.recording.components import Carried, current
from otel_ml.telemetry.step import EVAL

# What these packages' tasks do with a model, apart from fitting it, is to evaluate it.
_EVALUATING = tuple(
    f"sklearn.{name}" for name in ("model_selection", "inspection", "feature_selection", "calibration")
)


def instrument(patches: Patches) -> bool:
    """False if there is no `Parallel` to patch."""
    if (parallel := private.parallel_class()) is None:
        return False
    Hooks(patches, lambda _: True, Tasks.choose).add(parallel, ("__call__",))
    if (joblibs := private.joblibs_parallel_class()) is not None:
        Hooks(patches, lambda each: not isinstance(each, parallel), Tasks.choose).add(joblibs, ("__call__",))
    return True


class Tasks(Guard):
    """Those of one call of `Parallel`. It may take them from its iterable on another thread."""

    by_ticket: ClassVar[weakref.WeakValueDictionary[int, Tasks]] = weakref.WeakValueDictionary()
    _tickets = itertools.count()

    def __init__(self, parallel: Any) -> None:
        self.outer = scope.get()
        super().__init__(scope, self.outer)
        self._parallel = parallel
        self.call, self.carried = current(), Carried()
        self.ticket = next(self._tickets)

    @classmethod
    def choose(cls, method: str, args: list[Any], kwargs: dict[str, Any]) -> Tasks | None:
        if len(args) != 2 or not isinstance(args[1], Iterable):
            return None
        tasks = cls(args[0])
        args[1] = map(tasks._follow, args[1])
        return tasks

    def _follow(self, task: Any) -> Any:
        try:
            if (function := private.function_of(task)) is not None:
                given, outer = (getattr(function, "__self__", None), *task[1], *task[2].values()), self.outer
                stages = [(step, each) for each in given if (step := outer.roster.step_of(each)) is not None]
                if stages or any(map(composites.holds_composite, given)):
                    return private.with_function(
                        task, _Task(function, self, stages, private.is_scikit_learns(task))
                    )
        except Exception as error:
            contain(error, "following a pipeline into a parallel task")
        return task

    def take_turns(self) -> bool:
        return private.is_sequential(self._parallel)

    def can_report_back(self) -> bool:
        return self.outer.log is None and private.uses_local_processes(self._parallel)


class _Task(Guarded):
    """Called, it runs in this process. Pickled, it is on its way to another."""

    def __init__(
        self, function: Callable[..., Any], tasks: Tasks, stages: Stages, is_scikit_learns: bool
    ) -> None:
        self._is_scikit_learns = is_scikit_learns
        evaluates = str(getattr(function, "__module__", "")).startswith(_EVALUATING)
        inner = tasks.outer._replace(roster=Roster(stages), mode=EVAL if evaluates else tasks.outer.mode)
        carried = function if tasks.take_turns() else partial(tasks.carried.run, function)
        super().__init__(carried, lambda args, kwargs: Guard(scope, inner))
        self._function, self._tasks, self._stages, self._inner = function, tasks, stages, inner

    def __reduce__(self) -> tuple[Any, ...]:
        tasks, inner = self._tasks, self._inner
        if not tasks.can_report_back():
            return itemgetter(0), ((self._function,),)
        Tasks.by_ticket[tasks.ticket] = tasks
        # The enclosing estimator stays here. All that matters there is whether there is one.
        bare = Scope(None if inner.estimator is None else True, inner.path, inner.names, mode=inner.mode)
        bare = bare._replace(has_marks="otel_ml.recording.components.marker" in sys.modules)
        return _in_worker, (self._function, tasks.ticket, bare, self._stages, self._is_scikit_learns)


def _in_worker(function: Any, ticket: int, bare: Scope, stages: Stages, is_scikit_learns: bool) -> Any:
    if bare.has_marks and active.run is not None and not is_scikit_learns:
        return function  # The worker records by itself, and so keeps the program's components whole.
    if composites.list_name(type(owner := getattr(function, "__self__", None))):
        function = partial(_call_method, owner, function.__name__)
    return Guarded(function, lambda args, kwargs: _Noting(ticket, bare, stages))


def _call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Looked up only now: when it was unpickled, its class had no hooks yet."""
    return getattr(owner, name)(*args, **kwargs)


class _Noting(Guard):
    """A worker outlives the run, so it is patched only for the length of the task."""

    def __init__(self, ticket: int, bare: Scope, stages: Stages) -> None:
        self._ticket, self._patches = ticket, Patches()
        self._log: list[Entry] = []
        super().__init__(scope, bare._replace(roster=Roster(stages), log=self._log))
        if not calls.is_instrumented():
            calls.instrument(self._patches)
            instrument(self._patches)
        calls.hook_stages(stages)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._patches.undo()

    def returned(self, result: Any) -> Any:
        return _Result(self._ticket, self._log, result)


class _Result:
    """Unpickling it counts the calls and gives the task's own result, so joblib never sees it."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, self._parts


def _arrived(ticket: int, log: list[Entry], result: Any) -> Any:
    try:
        if (tasks := Tasks.by_ticket.get(ticket)) is not None:
            count(log, tasks.call)
    except Exception as error:
        contain(error, "counting a worker's calls")
    return result
