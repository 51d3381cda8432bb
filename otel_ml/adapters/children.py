"""Child processes that serve: they record their components, and their parent ends the run for them.

A forked child inherits the run. A spawned one starts from nothing, and does not reach an `init` under
`if __name__ == "__main__"`. But it is sent its parent's process configuration by pickle, and what we put
there starts a run as it is unpickled.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from otel_ml._faults import contain, printable
from otel_ml.adapters.hints import hints
from otel_ml.recording import active
from otel_ml.recording.options import Options
from otel_ml.store import launch, share
from otel_ml.store.errors import RunError
from otel_ml.store.folder import is_s3, open_folder

Follow = Callable[[Options], None]  # Starts a run in a child. It goes there by pickle.

_KEY = "otel_ml.invitation"
_follow: Follow | None = None


class _Invitation:
    """It speaks for whichever run there is when a child starts, if the program has components."""

    def __reduce__(self) -> tuple[Callable[..., object], tuple[Any, ...]]:
        if (run := active.run) is not None and "otel_ml.recording.components.marker" in sys.modules:
            options = run.recorder.options
            # A provider cannot go along, and without it the child would make a folder that nobody asked for.
            if options.settings.out_dir or not (options.tracer_provider or options.meter_provider):
                with suppress(pickle.PicklingError, AttributeError, TypeError):  # It holds a lambda, say.
                    return _accept, (_packed(options),)
        return _Invitation, ()


def invite(follow: Follow) -> None:
    global _follow
    _follow = follow
    launch.heirlooms()[_KEY] = _Invitation()


def finish_for_them(options: Options) -> None:
    """A process that only started the workers has written nothing, and yet the run ends with it."""
    identity = options.origin.identity()
    if not options.origin.has_children or identity.child is not None:
        return
    location = options.settings.out_dir or share.default_path(identity, options.working_directory)
    if is_s3(location)[0]:
        return  # The exit of a process that recorded nothing should not wait for the network.
    from otel_ml.store import attempts, layout

    root = open_folder(location)
    with suppress(OSError, RunError):
        for folder in [attempts.folder_of(root, number) for number in attempts.find(root)[-1:]]:
            ours = (attempts.read_manifest(folder) or {}).get("launch") == identity.launch
            if ours and not folder.exists(f"{layout.JOINED}/{identity.worker}"):
                who = identity.run_id, identity.launch, identity.worker, identity.world_size
                attempts.finish(folder, attempts.Member(*who))
                if identity.first and not options.settings.quiet:
                    _summarise(folder.path)


def _summarise(location: str) -> None:
    from otel_ml._text import shell_word
    from otel_ml.recording.report import Outcome, Tally
    from otel_ml.store import components

    if rows := components.read_attempt(location):
        lines = Tally().lines(Outcome(folder=location, components=rows))
    else:
        command = printable(f"  see    otel-ml show {shell_word(location)}")
        lines = ["otel-ml: only child processes recorded, each as a worker of this run.", command]
    with suppress(ValueError, AttributeError):  # The program may have closed stderr.
        sys.stderr.write("\n".join(lines) + "\n")


def _packed(options: Options) -> bytes:
    """Unpickled by `_accept` itself, so that no failure there ends the child."""
    host = options.origin.bequeath()
    nowhere: Any = None
    portable = replace(options, origin=nowhere, tracer_provider=None, meter_provider=None)
    return pickle.dumps((_follow, portable, host))


def _accept(packed: bytes) -> _Invitation:
    try:
        follow, options, host = pickle.loads(packed)
        if active.run is None:
            follow(replace(options, origin=launch.Origin(options.settings.run_id, hints)))
        # It may have begun as it imported the program, or by the variable.
        own = active.run.recorder.options if active.run is not None else None
        if own is not None and own.settings.out_dir == options.settings.out_dir:
            own.origin.join(host)
    except Exception as error:
        contain(error, "following a parent process")
    return _Invitation()
