import os
import subprocess

import pytest

from otel_ml.collections import (
    DEFAULT_COLLECTIONS_FILE_NAME,
    Collection,
    CollectionManager,
    ReductionConfig,
    SaveConfigMode,
    get_path_to_collections,
    get_worker_name_from_collection_file,
    modes,
)
from tests.tools import program


@pytest.fixture
def manager():
    manager = CollectionManager()
    manager.create_collection("default")
    manager.get("default").include("loss")
    manager.add("default")
    manager.add(Collection("é", ["x"], ["t"], ReductionConfig(norms=["l2"]), {modes.EVAL: SaveConfigMode(3)}))
    manager.set_num_workers(2)
    return manager


def test_adding_a_name_again_keeps_the_collection_and_adding_an_object_replaces_it(manager):
    assert manager.get("default").include_regex == ["loss"]
    manager.add(Collection("default"))
    assert manager.collections["default"].include_regex == []
    with pytest.raises(KeyError, match="nothing"):
        manager.get("nothing", create=False)
    with pytest.raises(TypeError):
        manager.add(3)


def test_export_then_load(manager, tmp_path):
    manager.export(tmp_path, DEFAULT_COLLECTIONS_FILE_NAME)
    assert os.listdir(tmp_path / "collections/000000000") == ["worker_0_collections.json"]
    loaded = CollectionManager.load(get_path_to_collections(tmp_path) + DEFAULT_COLLECTIONS_FILE_NAME)
    assert loaded == manager != CollectionManager()
    assert loaded.meta == {"num_workers": 2}


def test_smdebug_loads_the_file_and_writes_the_same(manager, tmp_path):
    manager.export(tmp_path, "ours.json")
    code = """if True:
        from smdebug.core.collection_manager import CollectionManager
        CollectionManager.load("collections/000000000/ours.json").export(".", "theirs.json")
    """
    subprocess.run([program("smdebug", "python"), "-c", code], cwd=tmp_path, check=True, capture_output=True)
    assert CollectionManager.load(tmp_path / "collections/000000000/theirs.json") == manager


@pytest.mark.parametrize(("out_dir", "file_name"), [("s3://bucket/run", "a.json"), (".", "../a.json")])
def test_export_stays_in_a_local_collections_folder(manager, tmp_path, monkeypatch, out_dir, file_name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError):
        manager.export(out_dir, file_name)
    assert not os.listdir()


@pytest.mark.parametrize(
    "text",
    ["", "[]", "{}", '{"collections": {"a": 1}}', '{"collections": {"a": {"name": 1}}}', "[" * 100_000],
    ids=lambda text: text[:40],
)
def test_a_damaged_file_is_a_value_error(text):
    with pytest.raises(ValueError):
        CollectionManager.from_json(text)


@pytest.mark.parametrize(
    ("name", "worker"),
    [("worker_12", "worker_12"), ("_job-worker_task-1_device-GPU-0", "/job:worker/task:1/device:GPU:0")],
)
def test_worker_names(name, worker):
    path = f"s3://a__b/collections/000000000/{name}_collections.json"
    assert get_worker_name_from_collection_file(path) == worker


def test_loading_from_s3_points_to_what_can():
    with pytest.raises(ValueError, match=r"otel_ml\.load_collections"):
        CollectionManager.load("s3://bucket/run/collections/000000000/worker_0_collections.json")
