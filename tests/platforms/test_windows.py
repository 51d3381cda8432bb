"""What only Windows does, one thing at a time."""

import os
import sys

import pytest

from otel_ml._text import shell_word
from otel_ml.settings import SettingError, resolve
from otel_ml.store import disk


def refusing(monkeypatch, name, times, code):
    refusals, real = iter(range(times)), getattr(os, name)

    def change(*paths):
        if next(refusals, None) is None:
            return real(*paths)
        error = PermissionError(13, "in use")
        error.winerror = code
        raise error

    monkeypatch.setattr(os, name, change)


def test_a_file_that_a_reader_has_open_is_changed_once_it_lets_go(tmp_path, monkeypatch):
    folder = disk.DiskFolder(str(tmp_path))
    refusing(monkeypatch, "replace", 3, 5)
    refusing(monkeypatch, "unlink", 3, 32)
    folder.put("index", b"new")
    assert folder.create("seat", b"ours") and not folder.create("seat", b"theirs")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"index": b"new", "seat": b"ours"}


@pytest.mark.parametrize(("times", "code"), [(100, 32), (1, None)])
def test_but_not_for_ever_nor_for_another_refusal(tmp_path, monkeypatch, times, code):
    monkeypatch.setattr(disk.time, "sleep", lambda seconds: None)
    refusing(monkeypatch, "replace", times, code)
    with pytest.raises(PermissionError):
        disk.DiskFolder(str(tmp_path)).put("index", b"new")
    assert not list(tmp_path.iterdir())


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
