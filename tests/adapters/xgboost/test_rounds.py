"""A step for each round, whichever way the training is run."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sklearn.base
import xgboost
from sklearn.model_selection import GridSearchCV
from xgboost import train as imported_early

import otel_ml
from otel_ml.adapters.xgboost import metrics, private
from otel_ml.testing import capture
from tests.adapters.xgboost.boosting import BINARY, Act, matrix, table, train
from tests.recorded import ROOT, Recorded, python


@pytest.fixture(params=["automatic", "explicit", "both"])
def attached(request, record):
    """As `record`, and the callbacks to add after the user's own."""
    callbacks = [] if request.param == "automatic" else ["xgboost", "xgboost"]
    return (
        lambda **settings: record(instrument=request.param != "explicit", **settings),
        lambda: list(map(otel_ml.callback, callbacks)),
    )


def test_each_round_has_the_metrics_that_xgboost_logged(attached, warnings_said):
    record, ours = attached
    with record() as recorded:
        _, log = train(12, callbacks=ours())
    assert recorded.counts == {"train": 12}
    for data in ("train", "valid"):
        for metric in ("auc", "logloss"):
            assert recorded.values(f"{data}-{metric}") == log[data][metric]
    assert recorded.values("loss") == log["train"]["logloss"]
    assert recorded.values("batch_size") == [120] * 12
    assert recorded.run.tensor_names() == ["train-auc", "train-logloss", "valid-auc", "valid-logloss"]
    assert recorded.run.tensor_names(collection="metrics") == recorded.run.tensor_names()
    assert recorded.run.tensor_names(collection="losses") == ["train-logloss", "valid-logloss"]
    assert recorded.run.tensor("valid-auc").steps() == [0, 2, 10]
    assert recorded.run.hyperparameters == {**BINARY, "num_boost_round": 12}
    assert not warnings_said()


@pytest.mark.parametrize("save_best", [False, True])
def test_the_round_that_stops_early_is_recorded(attached, save_best):
    record, ours = attached
    stopping = xgboost.callback.EarlyStopping(rounds=3, save_best=save_best)
    with record(collections="trees", save_interval=1) as recorded:
        _, log = train(200, callbacks=[stopping, *ours()])
    losses = log["valid"]["logloss"]
    assert len(losses) < 200
    assert recorded.values("valid-logloss") == losses
    assert recorded.run.tensor("trees/Tree").value(len(losses) - 1).max() == len(losses) - 1


@pytest.mark.parametrize("ours_first", [False, True])
def test_a_round_that_a_callback_calls_off_is_no_step(attached, ours_first):
    record, ours = attached
    stop = [Act("before_iteration", lambda number: number == 3)]
    with record() as recorded:
        train(9, callbacks=ours() + stop if ours_first else stop + ours())
        train(2, callbacks=ours())
    assert recorded.numbers("loss") == [0, 1, 2, 3, 4]
    assert recorded.counts == {"train": 5}


def test_continued_training_goes_on_from_the_models_count(attached, tmp_path):
    record, ours = attached
    train(5)[0].save_model(tmp_path / "model.json")
    with record() as recorded:
        booster, _ = train(3, xgb_model=tmp_path / "model.json", callbacks=ours())
        train(2, xgb_model=booster, callbacks=ours())
    assert recorded.numbers("loss") == [5, 6, 7, 8, 9]


def test_cv_has_a_step_for_each_round_of_all_its_folds(attached):
    record, ours = attached
    with record() as recorded:
        result = xgboost.cv(BINARY, matrix(), 5, nfold=3, callbacks=ours())
    assert recorded.counts == {"train": 5}
    assert recorded.values("loss") == result["train-logloss-mean"].tolist()
    assert recorded.values("test-auc") == result["test-auc-mean"].tolist()
    assert recorded.values("test-logloss-std") == result["test-logloss-std"].tolist()
    assert recorded.run.tensor_names(collection="losses") == ["test-logloss", "train-logloss"]
    assert recorded.run.hyperparameters["eval_metric"] == ["auc", "logloss"]


@pytest.mark.parametrize("moment", ["before_iteration", "after_iteration", "obj", "custom_metric"])
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_the_next_training_is_recorded_after_an_exception(attached, moment, error):
    def fail(*arguments):
        raise error

    record, ours = attached
    options = {"callbacks": [Act(moment, fail)]} if "iteration" in moment else {moment: fail, "callbacks": []}
    with record() as recorded:
        with pytest.raises(error) as caught:  # It keeps the frames, and so the booster, as a notebook does.
            train(3, **{**options, "callbacks": ours() + options["callbacks"]})
        _, log = train(3, callbacks=ours())
    assert caught.value.__context__ is None
    assert recorded.values("loss")[-3:] == log["train"]["logloss"]


def test_a_failed_round_is_marked_and_ends_at_once(record):
    with record() as recorded:
        with pytest.raises(ZeroDivisionError):
            train(3, callbacks=[Act("after_iteration", lambda number: 1 / (number - 1) > 0)])
        with otel_ml.step():
            pass
    steps = sorted((span["ml.step"], span.get("error.type")) for span in recorded.spans if "ml.step" in span)
    assert steps == [(0, None), (1, "ZeroDivisionError"), (2, None)]


def test_the_callback_alone_lets_go_when_a_failed_training_is_dropped(record):
    with record(instrument=False) as recorded:
        with pytest.raises(ZeroDivisionError):
            train(3, obj=lambda *_: 1 / 0, callbacks=[otel_ml.callback("xgboost")])
        gc.collect()
        for _ in range(2):
            with otel_ml.step():
                pass
    assert recorded.counts == {"train": 2}


def test_time_goes_to_boosting_evaluating_and_checkpoints(tmp_path):
    def metric(predictions, data):
        captured.advance(0.01)
        return "my-accuracy", 0.5

    with capture() as captured:
        train(3, custom_metric=metric, callbacks=[xgboost.callback.TrainingCheckPoint(tmp_path, interval=1)])
    assert captured.steps()[-1]["phases"] == {"boost": 0, "evaluate": 0.02, "checkpoint": 0, "other": 0}
    assert [step["duration"] for step in captured.steps()] == [0.02] * 3


def test_a_custom_metric_is_recorded_and_may_save_values(record):
    def metric(predictions, data):
        otel_ml.save_scalar("inside", len(seen))
        seen.append(data)
        return "my-accuracy", 0.5

    seen = []
    with record() as recorded:
        train(3, custom_metric=metric)
    assert recorded.values("inside") == [1, 3, 5]
    assert recorded.values("valid-my-accuracy") == [0.5] * 3
    assert "valid-my-accuracy" not in recorded.run.tensor_names(collection="losses")


def test_with_no_evaluation_there_are_steps_but_no_loss(record):
    with record() as recorded:
        imported_early([("max_depth", 1), ("eval_metric", "mae"), ("eval_metric", "rmse")], matrix(), 3)
    assert recorded.counts == {"train": 3}
    assert recorded.run.scalar_names() == ["batch_size"]
    assert recorded.run.hyperparameters["eval_metric"] == ["mae", "rmse"]


def test_no_round_leaves_nothing(record):
    with record() as recorded:
        train(0)
    assert not recorded.folder.exists()


@pytest.mark.parametrize(
    ("names", "training_set", "loss"),
    [
        (("valid-logloss", "train-error", "train-logloss"), "train", "train-logloss"),
        (("a-auc", "a-merror", "b-merror"), None, "a-merror"),
        (("a-tweedie-nloglik@1.5",), None, "a-tweedie-nloglik@1.5"),
        (("loss-ndcg@5", "loss-map", "loss-aucpr", "loss-f1", "loss-rmse-std"), None, None),
    ],
)
def test_which_metric_is_the_loss(names, training_set, loss):
    assert metrics.main_loss(names, training_set) == loss


def test_the_scikit_learn_estimators(record, warnings_said):
    x, y = table(classes=3)
    queries = np.repeat(np.arange(12), 10)
    with record(collections="all") as recorded:
        classifier = xgboost.XGBClassifier(n_estimators=3).fit(x, y, eval_set=[(x[:30], y[:30])], verbose=0)
        ranker = xgboost.XGBRanker(n_estimators=2, eval_metric="ndcg@3")
        ranker.fit(x, y, qid=queries, eval_set=[(x, y)], eval_qid=[queries], verbose=0)
        xgboost.XGBRFRegressor(n_estimators=5).fit(x, y)
        otel_ml.watch(classifier)
        classifier.predict(x)
    assert recorded.counts == {"train": 3 + 2 + 1}
    assert recorded.values("loss") == classifier.evals_result()["validation_0"]["mlogloss"]
    assert recorded.values("validation_0-ndcg@3") == ranker.evals_result()["validation_0"]["ndcg@3"]
    assert recorded.run.tensor_names(collection="metrics") == ["validation_0-mlogloss"]
    assert classifier.callbacks is None and not warnings_said()


def test_searches_and_threads_count_every_round(record):
    with record() as recorded:
        GridSearchCV(xgboost.XGBClassifier(n_estimators=2), {"max_depth": [1, 2]}, cv=2).fit(*table())
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(train, [5, 6, 7]))
    assert sorted(recorded.run.step_table().steps) == list(range(2 * 5 + 18))
    assert len(recorded.values("loss")) == 18


def test_a_loop_of_the_programs_own(record):
    data = matrix()
    with record(collections="labels", save_interval=1) as recorded:
        booster = xgboost.Booster({"max_depth": 1}, [data])
        for number in range(3):
            booster.update(data, number)
        booster.update(dtrain=data, iteration=3, fobj=lambda p, _: (p, np.ones(120)))
        booster.boost(data, 4, grad=np.ones(120), hess=np.ones(120))
        with pytest.raises(TypeError, match="Invalid training matrix"):
            booster.update("data", 5)
    assert recorded.run.tensor("labels").steps() == [0, 1, 2, 3, 4]
    assert (recorded.phases()["boost"] > 0).all()


def test_the_users_steps_take_over(attached):
    record, ours = attached
    with record() as recorded:
        logs = [train(rounds, callbacks=ours())[1] for rounds in otel_ml.steps([3, 5])]
    assert recorded.counts == {"train": 2}
    assert recorded.values("loss") == [log["train"]["logloss"][-1] for log in logs]


def test_a_training_inside_a_round_is_part_of_it(attached):
    def inner(number):
        train(2, {"eval_metric": "mae"}, callbacks=ours())
        with pytest.raises(ZeroDivisionError):
            train(2, obj=lambda *_: 1 / 0)

    record, ours = attached
    with record() as recorded:
        _, log = train(3, callbacks=[*ours(), Act("before_iteration", inner)])
    assert recorded.counts == {"train": 3}
    assert recorded.values("loss") == log["train"]["logloss"]
    assert "train-mae" not in recorded.run.scalar_names()


def test_the_run_may_end_in_the_middle(attached):
    record, ours = attached
    end = Act("after_iteration", lambda number: number == 1 and otel_ml.shutdown())
    with record() as recorded:
        booster, _ = train(4, callbacks=[*ours(), end])
    assert (booster.num_boosted_rounds(), recorded.counts) == (4, {"train": 2})


def test_arguments_are_neither_changed_nor_kept(attached):
    record, ours = attached
    with record(collections="all"):
        data, parameters, callbacks = matrix(), copy.deepcopy(BINARY), ours()
        evals, before = [(data, "train")], callbacks[:]
        booster = xgboost.train(parameters, data, 2, evals=evals, callbacks=callbacks, verbose_eval=False)
        assert (parameters, callbacks, evals, booster.attributes()) == (BINARY, before, [(data, "train")], {})
        alive = weakref.ref(data), weakref.ref(booster)
        del data, evals, booster
        assert [each() for each in alive] == [None, None]


def test_the_callback_survives_cloning_and_leaves_pickles_clean(record):
    with record(instrument=False) as recorded:
        model = xgboost.XGBClassifier(n_estimators=2, callbacks=[otel_ml.callback("xgboost")])
        pickled = pickle.dumps(sklearn.base.clone(model).fit(*table()))
    assert b"otel_ml" not in pickled
    pickle.loads(pickled).fit(*table())
    model.fit(*table())
    assert recorded.counts == {"train": 2}


def test_without_the_container_rounds_are_still_steps(record, warnings_said, monkeypatch):
    monkeypatch.setattr(private, "CONTAINER_METHODS", ("moved",))
    with record() as recorded:
        assert not warnings_said()
        train(3)
    (warning,) = warnings_said()
    assert f"xgboost {xgboost.__version__} has no CallbackContainer" in warning
    assert recorded.counts == {"train": 3}


def test_without_the_loops_variables_metrics_are_still_recorded(record, warnings_said, monkeypatch):
    monkeypatch.setattr(private, "loops", list)
    with record(collections="all") as recorded:
        _, log = train(3)
    (warning,) = warnings_said()
    assert xgboost.__version__ in warning and "only steps and metrics" in warning
    assert recorded.values("loss") == log["train"]["logloss"]


def test_the_example(tmp_path):
    code = (ROOT / "examples" / "xgboost_cancer.py").read_text()
    assert "otel" not in code.lower()
    variables = {"OTEL_ML_ENABLED": "true", "OTEL_ML_COLLECTIONS": "feature_importance"}
    words = python(code, tmp_path, OTEL_ML_OUT_DIR=tmp_path / "run", **variables).stdout.split()
    recorded = Recorded(tmp_path / "run")
    assert float(words[-1].rstrip("%")) > 90
    assert recorded.counts == {"train": int(words[0])}
    assert recorded.values("loss")[-1] < 0.1
    assert "feature_importance/gain/worst perimeter" in recorded.run.tensor_names()
