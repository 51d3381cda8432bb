"""What Python's start imports, which is nearly all that it costs. `benchmarks/startup.py` times it."""

import json

from tests.recorded import ROOT, python

# It reads the file that a wheel installs, from a start that has not yet done so.
SCRIPT = """
    import os, site, sys

    before = set(sys.modules)
    os.environ["OTEL_ML_ENABLED"] = sys.argv[2]
    site.addpackage(sys.argv[1], "otel_ml_startup.pth", set())
    import otel_ml

    added = sorted(set(sys.modules) - before)
    import json

    print(json.dumps(added))
"""


def imported(folder, enabled):
    return set(json.loads(python(SCRIPT, folder, ROOT, enabled).stdout))


def test_off_imports_nothing_but_the_bare_package(tmp_path):
    assert imported(tmp_path, "false") == {"otel_ml"}


def test_on_leaves_the_dear_imports_until_something_is_recorded(tmp_path):
    modules = imported(tmp_path, "true")
    assert "otel_ml.recording.run" in modules
    dear = {
        "numpy",
        "opentelemetry",
        "psutil",
        "importlib.metadata",
        "pathlib",
        "tempfile",
        "multiprocessing",
    }
    assert not modules & {*dear, "otel_ml.diagnosis", "otel_ml.recording.pipeline", "otel_ml.store.writer"}
