"""A callback comes once, when the module has run to its end."""

import importlib
import sys
from importlib.machinery import ModuleSpec

import pytest

from otel_ml.adapters.imports import ImportWatcher


@pytest.fixture
def framework(tmp_path, monkeypatch):
    """Its import calls `sys.halfway`."""
    (tmp_path / "framework.py").write_text("import sys\nsys.halfway()\nWHOLE = True")
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda halfway: monkeypatch.setattr(sys, "halfway", halfway, raising=False)
    sys.modules.pop("framework", None)


@pytest.mark.parametrize("when", ["before", "halfway", "after"])
def test_whenever_it_is_asked_for(framework, when):
    seen, watchers = [], [ImportWatcher(), ImportWatcher(), stopped := ImportWatcher()]

    def ask(now):
        for watcher in watchers * (now == when):
            watcher.when_imported("framework", lambda: seen.append(sys.modules["framework"].WHOLE))
        stopped.stop()

    framework(lambda: ask("halfway"))
    try:
        ask("before")
        module = importlib.import_module("framework")
        ask("after")
    finally:
        for watcher in watchers:
            watcher.stop()
    assert seen == [True] * (3 if when == "after" else 2)
    assert type(module.__spec__) is ModuleSpec
