"""Tell a program why nothing was recorded of it.

That is, if `otel-ml run` was given it, or if it used a framework that has to be marked by hand. Any other
process that records nothing stays silent: the variable reaches every Python that a job starts.
"""

from __future__ import annotations

import os
import sys
import textwrap
from contextlib import suppress

from otel_ml.adapters.jax.private import has_computed
from otel_ml.recording.options import Options
from otel_ml.store.launch import PROGRAM

_WIDTH = 80
_LEAST_TO_RECORD = 0.1  # CPU seconds. A child that took less cannot have loaded what recording needs.
_MODELS = (
    "cluster", "ensemble", "gaussian_process", "linear_model", "mixture", "naive_bayes", "neighbors",
    "neural_network", "svm", "tree",
)  # fmt: skip
_FOR_ANY = (
    "No adapter saw a step or a pipeline; `otel-ml doctor` lists the adapters. Mark a loop, as in "
    "`for batch in otel_ml.steps(batches):`, or a function with `otel_ml.component`."
)
_FOR_JAX = (
    "A JAX loop cannot be seen from outside. Mark it, as in `for batch in otel_ml.steps(batches):`, "
    "and pass its loss to `otel_ml.save_scalar`."
)
_FOR_SCIKIT_LEARN = (
    "A scikit-learn estimator is timed only inside a pipeline. Wrap it in `make_pipeline`, "
    "or mark its calls with `otel_ml.component` or its loop with `otel_ml.steps`."
)


def explain(options: Options) -> None:
    """At the exit of a process whose recorder never woke."""
    if options.settings.quiet or hasattr(sys, "last_value") or (advice := _advice()) is None:
        return
    identity = options.origin.identity()
    if identity.first and identity.child is None and not options.origin.has_children:
        text = f"otel-ml: nothing was recorded. {advice}"
        with suppress(ValueError, AttributeError):  # The program may have closed stderr.
            sys.stderr.write(textwrap.fill(text, _WIDTH, subsequent_indent=" " * 9) + "\n")


def _advice() -> str | None:
    if has_computed():
        return _FOR_JAX
    if any(f"sklearn.{name}" in sys.modules for name in _MODELS):
        return _FOR_SCIKIT_LEARN
    return _FOR_ANY if _is_the_whole_program() else None


def _is_the_whole_program() -> bool:
    """Not so a launcher such as torchrun, whose children record, or a process that had an earlier run."""
    if os.environ.get(PROGRAM) != str(os.getpid()) or "otel_ml.recording.pipeline" in sys.modules:
        return False
    times = os.times()
    return times.children_user + times.children_system < _LEAST_TO_RECORD and not _has_live_children()


def _has_live_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # It reaps none.
    except (ChildProcessError, AttributeError):  # Not every system has it.
        return False
    return True
