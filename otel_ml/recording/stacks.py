"""What a Python stack says: where the program is, what it is doing, and whether it is still in its loop."""

from __future__ import annotations

import dis
import os
import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

from otel_ml.recording.budget import Allowance

MAX_FRAMES = 40

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_STANDARD = os.path.dirname(os.__file__) + os.sep
_SITES_KEPT = 8

_COLLECTIVE = re.compile(
    r"torch/distributed/(distributed_c10d|c10d_logger|_functional_collectives)|horovod/|mpi4py/|multihost_utils"
)
_MAY_WAIT = re.compile(r"torch/(autograd/|distributed/(fsdp|tensor|pipelining)/|nn/parallel/)|deepspeed/")
_COMPILER = re.compile(
    r"torch/(_dynamo/(convert_frame|output_graph)|_inductor/(compile_fx|async_compile)|utils/cpp_extension)"
    r"|jax/_src/(compiler|interpreters/(mlir|partial_eval))|tensorflow/python/framework/func_graph"
    r"|triton/(compiler|runtime/autotuner)|numba/core/compiler"
)
_POOL_WORKER = re.compile(r"multiprocessing/pool\.py:\d+ in worker$")
_POOL_QUEUE = re.compile(r"multiprocessing/(queues|util)\.py")
_DEBUGGER = re.compile(r"(^|/)(bdb\.py|_pydevd_bundle/pydevd_frame|pydevd\.py:\d+ in _?do_wait)")


class Frame(NamedTuple):
    code: CodeType
    offset: int
    line: int

    def __str__(self) -> str:
        return f"{_short(self.code.co_filename)}:{self.line} in {self.code.co_name}"

    @property
    def is_users(self) -> bool:
        name = self.code.co_filename
        return not (name.startswith(("<frozen", _STANDARD)) or _INSTALLED.match(name))


class Stack(tuple[Frame, ...]):
    """Outermost first, without our own frames. It holds no variable, and so keeps no tensor alive."""

    @classmethod
    def of_frame(cls, frame: FrameType | None) -> Stack:
        frames = []
        while frame is not None:
            frames.append(Frame(frame.f_code, frame.f_lasti, frame.f_lineno or 0))
            frame = frame.f_back
        return cls._without_ours(reversed(frames))

    @classmethod
    def of_thread(cls, thread: int | None) -> Stack:
        return cls.of_frame(sys._current_frames().get(thread or 0))

    @classmethod
    def of_traceback(cls, traceback: TracebackType | None) -> Stack:
        frames = []
        while traceback is not None:
            frames.append(Frame(traceback.tb_frame.f_code, traceback.tb_lasti, traceback.tb_lineno or 0))
            traceback = traceback.tb_next
        return cls._without_ours(frames)

    @classmethod
    def _without_ours(cls, frames: Iterable[Frame]) -> Stack:
        return cls(frame for frame in frames if not frame.code.co_filename.startswith(_OURS))

    def described(self) -> dict[str, object]:
        """For a note. `where` is the innermost frame of the user's own code."""
        where = next((frame for frame in reversed(self) if frame.is_users), self[-1] if self else None)
        return {"where": where and str(where), "stack": [str(frame) for frame in self[-MAX_FRAMES:]]}

    @property
    def in_collective(self) -> bool:
        return self._has(_COLLECTIVE)

    @property
    def may_wait(self) -> bool:
        """In a call that does its collectives in C."""
        return self._has(_MAY_WAIT, self[-1:])

    @property
    def compiling(self) -> bool:
        return self._has(_COMPILER)

    @property
    def in_debugger(self) -> bool:
        return self._has(_DEBUGGER, (frame for frame in self if frame.code.co_name != "run"))

    @property
    def in_pools_task(self) -> bool:
        """Whether a worker of `multiprocessing.Pool` runs a task, and does not wait for one or leave."""
        callees = (inner for outer, inner in pairwise(self) if _POOL_WORKER.search(str(outer)))
        return any(not _POOL_QUEUE.search(str(frame)) for frame in callees)

    @property
    def at_prompt(self) -> bool:
        """A notebook or a shell that runs nothing, or a thread that has ended."""
        names = {frame.code.co_name for frame in self}
        shell = any(re.search(r"IPython/|ipykernel/|_pyrepl/|^code\.py", str(frame)) for frame in self)
        return not self or (shell and not names & {"run_code", "runcode"})

    def _has(self, pattern: re.Pattern[str], frames: Iterable[Frame] | None = None) -> bool:
        return any(pattern.search(str(frame)) for frame in (self if frames is None else frames))


class Sites:
    """The places where steps have ended. They tell a program that is stuck in its loop from one that left."""

    def __init__(self) -> None:
        self._stacks: dict[Stack, None] = {}
        self._allowance = Allowance(burst=32, per_second=1)  # The user may have every step summarised.

    def note(self) -> None:
        """On the program's thread, as a step ends."""
        stack = Stack.of_frame(sys._getframe() if self._allowance.take(1) else None)
        if stack not in self._stacks and any(frame.is_users for frame in stack):
            self._stacks = dict.fromkeys((*self._stacks, stack)[-_SITES_KEPT:])

    def in_loop(self, stack: Stack) -> bool:
        """Whether it is within the innermost `for` or `while` of the user's that was around a step."""
        for site in self._stacks:
            loops = ((frame.code, _loop_at(frame)) for frame in reversed(site) if frame.is_users)
            code, body = next((each for each in loops if each[1]), (None, range(0)))
            if any(frame.code is code and frame.offset in body for frame in stack):
                return True
        return False

    def detours(self, stack: Stack) -> list[str]:
        """The names of the functions on it that were not around any step."""
        usual = {frame.code for site in self._stacks for frame in site}
        return [frame.code.co_name for frame in stack if frame.code not in usual]


def _loop_at(frame: Frame) -> range:
    around = (body for body in _loops(frame.code) if frame.offset in body)
    return max(around, key=lambda body: body.start, default=range(0))


@lru_cache(maxsize=64)
def _loops(code: CodeType) -> list[range]:
    """A loop reaches from where a jump leads back to, to the last jump that does."""
    ends: dict[int, int] = {}
    for each in dis.get_instructions(code):
        if sys.version_info >= (3, 12) and each.opname in ("PUSH_EXC_INFO", "CLEANUP_THROW"):
            break  # Exception handlers come last, and jump back without being loops.
        is_jump = each.opcode in dis.hasjrel or each.opcode in dis.hasjabs
        if is_jump and each.argval <= each.offset and "NO_INTERRUPT" not in each.opname:
            ends[each.argval] = max(each.offset, ends.get(each.argval, 0))
        elif each.opname == "FOR_ITER":  # It knows its end, which a last `raise` may put after every jump.
            ends[each.offset] = each.argval - 1
    return [range(start, end + 1) for start, end in ends.items()]


def _short(path: str) -> str:
    try:
        here = os.getcwd() + os.sep
    except OSError:
        here = ""
    path = _INSTALLED.sub("", path).removeprefix(_STANDARD)
    return path.removeprefix(here if len(here) > 1 else "").replace("\\", "/")[-200:]
