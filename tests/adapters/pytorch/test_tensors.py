"""Weights, gradients, activations and optimizer state: their names, values and awkward cases."""

import copy
import dataclasses
import math

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn

import otel_ml
from otel_ml import Collection, ReductionConfig, SaveConfig, SaveConfigMode, modes
from tests.adapters.pytorch.nets import PARAMETERS, Net, data, evaluate, loader, setup, train
from tests.recorded import Recorded, python
from tests.smdebug_oracle import read_with_smdebug

LOSS = "CrossEntropyLoss_output_0"
GRADIENTS = [f"gradient/{name}" for name in PARAMETERS]


def test_by_default_the_files_hold_the_loss_and_reductions_only(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        weight = model.fc1.weight.detach().clone()
        losses = train(model, optimizer, criterion, loader(12))
    run = recorded.run
    assert run.tensor_names() == [LOSS, *PARAMETERS, *GRADIENTS]
    assert run.tensor_names(collection="biases") == ["Net_fc1.bias", "Net_fc2.bias"]
    assert {step: value.item() for step, value in run.tensor(LOSS).values().items()} == {
        step: losses[step] for step in (0, 2, 10)
    }
    tensor = run.tensor("Net_fc1.weight")
    assert tensor.shape(0) == (8, 4)
    assert tensor.reduction_value(0, "l2") == approx(weight.norm().item())
    with pytest.raises(otel_ml.TensorUnavailableForStep):
        tensor.value(0)


def test_with_a_regex_for_the_loss_each_step_folder_has_just_that(record):
    with record(include_regex="loss", save_interval=2) as recorded:
        losses = train(*setup(), loader(10))
    files = sorted(recorded.folder.glob("events/*/*"))
    assert [int(path.parent.name) for path in files] == [0, 2, 4, 6, 8]
    records = [list(otel_ml.FileReader(path).read_tensors()) for path in files]
    assert [[(each[0], each[2].item()) for each in file] for file in records] == [
        [(LOSS, v)] for v in losses[::2]
    ]
    assert recorded.run.tensor_names() == [LOSS]
    assert len(recorded.points("ml.tensor.gradients")) == 5 * 4  # Metrics go on as before.


def test_a_loss_from_a_function_has_smdebugs_name_for_it(record):
    with record() as recorded:
        model, optimizer, _ = setup()
        losses = train(model, optimizer, nn.functional.cross_entropy, loader(1))
    assert recorded.run.tensor_names(collection="losses") == ["loss_output_0"]
    assert recorded.run.tensor("loss_output_0").value(0) == losses[0]


def test_all_holds_everything_raw_and_in_place_activations_spoil_nothing(record):
    (x, y), (plain, _, criterion) = data(), setup()
    criterion(plain(x), y).backward()
    with record(collections="all") as recorded:
        model, optimizer, criterion = setup(torch.optim.Adam)
        train(model, optimizer, criterion, [(x, y)])
    run = recorded.run
    expected = {
        "Net_input_0": x,
        "fc1_output_0": plain.fc1(x),
        "relu_input_0": plain.fc1(x),
        "relu_output_0": plain.fc1(x).relu(),
        "Net_output_0": plain(x),
        "CrossEntropyLoss_input_1": y,
        "Net_fc1.weight": plain.fc1.weight,
        "gradient/Net_fc1.weight": plain.fc1.weight.grad,
        "optimizer/Net_fc1.weight/exp_avg": optimizer.state[model.fc1.weight]["exp_avg"],
    }
    for name, tensor in expected.items():
        np.testing.assert_array_equal(run.tensor(name).value(0), tensor.detach(), name)
    assert run.tensor("fc1_output_0").value(0).min() < 0
    assert run.tensor_names(collection="weights") == ["Net_fc1.weight", "Net_fc2.weight"]


def test_each_collection_keeps_its_own_schedule_and_form_and_smdebug_agrees(record):
    by_mode = {
        modes.TRAIN: SaveConfigMode(save_interval=3),
        modes.EVAL: SaveConfigMode(start_step=1, save_interval=1),
    }
    collections = [
        "weights",
        "optimizer_variables",
        Collection("inputs", save_config=SaveConfig(save_steps=[1], end_step=0)),
        Collection("outputs", save_config=SaveConfig({modes.EVAL: SaveConfigMode(save_interval=2)})),
        Collection("relu", include_regex="relu_output", save_config=by_mode),
        Collection(
            "gradients", reduction_config=ReductionConfig(["variance"], ["mean"], ["l1"], save_shape=True)
        ),
    ]
    with record(collections=collections, save_interval=4) as recorded:
        model, optimizer, criterion = setup(momentum=0.9)
        train(model, optimizer, criterion, loader(5))
        gradient = model.fc2.weight.grad.double().numpy()
        evaluate(model, criterion, loader(3))
        live = otel_ml.get_collections()
        path = otel_ml.get_path_to_collections(recorded.folder) + otel_ml.DEFAULT_COLLECTIONS_FILE_NAME
        assert live == otel_ml.CollectionManager.load(path).collections
        assert otel_ml.CollectionManager.load(path) == live
    run = recorded.run
    expected = {
        "Net_fc1.weight": ([0, 4], [0]),
        "optimizer/Net_fc2.bias/momentum_buffer": ([0, 4], []),
        "Net_input_0": ([1], [1]),
        "Net_output_0": ([0, 4], [0, 2]),
        "relu_output_0": ([0, 3], [1, 2]),
        "gradient/Net_fc2.weight": ([0, 4], []),
        LOSS: ([0, 4], [0]),
    }
    assert {
        name: (run.tensor(name).steps("train"), run.tensor(name).steps("eval")) for name in expected
    } == expected
    assert not {"Net_fc1.bias", "relu_input_0", "fc1_output_0"} & set(run.tensor_names())
    assert run.tensor("gradient/Net_fc2.weight").reduction_values(4, "train") == approx(
        {
            ("variance", False): gradient.var(),
            ("mean", True): abs(gradient).mean(),
            ("l1", False): abs(gradient).sum(),
        }
    )
    assert {point["ml.tensor.name"] for point in recorded.points("ml.tensor.relu")} == {"relu_output_0"}
    assert collections[-1].tensor_names == set()  # The user's objects are not changed.

    seen = read_with_smdebug(recorded.folder)
    assert sorted(seen["tensors"]) == run.tensor_names()
    for name, collection in seen["collections"].items():
        assert collection["tensor_names"] == run.tensor_names(collection=name)
    for name, records in seen["tensors"].items():
        assert [each["step"] for each in records] == run.tensor(name).steps()
        for each in records:
            assert run.mode_modestep(each["step"]) == (modes[each["mode"]], each["mode_step"])
            if "value" in each:
                assert each["value"]["sum"] == approx(run.tensor(name).value(each["step"]).sum(), abs=1e-5)


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    note: str


class Containers(nn.Linear):
    def forward(self, x, *, extra):
        out = super().forward(x)
        self.returned = {"logits": out, "pair": Pair(out + 1, "text"), "rest": (None, (out + 2,))}
        return self.returned


def test_the_leaves_of_containers_have_stable_names(record):
    with record(collections="inputs,outputs") as recorded, torch.no_grad():
        model = Containers(4, 2)
        out = model(torch.ones(1, 4), extra=[torch.zeros(1)])
    assert out is model.returned
    assert recorded.run.tensor_names() == [
        f"Containers_{name}"
        for name in ("input_0", "input_extra_0", "output_logits", "output_pair_left", "output_rest_1_0")
    ]
    np.testing.assert_array_equal(
        recorded.run.tensor("Containers_output_rest_1_0").value(0), out["logits"] + 2
    )


def test_a_sparse_gradient_is_summarised_as_it_is(record):
    with record() as recorded:
        model = nn.Embedding(1_000_000, 16, sparse=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.tensor([5, 5, 7])).sum().backward()
        optimizer.step()
    summary = recorded.summary("gradient/Embedding_weight")
    assert (summary.count, summary.zero_count, summary.max) == (16_000_000, 16_000_000 - 32, 2)
    assert not model.weight.grad.is_coalesced()


def test_divergence_is_counted_and_named_and_training_goes_on(tmp_path):
    script = """
        from tests.adapters.pytorch.nets import *
        model, optimizer, criterion = setup()
        train(model, optimizer, criterion, loader(5))
        model.fc1.weight.data.fill_(float("nan"))
        model.fc2.weight.data[0] = float("inf")
        train(model, optimizer, criterion, loader(3))
    """
    result = python(script, tmp_path, OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR="run", OTEL_ML_SAVE_INTERVAL=1)
    recorded = Recorded(tmp_path / "run")
    assert recorded.counts == {"train": 8}
    first, second = recorded.summary("Net_fc1.weight", 5), recorded.summary("Net_fc2.weight", 5)
    assert (first.count, first.nan_count, second.count, second.inf_count) == (0, 32, 16, 8)
    assert math.isfinite(second.mean) and math.isnan(recorded.values("grad_norm")[5])
    assert "Net_fc1.weight held 32 NaN among 32 values at step 5" in result.stderr
    counted = {
        p.get("ml.tensor.name") or p["ml.scalar.name"]: int(p["asInt"])
        for p in recorded.points("ml.non_finite")
    }
    assert (counted["Net_fc1.weight"], counted["loss"]) == (3 * 32, 3)


def test_lazy_parameters_are_picked_up_once_they_exist(record, warnings_said):
    with record() as recorded:
        model = nn.Sequential(nn.LazyLinear(3))
        otel_ml.watch(model, "lazy")
        with otel_ml.step():
            model(data()[0]).sum().backward()
    assert recorded.summary("lazy_0.weight").count == recorded.summary("gradient/lazy_0.weight").count == 12
    assert not warnings_said()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_models_of_any_precision(record, dtype):
    with record(collections="weights") as recorded:
        model, optimizer, criterion = setup()
        weight, (x, y) = model.to(dtype).fc1.weight.detach().double().numpy().copy(), data()
        losses = train(model, optimizer, criterion, [(x.to(dtype), y)])
    assert recorded.values("loss") == losses
    assert recorded.summary("Net_fc1.weight").mean == approx(weight.mean())
    np.testing.assert_array_equal(recorded.run.tensor("Net_fc1.weight").value(0), weight)


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.zeros(4))
        self.twin = self.fc1

    def loss(self, x):
        return self.fc2(self.twin(x + self.token)).sum()


@pytest.mark.parametrize("made_first", [False, True])
def test_a_model_is_named_whole_when_only_its_parts_are_called(record, made_first):
    model = Tied() if made_first else None
    with record() as recorded:
        if made_first:
            otel_ml.watch(model)
        model = model or Tied()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model.loss(data()[0]).backward()
        optimizer.step()
    assert recorded.run.tensor_names(collection="weights") == [
        "Tied_fc1.weight",
        "Tied_fc2.weight",
        "Tied_token",
    ]


def test_a_copy_does_not_report_as_the_original_and_loads_without_us(record, tmp_path):
    with record() as recorded:
        model, optimizer, criterion = setup()
        otel_ml.watch(model)
        train(model, optimizer, criterion, loader(1))
        torch.save(model, tmp_path / "model.pt")
        evaluate(twin := copy.deepcopy(model), criterion, loader(1))
    assert recorded.summary("Net#2_fc1.weight", 0, "eval") == otel_ml.summarize(twin.fc1.weight)
    assert recorded.run.tensor("Net_fc1.weight").steps("eval") == []
    script = """
        import sys, torch
        sys.modules["otel_ml"] = None
        print(torch.load("model.pt", weights_only=False).fc1.out_features)
    """
    assert python(script, tmp_path).stdout == "8\n"


def test_two_ranks_with_sharded_parameters_each_measure_their_own_part(tmp_path):
    script = """
        import os, subprocess, sys
        if "RANK" not in os.environ:
            shared = {**os.environ, "WORLD_SIZE": "2", "OTEL_ML_ENABLED": "true"}
            ranks = [subprocess.Popen([sys.executable, __file__], env={**shared, "RANK": r}) for r in "01"]
            sys.exit(max(rank.wait() for rank in ranks))

        import torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from tests.adapters.pytorch.nets import *
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", f"file://{os.path.abspath('store')}", rank=rank, world_size=2)
        model, _, criterion = setup()
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        train(model, torch.optim.SGD(model.parameters(), 0.1), criterion, loader(3))
        dist.destroy_process_group()
    """
    result = python(script, tmp_path, OTEL_ML_OUT_DIR="run", GLOO_SOCKET_IFNAME="lo")
    recorded = Recorded(tmp_path / "run")
    assert recorded.run.workers() == ["worker_0", "worker_1"] and recorded.run.finished
    assert result.stderr.count("otel-ml:") == 1
    whole = setup()[0].fc2.weight
    for worker, part in zip(recorded.run.workers(), whole.split(2), strict=True):
        assert recorded.run.tensor("Net_fc2.weight").summary(0, "train", worker) == otel_ml.summarize(part)
        assert (
            recorded.run.tensor("gradient/Net_fc2.weight").summary(2, "train", worker).count == part.numel()
        )
    assert {point["ml.tensor.part"] for point in recorded.points("ml.tensor.gradients")} == {"shard"}
    roots = [span for span in recorded.spans if span["name"] == "train step"]
    assert (len(roots), len({span["traceId"] for span in roots})) == (6, 3)


def test_a_regex_narrows_the_weights_and_lets_in_no_gradient_or_momentum(record):
    narrowed = Collection("weights", include_regex="fc1.weight", save_histogram=False)
    with record(collections=[narrowed]) as recorded:
        train(*setup(momentum=0.9), loader(2))
    assert recorded.run.tensor_names(regex="weight") == ["Net_fc1.weight"]
    assert "ml.tensor.weights" not in recorded.metric_names and "ml.tensor.biases" in recorded.metric_names
