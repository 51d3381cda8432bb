"""Real smdebug reads what we write."""

import json

import ml_dtypes
import numpy as np

from otel_ml.collections import Collection, CollectionManager, ReductionConfig, SaveConfig, modes
from otel_ml.store.run import open_run
from tests.smdebug_oracle import read_with_smdebug, run_in_smdebug
from tests.store.samples import block, new_writer, weights, write_run, write_step
from tests.store.test_smdebug_runs import describe_run

DTYPES = [
    "?",
    "u1",
    "i1",
    "i2",
    "i4",
    "i8",
    "u2",
    "u4",
    "u8",
    "f2",
    "f4",
    "f8",
    "g",
    "c8",
    "c16",
    ">f4",
    ">i2",
    ">u8",
]


def test_every_dtype_shape_and_mode(writer, tmp_path):
    numbers = np.array([[1, 0, 1], [1, 1, 0]])
    dtypes = [*DTYPES, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    tensors = {f"as {np.dtype(dtype)}": numbers.astype(dtype) for dtype in dtypes}
    tensors |= {
        "negative": np.array([-3, 4], np.int8),
        "huge": np.array([2**63], np.uint64),
        "strided": weights(0).T[::2],
        "zero_d": np.array(2.5),
        "text": np.array([["a", "héllo"], ["", "b"]]),
        "bytes": np.array([b"a"]),
        "empty": np.zeros((0, 3)),
        'odd "name"/é:0\n': np.array([np.nan, np.inf]),
    }
    writer.write_collections(CollectionManager({"typed": Collection("typed", "^as ", ["huge"])}))
    writer.write_step(modes.TRAIN, 0, 0, 1, tensors=tensors, shapes={"strided": (2, 3)})
    writer.write_step(modes.EVAL, 0, 1, 2, shapes={"shape only": (7, 2)})
    writer.write_step(modes.PREDICT, 300, 1200, 3, reductions={"reduced": {"l2": 2.0, "abs_max": 1.5}})
    writer.write_step(modes.TRAIN, 0, 0, 4, tensors={"late": np.ones(2)}, shapes={"zero_d": ()})
    writer.close()

    seen = read_with_smdebug(tmp_path)
    ours = describe_run(open_run(tmp_path))
    assert (
        ours["tensors"]["empty"][0].pop("value")["shape"]
        == seen["tensors"]["empty"][0].pop("shape")
        == [0, 3]
    )
    assert seen == ours
    values = {name: records[0].get("value") for name, records in seen["tensors"].items()}
    for name in seen["collections"]["typed"]["tensor_names"][:-1]:
        assert values[name]["shape"] == [2, 3]
        assert values[name]["sum"] in (4, [4, 0]), name
    assert len(seen["collections"]["typed"]["tensor_names"]) == len(dtypes) + 1
    assert [values[name]["first"] for name in ("negative", "huge", "strided", "text", "late", "zero_d")] == [
        [-3, 4],
        [2.0**63],
        [-5, -1, 3, -3],
        ["a", "héllo", "", "b"],
        [1, 1],
        [2.5],
    ]
    assert seen["steps"] == {"TRAIN": [0], "EVAL": [0], "PREDICT": [300], "GLOBAL": [0, 1, 1200]}
    assert seen["tensors"]["shape only"][0]["shape"] == [7, 2]
    assert seen["tensors"]["reduced"][0]["reductions"]["abs_max"]["first"] == [1.5]


def test_a_live_run_of_two_ranks_and_a_child(tmp_path):
    ranks = [new_writer(tmp_path, worker=f"worker_{rank}", num_workers=2) for rank in (0, 1)]
    new_writer(tmp_path, worker="worker_0-77", num_workers=2).append_line("spans", "{}")
    for rank in ranks:
        rank.write_collections(CollectionManager({"weights": Collection("weights", "weight")}))
        write_step(rank, 0)
    write_step(ranks[0], 1)
    seen = read_with_smdebug(tmp_path)
    assert (seen["finished"], seen["steps"]["TRAIN"], seen["incomplete_steps"]) == (False, [0], [1])
    assert seen | {"workers": ["worker_0", "worker_1", "worker_0-77"]} == describe_run(open_run(tmp_path))


def test_a_later_attempt_with_nothing_but_timing_opens(tmp_path):
    write_run(tmp_path)
    second = new_writer(tmp_path)
    second.append_steps(block([0]))
    assert read_with_smdebug(second.location)["tensors"] == {}


def test_its_collection_manager_and_file_reader(writer, tmp_path):
    reduced = ReductionConfig(reductions=["min"], abs_norms=["l2"])
    collection = Collection("weights", "weight", ["a"], reduced, SaveConfig(save_interval=7))
    writer.write_collections(CollectionManager({"weights": collection}))
    write_step(writer, 130)
    code = """
        import glob, json
        from smdebug.core.collection_manager import CollectionManager
        from smdebug.core.reader import FileReader

        weights = CollectionManager.load("collections/000000000/worker_0_collections.json").get("weights")
        records = FileReader(*glob.glob("events/*/*")).read_tensors(check="full")
        records = [[name, step, data.tolist(), mode.name, n] for name, step, data, mode, n in records]
        print(json.dumps([list(weights.tensor_names), weights.reduction_config.abs_norms, records]))
    """
    names, norms, records = json.loads(run_in_smdebug(code, cwd=tmp_path))
    assert (names, norms) == (["a"], ["l2"])
    assert records == [
        ["smdebug/reductions/min/gradient", 130, -130, "TRAIN", 130],
        ["smdebug/reductions/abs_mean/gradient", 130, 130, "TRAIN", 130],
        ["loss", 130, 65, "TRAIN", 130],
        ["weight", 130, weights(130).tolist(), "TRAIN", 130],
    ]
