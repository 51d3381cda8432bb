"""What only Windows does, one thing at a time."""

import os
import subprocess
import sys

import psutil  # noqa: F401 Before the tests change `sys.platform`, by which it picks its implementation.
import pytest

from otel_ml._text import shell_word
from otel_ml.settings import SettingError, resolve
from otel_ml.store import disk, processes


def refusing(monkeypatch, name, times):
    refusals, real = iter(range(times)), getattr(os, name)

    def call(*arguments):
        if next(refusals, None) is None:
            return real(*arguments)
        raise PermissionError(13, "in use")

    monkeypatch.setattr(os, name, call)


def test_a_file_that_is_in_use_is_tried_again(tmp_path, monkeypatch):
    folder = disk.DiskFolder(str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        refusing(patch, "replace", 3)
        refusing(patch, "unlink", 3)
        folder.put("index", b"new")
        assert folder.create("seat", b"ours") and not folder.create("seat", b"theirs")
        refusing(patch, "open", 3)
        assert folder.read("index", 10) == b"new"
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"index": b"new", "seat": b"ours"}


@pytest.mark.parametrize(("platform", "times"), [("win32", 10_000), ("linux", 1)])
def test_but_not_for_ever_nor_elsewhere(tmp_path, monkeypatch, platform, times):
    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        patch.setattr(sys, "platform", platform)
        patch.setattr(disk, "_RETRY_SECONDS", 0)
        refusing(patch, "replace", times)
        disk.DiskFolder(str(tmp_path)).put("index", b"new")
    assert not list(tmp_path.iterdir())


def test_the_parent_is_not_the_virtual_environments_go_between(monkeypatch):
    launcher = os.getpid()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as go_between:
        monkeypatch.setattr(os, "getppid", lambda: go_between.pid)
        monkeypatch.setattr(sys, "platform", "win32")
        monkeypatch.setattr(sys, "_base_executable", sys.executable)
        assert processes.parent() == go_between.pid
        monkeypatch.setattr(sys, "_base_executable", "elsewhere")
        assert processes.parent() == launcher
        assert processes.start_time(go_between.pid) > processes.start_time(launcher)
        go_between.communicate(b"\n")


def test_a_run_id_must_be_a_name_that_windows_allows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    assert resolve({"run_id": "12:30"}, {}).run_id == "12:30"
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SettingError, match="on Windows"):
        resolve({"run_id": "12:30"}, {})


def test_a_path_is_quoted_for_the_systems_shell(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert [shell_word(r"C:\runs\first"), shell_word("my runs")] == [r"C:\runs\first", '"my runs"']
    monkeypatch.setattr(sys, "platform", "linux")
    assert shell_word("my runs") == "'my runs'"
