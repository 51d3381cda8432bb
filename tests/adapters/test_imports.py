"""A callback comes once, when the module has run to its end."""

import copy
import importlib.util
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


def test_a_spec_that_the_program_asks_for_can_be_copied(framework):
    (watcher := ImportWatcher()).when_imported("framework", pytest.fail)
    try:
        loader = importlib.util.find_spec("framework").loader
    finally:
        watcher.stop()
    assert copy.copy(loader).get_filename("framework").endswith("framework.py")
