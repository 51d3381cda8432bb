"""Does the work of `otel_ml_startup.pth` where Python does not read that file.

`otel-ml run` puts this folder on PYTHONPATH, so every Python that the program starts imports this module.
"""

import os
import sys
from contextlib import suppress
from importlib import machinery, util


def _start() -> None:
    with suppress(ImportError):  # A Python of another environment runs unrecorded.
        from otel_ml.adapters.startup import start

        start()


def _run_the_hidden_one() -> None:
    """Python imports only the first `sitecustomize`, and the environment may have its own."""
    here = os.path.dirname(os.path.realpath(__file__))
    elsewhere = [folder for folder in sys.path if os.path.realpath(folder) != here]
    spec = machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if sys.version_info >= (3, 10):  # noqa: UP036
        _start()
    _run_the_hidden_one()
