import copy
import pickle

import numpy as np
import pytest

from otel_ml.collections import ModeKeys, ReductionConfig, SaveConfig, SaveConfigMode, as_mode, modes
from otel_ml.collections.reduction_config import reduction_names
from otel_ml.collections.save_config import inherit


@pytest.mark.parametrize(
    ("schedule", "saved"),
    [
        (SaveConfigMode(), [0, 500]),
        (SaveConfigMode(save_steps=[3]), [0, 3, 500]),
        (SaveConfigMode(save_interval=4, start_step=5, end_step=16), [8, 12]),
        (SaveConfigMode(save_interval="4", end_step=0, save_steps=np.arange(20, 22)), [20, 21]),
    ],
)
def test_listed_steps_add_to_an_interval_that_start_step_does_not_shift(schedule, saved):
    assert [step for step in range(600) if schedule.should_save_step(step)] == saved


def test_a_partial_dict_leaves_modes_to_inherit():
    config = SaveConfig({modes.EVAL: SaveConfigMode(save_interval=20)})
    assert config.for_mode("train") is None
    assert SaveConfig.from_json(config.to_json()) == config
    with pytest.raises(ValueError, match="no schedule for TRAIN"):
        config.should_save_step(modes.TRAIN, 0)
    config.merge_default_save_config(SaveConfig(save_interval=7))
    assert [config.for_mode(mode).save_interval for mode in ModeKeys] == [7, 20, 7, 7]


def test_plain_arguments_serve_the_modes_that_a_dict_leaves_out():
    config = SaveConfig({"eval": SaveConfigMode(1)}, save_interval=7)
    assert [config.for_mode(mode).save_interval for mode in ModeKeys] == [7, 1, 7, 7]


@pytest.mark.parametrize("clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_only_fields_that_were_not_given_are_inherited(clone):
    own = SaveConfigMode(save_interval=500)
    own.start_step = 0
    parent = SaveConfigMode(save_interval=2, start_step=3, end_step=9)
    merged = inherit(SaveConfig.parse(clone(own)), SaveConfig.parse(parent))
    assert merged.for_mode("train") == SaveConfigMode(save_interval=500, start_step=0, end_step=9)


def test_modes_do_not_share_one_schedule():
    config = SaveConfig(save_steps=[1])
    config.get_save_config(modes.TRAIN).save_steps.append(2)
    assert config.for_mode(modes.EVAL).save_steps == [1]


@pytest.mark.parametrize(
    ("field", "value", "error"),
    [
        ("save_interval", 0, ValueError),
        ("save_interval", "often", ValueError),
        ("save_interval", 2.5, TypeError),
        ("save_interval", True, TypeError),
        ("start_step", -1, ValueError),
        ("save_steps", "1,2", TypeError),
        ("save_steps", [1, -2], ValueError),
    ],
)
def test_a_bad_schedule_names_its_field(field, value, error):
    with pytest.raises(error, match=field):
        SaveConfig(**{field: value})


def test_reductions_have_one_spelling_in_json_and_another_in_records():
    config = ReductionConfig(["min", "max"], abs_reductions=["mean"], norms=["l1"], abs_norms=["l2"])
    assert reduction_names(config) == ("min", "max", "l1", "abs_mean", "abs_l2")
    assert config.to_json_dict()["reductions"] == "min,max,l1_norm,abs_mean,abs_l2_norm"
    assert ReductionConfig.from_json(config.to_json()) == config
    assert config != ReductionConfig(["min", "max"])


def test_unknown_reductions_are_refused_with_the_choices():
    with pytest.raises(ValueError, match=r"min, max, .* not 'median'"):
        ReductionConfig(reductions=["median"])
    with pytest.raises(ValueError, match=r"l2_norm.* not 'l3_norm'"):
        ReductionConfig.from_dict({"reductions": "min,l3_norm"})


def test_modes_are_known_by_name():
    assert as_mode(" Train") is as_mode(modes.TRAIN) is ModeKeys(1)
    with pytest.raises(ValueError, match="train, eval, predict or global, not 'test'"):
        as_mode("test")
