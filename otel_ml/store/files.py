"""Single files of a run, on disk or S3, under smdebug's names."""

from __future__ import annotations

import os
from collections.abc import Iterator

from otel_ml.collections import CollectionManager
from otel_ml.store import event_parser, layout
from otel_ml.store.errors import DamagedData, RunNotFound
from otel_ml.store.folder import is_s3, open_folder, open_parent
from otel_ml.store.limits import MAX_JSON_BYTES, load_json
from otel_ml.store.watch import Source
from otel_ml.store.window import Window

__all__ = ["FileReader", "get_collection_files", "is_s3", "list_s3_objects", "load_collections"]


class FileReader:
    """Reads one event file."""

    def __init__(self, fname: str | os.PathLike[str], wtype: str = "tfevent") -> None:
        if wtype != "tfevent":
            raise ValueError(f"wtype must be 'tfevent', not {wtype!r}")
        self._folder, self._name = open_parent(fname)
        try:
            self._folder.size(self._name)
        except FileNotFoundError:
            raise RunNotFound(f"there is no file {os.fspath(fname)}") from None

    def read_tensors(self, check: str | bool = "minimal") -> Iterator[event_parser.Event]:
        """Yield `(name, step, data, mode, mode_step)`. Damaged records are skipped with a warning.

        Every checksum that a record has is verified, whatever `check` says.
        """
        source = Source(self._folder)
        file = Window(self._folder, self._name, self._folder.size(self._name))
        for event, _, _ in event_parser.scan(file, lambda error: source.damaged(self._name, error)):
            yield event

    def __enter__(self) -> FileReader:
        return self

    def __exit__(self, *_: object) -> None:
        """No file stays open between reads."""


def get_collection_files(path: str | os.PathLike[str]) -> list[str]:
    """The path or URL of each worker's collections file in a run."""
    folder = open_folder(path)
    names = filter(layout.COLLECTIONS_FILE.fullmatch, folder.files(layout.COLLECTIONS))
    return [f"{folder.path}/{layout.COLLECTIONS}/{name}" for name in sorted(names)]


def load_collections(path: str | os.PathLike[str]) -> CollectionManager:
    """`CollectionManager.load`, for a URL as well as a path."""
    folder, name = open_parent(path)
    return parse_collections(folder.read(name, MAX_JSON_BYTES))


def parse_collections(text: bytes) -> CollectionManager:
    load_json(text)
    try:
        return CollectionManager.from_json(text)
    except ValueError as error:
        raise DamagedData(str(error)) from None


def list_s3_objects(
    bucket: str, prefix: str, start_after_key: str | None = None, delimiter: str = ""
) -> tuple[list[str], str | None]:
    """All keys that start with `prefix`, and the last of them, from which a later call can go on."""
    from otel_ml.store.s3 import Client

    keys = list(Client().list(bucket, prefix, delimiter, start_after_key))
    return keys, max(keys, default=None)
