"""A run's collections, and the file that holds them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from otel_ml.collections import _json
from otel_ml.collections.collection import Collection
from otel_ml.collections.keys import CollectionKeys

_FILE_SUFFIX = "_collections.json"
DEFAULT_COLLECTIONS_FILE_NAME = f"worker_0{_FILE_SUFFIX}"


def get_path_to_collections(directory: str | os.PathLike[str]) -> str:
    """The folder, within a run's, that holds each worker's collections file."""
    return os.path.join(directory, "collections/000000000/")


def get_worker_name_from_collection_file(filename: str | os.PathLike[str]) -> str:
    """`.../worker_1_collections.json` -> `worker_1`. TensorFlow's device names get `/` and `:` back."""
    name = os.path.basename(filename)
    worker = name.removesuffix(_FILE_SUFFIX)
    if worker in (name, ""):
        raise ValueError(f"{os.fspath(filename)!r} is not named WORKER{_FILE_SUFFIX}")
    return worker.replace("_", "/").replace("-", ":") if worker.startswith("_") else worker


class CollectionManager:
    """Collections by name, in `collections`."""

    def __init__(
        self, collections: Mapping[str, Collection] | None = None, create_default: bool = False
    ) -> None:
        self.collections: dict[str, Collection] = dict(collections or {})
        self.meta: dict[str, Any] = {"num_workers": 1}
        if create_default:
            self.create_collection(CollectionKeys.DEFAULT)

    def create_collection(self, name: str, cls: type[Collection] = Collection) -> None:
        """Add an empty collection, unless there is one of that name."""
        if name not in self.collections:
            self.collections[name] = cls(name)

    def add(self, arg: Collection | str) -> None:
        """Add a collection, in place of any of the same name. A bare name is as `create_collection`."""
        if isinstance(arg, Collection):
            self.collections[arg.name] = arg
        elif isinstance(arg, str):
            self.create_collection(arg)
        else:
            raise TypeError(f"only a Collection or a name can be added, not {arg!r}")

    def get(self, name: str, create: bool = True) -> Collection:
        if create:
            self.create_collection(name)
        elif name not in self.collections:
            raise KeyError(f"there is no collection {name!r}, only {sorted(self.collections)}")
        return self.collections[name]

    def get_collections(self) -> dict[str, Collection]:
        return self.collections

    def update_meta(self, meta: Mapping[str, Any]) -> None:
        self.meta.update(_json.as_object(meta, "meta"))

    def get_num_workers(self) -> int:
        return int(self.meta["num_workers"])

    def set_num_workers(self, num_workers: int) -> None:
        self.meta["num_workers"] = int(num_workers)

    def to_json_dict(self) -> dict[str, Any]:
        collections = {name: collection.to_json_dict() for name, collection in self.collections.items()}
        return {"collections": collections, "_meta": dict(self.meta)}

    def to_json(self) -> str:
        return _json.dumps(self.to_json_dict())

    def export(self, out_dir: str | os.PathLike[str], file_name: str = DEFAULT_COLLECTIONS_FILE_NAME) -> None:
        """Write the collections file of the run in `out_dir`, on disk."""
        if "://" in os.fspath(out_dir):
            raise ValueError(f"export writes to a local folder, not to {out_dir}: upload to_json() instead")
        if not file_name or os.path.basename(file_name) != file_name:
            raise ValueError(f"file_name must be a name with no folder, not {file_name!r}")
        path = get_path_to_collections(out_dir) + file_name
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # Readers skip .tmp files, so they never see half of this one.
        with open(f"{path}.tmp", "w", encoding="utf-8") as file:
            file.write(self.to_json())
        os.replace(f"{path}.tmp", path)

    @classmethod
    def from_json(
        cls, json_str: str | bytes, collection_class: type[Collection] = Collection
    ) -> CollectionManager:
        """Raises ValueError for anything that is not a collections file."""
        manager = cls()
        try:
            document = _json.as_object(_json.loads(json_str), "a collections file")
            for name, fields in _json.as_object(document.get("collections"), '"collections"').items():
                manager.collections[name] = collection_class.from_dict(fields)
            manager.update_meta(document.get("_meta") or {})
        except TypeError as error:
            raise ValueError(str(error)) from None
        return manager

    load_from_string = from_json

    @classmethod
    def load(
        cls, filename: str | os.PathLike[str], collection_class: type[Collection] = Collection
    ) -> CollectionManager:
        if "://" in os.fspath(filename):
            raise ValueError(f"load reads a local file: use otel_ml.load_collections for {filename}")
        with open(filename, "rb") as file:
            return cls.from_json(file.read(), collection_class)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, dict):  # As `get_collections` returns them.
            return self.collections == other
        if not isinstance(other, CollectionManager):
            return NotImplemented
        return self.collections == other.collections

    def __repr__(self) -> str:
        return f"<CollectionManager: {', '.join(self.collections)}>"
