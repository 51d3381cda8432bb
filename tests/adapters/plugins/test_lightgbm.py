"""examples/lightgbm_adapter, installed by pip as any other package would be."""

import ast
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import lightgbm
import numpy as np
import pytest
from lightgbm import cv, train

import otel_ml
from otel_ml.testing import capture
from tests import recorded
from tests.adapters import conformance
from tests.recorded import ROOT, Recorded

EXAMPLE = ROOT / "examples" / "lightgbm_adapter"
pytestmark = pytest.mark.filterwarnings("ignore:The argument .eval_set.")  # Older versions have no other.

QUIET = {"verbosity": -1, "num_threads": 1, "num_leaves": 4}
BINARY = {"objective": "binary", "metric": ["auc", "binary_logloss"], **QUIET}


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    options = "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", folder
    subprocess.run([sys.executable, "-m", "pip", "install", *options, EXAMPLE], check=True)
    return folder


@pytest.fixture(autouse=True)
def installed(packages, monkeypatch):
    monkeypatch.syspath_prepend(packages)
    monkeypatch.setenv("PYTHONPATH", str(packages))


def table(seed=0):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(300, 4))
    return x, (x[:, 0] + x[:, 1] + generator.normal(size=300) > 0).astype(int)


def test_it_is_one_short_module_that_uses_only_public_names():
    (path,) = EXAMPLE.rglob("*.py")
    assert len(path.read_text().splitlines()) < 100
    nodes = list(ast.walk(ast.parse(path.read_text())))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert modules - sys.stdlib_module_names == {"lightgbm", "numpy", "otel_ml"}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    assert {each.attr for each in attributes if ast.unparse(each.value) == "otel_ml"} <= set(otel_ml.__all__)
    assert not [each.attr for each in attributes if each.attr.startswith("_")]


def test_train_imported_by_name_has_a_step_for_each_round():
    def fit():
        history, data = {}, lightgbm.Dataset(*table())
        callbacks = [lightgbm.early_stopping(3, verbose=False), lightgbm.record_evaluation(history)]
        booster = train(BINARY, data, 500, [data, lightgbm.Dataset(*table(1))], callbacks=callbacks)
        return booster, history

    with capture(save_interval=1) as captured:
        booster, history = fit()
    assert booster.model_to_string() == fit()[0].model_to_string()
    scores = {f"{data}-{metric}": values for data in history for metric, values in history[data].items()}
    scores["loss"] = scores["training-binary_logloss"]
    assert captured.scalars() == {name: dict(enumerate(values)) for name, values in scores.items()}
    assert len(captured.steps()) == booster.best_iteration + 3 < 500
    assert {tuple(step["phases"]) for step in captured.steps()} == {("boost", "evaluate", "other")}
    gains = captured.tensors()["feature_importance/gain"][4]
    assert gains.mean == pytest.approx(booster.feature_importance("gain", iteration=5).mean())
    assert captured.hyperparameters() == BINARY


def test_cv_has_a_step_for_each_round_of_all_folds():
    with capture() as captured:
        result = cv(BINARY, lightgbm.Dataset(*table()), 7, nfold=3)
    assert result == cv(BINARY, lightgbm.Dataset(*table()), 7, nfold=3)
    assert list(captured.scalars()["loss"].values()) == result["valid binary_logloss-mean"]
    assert [step["step"] for step in captured.steps()] == list(range(7))
    splits = captured.tensors()["feature_importance/split"]
    assert {step: each.mean * each.count for step, each in splits.items()} == pytest.approx(
        {0: 3, 2: 9, 6: 21}
    )


def test_a_training_that_goes_on_keeps_its_numbers():
    booster = train(BINARY, lightgbm.Dataset(*table()), 5)
    with capture() as captured:
        train(BINARY, lightgbm.Dataset(*table()), 2, init_model=booster)
    assert [step["step"] for step in captured.steps()] == [5, 6]


def test_a_loop_by_hand_and_trainings_on_threads_are_counted():
    with capture() as captured:
        booster = lightgbm.Booster(BINARY, lightgbm.Dataset(*table()))
        for _ in range(3):
            booster.update()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda rounds: train(BINARY, lightgbm.Dataset(*table()), rounds), [4, 5]))
    assert sorted(step["step"] for step in captured.steps()) == list(range(12))


def test_the_launcher_records_an_unchanged_classifier(tmp_path):
    script = f"""
        import lightgbm as lgb
        from {__name__} import table
        model = lgb.LGBMClassifier(n_estimators=200, verbosity=-1, n_jobs=1)
        model.fit(*table(), eval_set=[table(1)], callbacks=[lgb.early_stopping(5, verbose=False)])
        print(list(map(float, model.evals_result_["valid_0"]["binary_logloss"])))
        print(model.booster_.model_to_string())
    """
    off = recorded.python(script, tmp_path).stdout
    launching = "import sys, otel_ml.cli; sys.exit(otel_ml.cli.main())"
    (tmp_path / "script.py").rename(tmp_path / "fit.py")
    on = recorded.python(launching, tmp_path, "run", "--out", "run", "fit.py")
    assert on.stdout == off
    run = Recorded(tmp_path / "run")
    assert str(run.values("loss")) == off.splitlines()[0]
    assert run.counts == {"train": len(run.values("loss"))}
    assert run.run.tensor("feature_importance/gain").value(0, mode="train").shape == (4,)


class Objective:
    """Runs the user's code in the middle of a round."""

    action = None

    def __call__(self, labels, predictions):
        Objective.action()
        return predictions - labels + np.random.normal(0, 0.01, len(labels)), np.ones(len(labels))


class TestLightGBM(conformance.Conformance):
    module = "lightgbm"

    def build(self):
        return lightgbm.LGBMRegressor(objective=Objective(), subsample=0.7, subsample_freq=1, **QUIET)

    def train(self, model, steps, on_step=lambda number: None):
        rounds = iter(range(steps))
        Objective.action = lambda: on_step(next(rounds))
        model.set_params(n_estimators=steps).fit(*table(), eval_set=[table()], eval_metric="l2")
        return [float(each) for each in model.evals_result_["valid_0"]["l2"]]

    def weights(self, model):
        return {"leaves": model.booster_.predict(table()[0])}

    def random_state(self):
        """LightGBM's generators cannot be read. The trees, which sample rows, depend on them."""
        return ()

    def patchable(self):
        return [lightgbm, lightgbm.Booster, lightgbm.train, lightgbm.cv]

    def test_weights_are_those_before_the_update(self, record):
        """Trees have no weights. A step holds the importances of the model that its round left."""
        with record() as recorded:
            self.train(model := self.build(), 1)
        assert recorded.summary("feature_importance/split") == otel_ml.summarize(
            1.0 * model.feature_importances_
        )
