import json

import numpy as np
import pandas
import pytest
import scipy.sparse
import xgboost

from otel_ml import Collection, ReductionConfig, SaveConfig
from otel_ml.adapters.xgboost import inspection
from tests.adapters.xgboost.boosting import BINARY, FEATURES, matrix, table, train
from tests.recorded import python
from tests.smdebug_oracle import DATA, read_with_smdebug

EVERY = ["metrics", "losses", "hyperparameters", "predictions", "labels"]
EVERY += ["feature_importance", "average_shap", "full_shap", "trees"]
COSTLY = ("predict", "get_score", "get_dump", "save_config")


def value(recorded, name, step):
    return recorded.run.tensor(name).value(step)


@pytest.fixture
def asked(monkeypatch):
    """What the booster is asked, and after which round, but for the gains that diagnosis needs."""
    calls = []
    for name in COSTLY:

        def spy(booster, *args, name=name, original=getattr(xgboost.Booster, name), **kwargs):  # noqa: B008
            if kwargs.get("importance_type") != "total_gain":
                asked_for = "shap" if kwargs.get("pred_contribs") else name
                calls.append((asked_for, booster.num_boosted_rounds() - 1))
            return original(booster, *args, **kwargs)

        monkeypatch.setattr(xgboost.Booster, name, spy)
    return calls


def test_the_values_are_xgboosts_own(record, warnings_said):
    with record(collections=EVERY, save_interval=2) as recorded:
        booster, log = train(5)
    assert value(recorded, "valid-logloss", 4).tolist() == log["valid"]["logloss"][-1:]
    np.testing.assert_array_equal(value(recorded, "predictions", 4), booster.predict(matrix(40, 1)))
    np.testing.assert_array_equal(value(recorded, "predictions", 2), booster[:3].predict(matrix(40, 1)))
    np.testing.assert_array_equal(value(recorded, "labels", 4), table(40, 1)[1])
    for kind in ("weight", "gain", "cover", "total_gain", "total_cover"):
        scores = booster.get_score(importance_type=kind)
        shares = [value(recorded, f"feature_importance/{kind}/{feature}", 4)[0] for feature in scores]
        assert shares == pytest.approx([score / sum(scores.values()) for score in scores.values()])
    shap = booster.predict(matrix(), pred_contribs=True)
    for index, feature in enumerate(FEATURES):
        np.testing.assert_array_equal(value(recorded, f"full_shap/{feature}", 4), shap)
        assert value(recorded, f"average_shap/{feature}", 4) == pytest.approx(
            [shap[:, index].mean()], abs=1e-6
        )
    for column, expected in booster.trees_to_dataframe().items():
        found = value(recorded, f"trees/{column}", 4)
        texts = ["nan" if pandas.isna(each) else each for each in expected]
        np.testing.assert_array_equal(found, texts if found.dtype.kind == "U" else expected)
    assert {key: value(recorded, f"hyperparameters/{key}", 4).tolist() for key in BINARY} == {
        key: given if isinstance(given, list) else [given] for key, given in BINARY.items()
    }
    assert not warnings_said() and not recorded.points("ml.non_finite")


def test_real_smdebug_sees_what_its_own_hook_would_have_saved(record):
    def forms(run):
        kinds = ("dtype", "shape")
        return {
            name: [records[-1]["value"][kind] for kind in kinds[: 1 if name.startswith("trees/") else 2]]
            for name, records in run["tensors"].items()
        }

    theirs = json.loads((DATA / "expected" / "xgboost_all.json").read_text())
    x, y = table(40)
    data, valid = xgboost.DMatrix(x[:30, :3], y[:30]), xgboost.DMatrix(x[30:, :3], y[30:])
    with record(collections="all", save_interval=2) as recorded:
        parameters = {**BINARY, "min_child_weight": 0.1, "nthread": 1}
        xgboost.train(parameters, data, 5, evals=[(data, "train"), (valid, "validation")], verbose_eval=False)
    ours = read_with_smdebug(recorded.folder)
    assert forms(ours) == forms(theirs)
    assert ours["steps"]["GLOBAL"] == theirs["steps"]["GLOBAL"] == ours["steps"]["TRAIN"]
    members = {
        name: each["tensor_names"] for name, each in ours["collections"].items() if each["tensor_names"]
    }
    assert members == {name: theirs["collections"][name]["tensor_names"] for name in ["all", *EVERY]}


def test_show_lists_every_collection(record, tmp_path):
    with record(collections=EVERY) as recorded:
        train(3)
    code = "import runpy; runpy.run_module('otel_ml', run_name='__main__')"
    shown = json.loads(python(code, tmp_path, "show", recorded.folder, "--json").stdout)
    assert shown["modes"]["train"]["steps"] == 3
    assert {name for name, members in shown["collections"].items() if members} == set(EVERY)
    assert shown["collections"]["average_shap"] == sorted(f"average_shap/{each}" for each in FEATURES)
    assert "valid-logloss" in python(code, tmp_path, "show", recorded.folder).stdout


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, set()),
        ({"collections": ["metrics", "labels", "weights"], "save_interval": 1}, set()),
        ({"include_regex": "auc$", "save_interval": 1}, set()),
        ({"collections": "feature_importance", "save_interval": 3}, {("get_score", 0), ("get_score", 3)}),
        ({"include_regex": "^average_shap/mass$", "save_interval": 4}, {("shap", 0), ("shap", 4)}),
        (
            {
                "collections": [
                    "predictions",
                    Collection("trees", save_config=SaveConfig(save_steps=[3], end_step=0)),
                ]
            },
            {("predict", 0), ("predict", 2), ("get_dump", 3)},
        ),
    ],
)
def test_only_what_is_chosen_and_due_is_computed(record, asked, settings, expected):
    with record(**settings):
        train(5)
    assert {call for call in asked if call[0] != "save_config" or not expected} == expected


def test_both_shap_collections_share_one_computation(record, asked):
    with record(collections=["average_shap", "full_shap"]):
        train(1)
    assert asked.count(("shap", 0)) == 1


@pytest.mark.parametrize(
    "parameters",
    [
        {"tree_method": "hist", "subsample": 0.5, "colsample_bylevel": 0.5},
        {"tree_method": "exact", "subsample": 0.5, "num_parallel_tree": 2},
        {"tree_method": "approx", "colsample_bytree": 0.5, "seed_per_iteration": True},
        {"booster": "dart", "rate_drop": 0.4, "subsample": 0.5},
        {"booster": "gblinear", "updater": "coord_descent", "feature_selector": "random"},
        {"objective": "multi:softprob", "num_class": 2, "subsample": 0.5},
        {"objective": "rank:pairwise", "lambdarank_pair_method": "mean"},
        {"objective": "reg:absoluteerror", "subsample": 0.5},
    ],
    ids=lambda parameters: str(next(iter(parameters.values()))),
)
def test_looking_at_a_model_never_changes_it(record, warnings_said, parameters):
    def outcome():
        booster, log = train(4, parameters)
        more, _ = train(3, parameters, xgb_model=booster, evals=[])
        return booster.save_raw(), log, more.save_raw(), xgboost.cv(parameters, matrix(), 3).to_dict()

    off = outcome()
    with record(collections="all", save_interval=1) as recorded:
        assert outcome() == off
    assert recorded.run.tensor("average_shap/mass").steps() == list(range(10))
    assert not warnings_said()


def test_many_classes(record):
    with record(collections=EVERY) as recorded:
        booster, _ = train(3, {"objective": "multi:softprob", "num_class": 3}, classes=3)
    shap = booster.predict(matrix(classes=3), pred_contribs=True)
    assert value(recorded, "predictions", 2).shape == (40, 3)
    assert value(recorded, "full_shap/mass", 2).shape == (120, 3, 5)
    assert value(recorded, "average_shap/mass", 2) == pytest.approx(shap[:, :, 1].mean(axis=0), abs=1e-6)
    assert value(recorded, "trees/Tree", 2).max() == 8


def test_cv_predicts_each_row_by_the_fold_that_left_it_out(record):
    with record(collections=EVERY) as recorded:
        result = xgboost.cv(BINARY, matrix(), 3, nfold=4, shuffle=False)
    labels, predictions = value(recorded, "labels", 2), value(recorded, "predictions", 2)
    np.testing.assert_array_equal(labels, table()[1])
    loss = -np.log(np.where(labels, predictions, 1 - predictions)).mean()
    assert loss == pytest.approx(result["test-logloss-mean"].iloc[-1], rel=1e-5)
    assert value(recorded, "full_shap/mass", 2).shape == (120, 5)
    gains = recorded.run.tensor_names(regex="^feature_importance/gain/")
    assert sum(value(recorded, name, 2)[0] for name in gains) == pytest.approx(1)


def test_categories_booleans_and_a_feature_named_bias(record, warnings_said):
    x, _ = table()
    kinds = pandas.Categorical(np.array(list("abc"))[np.arange(120) % 3])
    frame = pandas.DataFrame({"kind": kinds, "is big": x[:, 0] > 0, "bias": x[:, 1]})
    with record(collections="all") as recorded:
        model = xgboost.XGBRegressor(n_estimators=1, max_depth=3, enable_categorical=True)
        model.fit(frame, 4 * (kinds == "b") + 2 * frame["is big"] + x[:, 1])
    assert set(value(recorded, "trees/Feature", 0)) == {"kind", "is big", "bias", "Leaf"}
    assert value(recorded, "trees/Category", 0)[0] in ("1", "0,2")
    assert len(recorded.run.tensor_names(regex="^average_shap/")) == 4
    assert not recorded.run.tensor_names(collection="biases") and not warnings_said()


def test_a_feature_named_bias_is_in_its_collection(record):
    x, y = table()
    with record(collections="average_shap") as recorded:
        xgboost.train({}, xgboost.DMatrix(x[:, :2], y, feature_names=["bias", "other"]), 1)
    assert recorded.run.tensor_names(collection="average_shap") == ["average_shap/bias", "average_shap/other"]


def test_sparse_data_and_survival_bounds(record, warnings_said):
    x, y = table()
    data = xgboost.DMatrix(scipy.sparse.csr_matrix(x.clip(0)))
    data.set_info(label_lower_bound=y + 1.0, label_upper_bound=np.where(y, np.inf, 2))
    with record(collections=EVERY) as recorded:
        xgboost.train({"objective": "survival:aft"}, data, 1, evals=[(data, "train")], verbose_eval=False)
    assert value(recorded, "predictions", 0).shape == (120,)
    assert recorded.run.tensor_names(collection="losses") == ["train-aft-nloglik"]
    assert "labels" not in recorded.run.tensor_names()
    assert not [each for each in warnings_said() if "feature_dominance" not in each]


def test_what_a_model_cannot_tell_is_left_out_with_one_warning(record, warnings_said):
    x, _ = table()
    with record(collections=["trees", "predictions", "labels"], save_interval=1) as recorded:
        xgboost.XGBRegressor(n_estimators=3, multi_strategy="multi_output_tree").fit(x, x[:, :2])
    (warning,) = warnings_said()
    assert "trees is not recorded" in warning and xgboost.__version__ in warning
    assert value(recorded, "predictions", 2).shape == value(recorded, "labels", 2).shape == (120, 2)


def test_large_shap_values_are_saved_once_and_huge_ones_not_at_all(record, warnings_said, monkeypatch, asked):
    monkeypatch.setattr(inspection, "MAX_REPEATED_BYTES", 5000)
    with record(collections="full_shap") as recorded:
        train(3)
    whole = value(recorded, "full_shap/radius", 2)
    np.testing.assert_array_equal(value(recorded, "full_shap/mass", 2), whole[:, 1])
    asked.clear()
    monkeypatch.setattr(inspection, "MAX_SHAP_BYTES", 1000)
    with record(collections="full_shap"):
        train(3)
    assert ["too large" in each for each in warnings_said()] == [True, False]
    assert ("shap", 0) not in asked


def test_hyperparameters_follow_a_schedule_and_take_any_form(record, warnings_said):
    parameters = {"eta": 0.1, "interaction_constraints": [["mass"], ["radius", "noise"]], "seed": np.int64(1)}
    parameters |= {"monotone_constraints": {"mass": -1}, "gamma": None, "max_delta_step": 0}
    with record(collections="hyperparameters", save_interval=1, hyperparameters={"data": "v2"}) as recorded:
        train(3, parameters, callbacks=[xgboost.callback.LearningRateScheduler([0.5, 0.25, 0.125])])
    assert [value(recorded, "hyperparameters/eta", step)[0] for step in range(3)] == [0.1, 0.5, 0.25]
    assert value(recorded, "hyperparameters/data", 0).tolist() == ["v2"]
    assert len(recorded.run.tensor_names(collection="hyperparameters")) == 6
    assert recorded.run.hyperparameters["seed"] == 1 and not warnings_said()


@pytest.mark.parametrize("raw", [False, True])
def test_reductions_pass_over_text(record, warnings_said, raw):
    trees = Collection("trees", reduction_config=ReductionConfig(["max"], save_raw_tensor=raw))
    with record(collections=[trees]) as recorded:
        train(3)
    assert recorded.run.tensor("trees/Tree").reduction_value(2, "max") == 2
    assert ("trees/ID" in recorded.run.tensor_names()) == raw
    assert not warnings_said()
