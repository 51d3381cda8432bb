"""Wrappers that report a call's start and end, and that `torch.compile` cannot tell are there."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from threading import get_ident
from types import MethodType
from typing import TYPE_CHECKING, Any

from torch import is_grad_enabled

from otel_ml._cost import Stopwatch, is_sampled
from otel_ml._faults import contain
from otel_ml.adapters.base import Patches
from otel_ml.adapters.pytorch import private
from otel_ml.adapters.pytorch.private import next_node_number, tracing
from otel_ml.telemetry.stamps import BACKWARD, now

if TYPE_CHECKING:
    from otel_ml.adapters.pytorch.forward import Inside
    from otel_ml.adapters.pytorch.losses import LossFunction
    from otel_ml.adapters.pytorch.marking import Marking
    from otel_ml.adapters.pytorch.steady import Steady

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
# Called with a call's result, or None, and with its error, or None.
End = Callable[[Any, BaseException | None], None]
# Called with a call's arguments and keywords. None leaves the call alone.
Begin = Callable[[Arguments, Keywords], End | None]
# A method of `Steady`. It is tried first, and returns the call's result or `UNFIT`.
Shortcut = Callable[["Steady", Callable[..., Any], Arguments, Keywords], Any]
UNFIT = object()


class Lead:
    """The newest fast path of any thread. It is quicker to find than a thread's own."""

    steady: Steady | None = None


class Nesting(threading.local):
    """What this thread is in the middle of. A wrapper restores it, however its call ends."""

    mute = False  # Calls of modules are of no interest.
    busy = False  # Nothing is: it is loading data, saving, or in a backward pass.
    inside: Inside | None = None  # The model that is running, if the modules within it are looked at.
    updating = False
    steady: Steady | None = None

    def __init__(self, lead: Lead) -> None:
        self.lead = lead
        # The latest calls of modules: each one's `id`, and autograd's count of nodes before and after it.
        self.trail: deque[tuple[int, int, int]] = deque(maxlen=4096)
        self.batch: list[weakref.ref[Any]] = []  # What the latest pass's first model was given.


def unseen(action: Callable[..., Any], *args: Any) -> Any:
    """Run our own code where neither Dynamo nor the program can meet it, or its errors."""
    paused = private.pause_dynamo(None) if private.pause_dynamo is not None else None
    try:
        return action(*args)
    except Exception as error:
        contain(error, "watching PyTorch")
        return None
    finally:
        if private.pause_dynamo is not None:
            private.pause_dynamo(paused)


private.hide_from_dynamo(unseen, callees_too=True)
private.hide_from_dynamo(Stopwatch.__call__, callees_too=False)


def wrap(
    original: Callable[..., Any],
    begin: Begin,
    nesting: Nesting,
    patches: Patches,
    marking: Marking,
    phase: int,
    shortcut: Shortcut | None,
) -> Callable[..., Any]:
    """The call gets a profiler's marker if it is a `phase`, and not 0."""
    lead, profiler, profiling = nesting.lead, private.profiler_state, marking.profiling

    def report(call: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        before = nesting.mute, nesting.inside, nesting.updating
        end = None
        try:
            end = unseen(begin, args, kwargs)
            if end is not None and phase and (profiler._is_profiler_enabled or profiling.asked_for):
                end = unseen(marking.around, (phase, args), end) or end
            result = call(*args, **kwargs)
        except BaseException as error:
            if end is not None:
                unseen(end, None, error)
            raise
        else:
            if end is not None:
                unseen(end, result, None)
            return result
        finally:
            nesting.mute, nesting.inside, nesting.updating = before
            nesting.busy = False

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if tracing():
            return original(*args, **kwargs)
        stopwatch = is_sampled() and unseen(Stopwatch, original)
        call, result, steady = stopwatch or original, UNFIT, lead.steady
        if shortcut and steady and steady.thread == get_ident() and not profiler._is_profiler_enabled:
            result = shortcut(steady, call, args, kwargs)
        if result is UNFIT:
            result = (
                call(*args, **kwargs) if nesting.busy or not patches.active else report(call, args, kwargs)
            )
        if stopwatch:
            unseen(Stopwatch.stop, stopwatch, now())
        return result

    private.hide_from_dynamo(report, callees_too=False)
    private.hide_from_dynamo(wrapper, callees_too=False)
    return wrapper


def wrap_loss(
    original: Callable[..., Any], reported: Callable[..., Any], function: LossFunction, nesting: Nesting
) -> Any:
    """Many calls come from within a loss module or a model, and are only passed on."""
    lead, profiler, at = nesting.lead, private.profiler_state, function.reduction_at

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if tracing():
            return original(*args, **kwargs)
        if function.trained_with is None and is_grad_enabled():
            function.trained_with = args[at] if at and at < len(args) else private.MEAN
        if (steady := lead.steady) is not None and steady.thread == get_ident():
            if steady.expects != BACKWARD:
                return original(*args, **kwargs)
            if not profiler._is_profiler_enabled:
                return steady.call(function, original, args, kwargs)
        return original(*args, **kwargs) if nesting.mute else reported(*args, **kwargs)

    private.hide_from_dynamo(wrapper, callees_too=False)
    return wrapper


def wrap_module_call(original: Callable[..., Any], reported: Callable[..., Any], nesting: Nesting) -> Any:
    """Nearly all calls come from within a model, and must cost next to nothing."""
    stands_in = private.only_passes_on(original)  # So that our frame is not one more.
    lead, profiler = nesting.lead, private.profiler_state

    @functools.wraps(original)
    def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if tracing():
            return original(module, *args, **kwargs)
        is_plain = stands_in and module._compiled_call_impl is None
        call = module._call_impl if is_plain else MethodType(original, module)
        if stopwatch := is_sampled() and unseen(Stopwatch, call):
            call = stopwatch
        first, result = next_node_number(), UNFIT
        if (steady := lead.steady) is not None and steady.thread == get_ident():
            trail = steady.trail
            if not steady.expects:
                result = call(*args, **kwargs)
            elif not profiler._is_profiler_enabled:
                result = steady.call(module, call, args, kwargs)
        if result is UNFIT:
            trail, stopwatch = nesting.trail, nesting.mute and stopwatch  # Otherwise `reported` times itself.
            result = call(*args, **kwargs) if nesting.mute else reported(module, *args, **kwargs)
        trail.append((id(module), first, next_node_number()))
        if stopwatch:
            unseen(Stopwatch.stop, stopwatch, now())
        return result

    private.hide_from_dynamo(wrapper, callees_too=False)
    return wrapper
