"""The first FSDP on two real ranks."""

import json

import numpy as np
import pytest
from pytest import approx

import otel_ml
from otel_ml.cli import main
from tests.ranks.flat_sharded import KEPT_STEP
from tests.ranks.launching import told, torchrun


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flat_sharded")
    torchrun(folder, "tests.ranks.flat_sharded")
    return folder


@pytest.fixture(scope="module")
def wholes(folder):
    with np.load(folder / "own.npz") as saved:
        assert len(saved) == 8
        return dict(saved)


def test_recording_changes_no_result(folder):
    for rank in range(2):
        assert told(folder, "own", rank) == told(folder, "unrecorded", rank)


def test_slices_make_the_whole_tensor_flattened(folder, wholes):
    run = otel_ml.open_run(folder / "own")
    for name, whole in wholes.items():
        assert run.tensor(name).sharded and run.tensor(name).summary(KEPT_STEP).count == whole.size
        assert np.array_equal(run.tensor(name).value(KEPT_STEP), whole.ravel())


def test_flat_parameters_are_sharded_too(folder, wholes):
    value = otel_ml.open_run(folder / "flat").tensor("gradient/Net__flat_param").value(KEPT_STEP)
    assert value == approx(np.append(wholes["gradient/Net_fc1.weight"], wholes["gradient/Net_fc1.bias"]))


def test_only_a_rank_that_has_all_the_gradients_has_their_norm(folder):
    norms = {
        name: otel_ml.open_run(folder / name).scalars("grad_norm")[1] for name in ("own", "flat", "whole")
    }
    assert {name: len(values) for name, values in norms.items()} == {"own": 0, "flat": 0, "whole": 4}
    assert not otel_ml.open_run(folder / "whole").tensor("Net_fc1.weight").sharded


@pytest.mark.parametrize("name", ["own", "flat", "whole"])
def test_shards_are_not_replicas_that_drifted(folder, name, capsys):
    main(["check", str(folder / name), "--json"])
    assert {each["rule"] for each in json.loads(capsys.readouterr().out)["findings"]} <= {"straggler"}
