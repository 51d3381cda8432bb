"""Tell a program why nothing was recorded of it, where it used a framework that has to be marked by hand.

Any other process that records nothing stays silent: the variable reaches every Python that a job starts.
"""

from __future__ import annotations

import sys
import textwrap
from contextlib import suppress

from otel_ml.adapters.jax.private import has_computed
from otel_ml.recording.options import Options

_WIDTH = 80
_MODELS = (
    "cluster", "ensemble", "gaussian_process", "linear_model", "mixture", "naive_bayes", "neighbors",
    "neural_network", "svm", "tree",
)  # fmt: skip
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
    return _FOR_SCIKIT_LEARN if any(f"sklearn.{name}" in sys.modules for name in _MODELS) else None
