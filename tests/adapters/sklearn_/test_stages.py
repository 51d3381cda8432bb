"""Each stage is counted once, under its name and in its mode."""

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier
from sklearn.feature_selection import RFECV
from sklearn.frozen import FrozenEstimator
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import FeatureUnion, Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, StandardScaler

import otel_ml
from otel_ml.store import components
from tests.adapters.sklearn_.pipelines import NESTED_PARENTS, Duck, Stage, X, Y, nested, plain
from tests.adapters.stages.counting import attributes, counts, histogram, parents, seconds
from tests.recorded import ROOT, Recorded, python

PLAIN = ("Pipeline", "StandardScaler", "LogisticRegression")


def test_fitting_scoring_and_prediction_are_apart(record):
    with record() as recorded:
        model = plain().fit(X, Y)
        model.score(X, Y)
        model.predict(X[:5]), model.predict_proba(X[:5]), model.decision_function(X[:5])
    for mode, count in {"train": 1, "eval": 1, "predict": 3}.items():
        assert counts(mode) == dict.fromkeys(PLAIN, count)
        points = histogram(recorded, mode=mode)
        assert {name: int(point["count"]) for name, point in points.items()} == counts(mode)
        assert {point["ml.pipeline.name"] for point in points.values()} == {"Pipeline"}
    assert {span["ml.batch.size"] for span in recorded.spans if span["ml.mode"] == "predict"} == {5}
    assert recorded.counts == {}


@pytest.mark.parametrize(("backend", "n_jobs"), [("loky", None), ("threading", 2), ("loky", 2)])
def test_nested_composites_make_one_tree(record, backend, n_jobs):
    with record() as recorded, joblib.parallel_config(backend):
        predicted = nested(n_jobs).fit(X, Y).predict_proba(X)
    assert counts("train") == counts() == dict.fromkeys(NESTED_PARENTS, 1)
    assert parents(recorded) == dict.fromkeys(NESTED_PARENTS.items(), 2)
    assert predicted.tobytes() == nested().fit(X, Y).predict_proba(X).tobytes()


@pytest.mark.parametrize("n_jobs", [None, 2])
def test_time_goes_to_the_stage_that_took_it(record, n_jobs):
    columns = ColumnTransformer([("quick", Stage(), [0]), ("slow", Stage(0.3), [1])], n_jobs=n_jobs)
    with record(), joblib.parallel_config("threading"):
        columns.fit(X).transform(X)
    for mode in ("train", "predict"):
        assert seconds("Stage[quick]", mode) < 0.3 <= seconds("Stage[slow]", mode)


def test_one_object_under_two_names_is_two_stages(record):
    scaler = StandardScaler()
    with record():
        ColumnTransformer([("a", scaler, [0]), ("b", scaler, [1])]).fit(X).transform(X)
        assert (
            counts("train")
            == counts()
            == {"ColumnTransformer": 1, "StandardScaler[a]": 1, "StandardScaler[b]": 1}
        )


def test_what_is_passed_through_or_dropped_is_no_stage(record):
    entries = [("kept", "passthrough", [0]), ("gone", "drop", [1]), ("log", FunctionTransformer(np.log), [2])]
    columns = ColumnTransformer([*entries, ("idle", PCA(), [])], remainder=MinMaxScaler())
    union = FeatureUnion([("gone", "drop"), ("scale", StandardScaler())])
    with record():
        make_pipeline(columns, "passthrough", union, "passthrough").fit(X).transform(X)
    names = ("Pipeline", "ColumnTransformer", "FunctionTransformer", "MinMaxScaler", "FeatureUnion")
    assert counts("train") == counts() == dict.fromkeys((*names, "StandardScaler"), 1)


def test_memory_counts_only_the_stages_that_ran(record, tmp_path):
    def model(size):
        steps = [("a", PCA(3)), ("b", PCA(size)), ("model", LogisticRegression())]
        return Pipeline(steps, memory=str(tmp_path / "cache"))

    with record():
        model(2).fit(X, Y)
        model(1).fit(X, Y).predict(X)
    assert counts("train") == {"Pipeline": 2, "PCA[a]": 1, "PCA[b]": 2, "LogisticRegression": 2}
    assert set(counts().values()) == {1}


def test_a_stage_that_inherits_nothing(record):
    with record():
        ColumnTransformer([("a", Duck(), [0]), ("b", Stage(), [1])]).fit(X).transform(X)
    assert counts() == {"ColumnTransformer": 1, "Duck": 1, "Stage": 1}
    assert counts("train")["Duck"] == 2  # It is fitted, and then transforms.


def test_a_stage_that_hands_its_methods_on(record):
    model = make_pipeline(FrozenEstimator(StandardScaler().fit(X)), LogisticRegression())
    with record():
        model.fit(X, Y).predict(X)
    assert counts() == {"Pipeline": 1, "FrozenEstimator": 1, "LogisticRegression": 1}


def test_subclasses_count_once_whenever_they_were_defined(record):
    class Extending(Pipeline):
        def predict(self, x):
            return super().predict(x)

    with record():

        class Replacing(Pipeline):
            def predict(self, x):
                return self[-1].predict(self[0].transform(x))

        for kind in (Extending, Replacing):
            kind(plain().steps).fit(X, Y).predict(X)
    assert counts() == {"Extending": 1, "Replacing": 1, "StandardScaler": 2, "LogisticRegression": 2}


@pytest.mark.parametrize("n_jobs", [None, 2])
def test_model_selection_trains_and_evaluates(record, n_jobs):
    def search():
        return GridSearchCV(plain(), {"model__C": [0.1, 1]}, cv=3, scoring="f1_macro", n_jobs=n_jobs).fit(
            X, Y
        )

    with record():
        found = search()
        assert (counts("train"), counts("eval")) == (dict.fromkeys(PLAIN, 7), dict.fromkeys(PLAIN, 6))
        cross_val_score(plain(), X, Y, cv=2, scoring=lambda model, x, y: len(model.predict(x)), n_jobs=n_jobs)
        cross_val_predict(plain(), X, Y, cv=2, n_jobs=n_jobs)
        assert (counts("eval"), counts()) == (dict.fromkeys(PLAIN, 10), {})
        found.predict(X)
        assert counts() == dict.fromkeys(PLAIN, 1)
    assert list(found.cv_results_["mean_test_score"]) == list(search().cv_results_["mean_test_score"])


@pytest.mark.parametrize(
    "judge",
    [
        lambda model: RFECV(model, cv=2, scoring="accuracy", importance_getter="named_steps.model.coef_").fit(
            X, Y
        ),
        lambda model: permutation_importance(model, X, Y, scoring="accuracy", n_repeats=1),
        lambda model: partial_dependence(model, X, [0], grid_resolution=2),
    ],
    ids=["elimination", "importance", "dependence"],
)
def test_what_scikit_learn_predicts_outside_its_tasks_is_evaluation_too(record, judge):
    with record():
        judge(plain().fit(X, Y))
    assert set(counts("eval")) == set(PLAIN) and counts() == {}


def test_an_ensembles_pipelines_predict_in_workers(record):
    with record():
        BaggingClassifier(plain(), 4, n_jobs=2, random_state=0).fit(X, Y).predict(X)
    assert counts("train") == counts() == dict.fromkeys(PLAIN, 4)


def test_the_programs_own_parallel_tasks(tmp_path):
    code = """
        import joblib, numpy as np, otel_ml
        from tests.adapters.sklearn_.pipelines import X, Y, plain

        def predict(model, rows):
            return model.predict(rows)

        model, chunks = plain().fit(X, Y), np.array_split(X, 4)
        wanted = model.predict(X).tolist()
        with otel_ml.init("run"):
            for backend in ("threading", "multiprocessing", "loky"):
                parallel = joblib.Parallel(2, backend=backend)
                given = parallel(joblib.delayed(predict)(model, rows) for rows in chunks)
                bound = parallel(joblib.delayed(model.predict)(rows) for rows in chunks)
                assert np.concatenate(given).tolist() == np.concatenate(bound).tolist() == wanted
    """
    python(code, tmp_path)
    rows = components.read(Recorded(tmp_path / "run").run)
    assert {row.name: row.count for row in rows} == dict.fromkeys(PLAIN, 24)


def test_nested_model_selection_in_workers(record):
    search = GridSearchCV(plain(), {"model__C": [0.1, 1]}, cv=2, n_jobs=2)
    with record():
        cross_val_score(search, X, Y, cv=2, n_jobs=2)
    assert (counts("train"), counts("eval")) == (dict.fromkeys(PLAIN, 10), dict.fromkeys(PLAIN, 10))


def test_a_pipeline_inside_a_stage_stays_apart_from_the_outer_one(record):
    search = GridSearchCV(plain(), {"model__C": [1]}, cv=2)
    with record():
        Pipeline([("scale", StandardScaler()), ("search", search)]).fit(X, Y).predict(X)
    inner = [f"{name}[search]" for name in PLAIN]
    assert counts() == dict.fromkeys(["Pipeline", "StandardScaler", "GridSearchCV", *inner], 1)
    assert counts("eval") == dict.fromkeys(inner, 2)


def test_an_ensemble_is_one_stage(record):
    with record():
        make_pipeline(Stage(), RandomForestClassifier(4, n_jobs=2)).fit(X, Y).predict(X)
    assert counts("train") == counts() == {"Pipeline": 1, "Stage": 1, "RandomForestClassifier": 1}


def test_pandas_output(record):
    frame = pd.DataFrame(X, columns=list("abcd"))
    expected = nested()[:-1].set_output(transform="pandas").fit(frame).transform(frame)
    with record():
        found = nested()[:-1].set_output(transform="pandas").fit(frame).transform(frame)
    pd.testing.assert_frame_equal(found, expected)
    assert counts() == dict.fromkeys(NESTED_PARENTS.keys() - {"LogisticRegression"}, 1)


def test_a_failure_is_the_stages_and_the_pipelines(record):
    model = make_pipeline(StandardScaler(), Stage(), LogisticRegression()).fit(X, Y)
    with record() as recorded:
        with pytest.raises(KeyError, match="theirs"):
            model.set_params(stage__fails=True).predict(X)
        model.set_params(stage__fails=False).predict(X)
    assert counts(of="errors") == {"Pipeline": 1, "Stage": 1}
    assert {span["name"] for span in recorded.spans if span.get("error.type") == "KeyError"} == {
        "Pipeline",
        "Stage",
    }
    assert parents(recorded)["Pipeline", None] == 2


def test_with_the_programs_own_components(record):
    with record() as recorded:
        plain().fit(X, Y)

        @otel_ml.component
        class Scaler(StandardScaler):
            pass

        model = make_pipeline(Scaler(), LogisticRegression()).fit(X, Y)
        with otel_ml.component("serve"):
            model.predict(X)
            model[0].transform(X)
    assert counts() == {"serve": 1, "Pipeline": 1, "Scaler": 2, "LogisticRegression": 1}
    assert {point["ml.pipeline.name"] for point in histogram(recorded).values()} == {"serve"}


def test_boosting_rounds_are_still_steps(record):
    from xgboost import XGBClassifier

    with record() as recorded:
        make_pipeline(StandardScaler(), XGBClassifier(n_estimators=4, n_jobs=1)).fit(X, Y).predict(X)
    assert recorded.counts == {"train": 4}
    assert counts("train") == counts() == {"Pipeline": 1, "StandardScaler": 1, "XGBClassifier": 1}


def test_a_keras_model_keeps_its_steps_and_both_adapters_are_undone(record):
    import keras

    network = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    network.compile("sgd", "mse", run_eagerly=True)
    model = Pipeline([("scale", StandardScaler()), ("network", network)])
    model.fit(X[:8], Y[:8], network__verbose=0)
    before = attributes(*keras.Sequential.__mro__)
    with record() as recorded:
        model.fit(X[:8], Y[:8], network__verbose=0, network__batch_size=4)
    assert recorded.counts == {"train": 2}
    assert counts("train") == {"Pipeline": 1, "StandardScaler": 1, "Sequential": 1}
    assert attributes(*keras.Sequential.__mro__) == before


def test_under_an_applications_span_on_threads(application):
    model = nested(2).fit(X, Y)
    request = application.tracer.start_as_current_span("request")
    with application.init(), joblib.parallel_config("threading"), request:
        model.predict(X)
    assert application.parents("") == {**NESTED_PARENTS, "request": None, "Pipeline": "request"}


def test_the_variable_and_a_scripts_own_classes_in_workers(tmp_path):
    script = """
        from sklearn.base import BaseEstimator, TransformerMixin
        from sklearn.compose import make_column_transformer
        from sklearn.datasets import load_iris
        from sklearn.linear_model import LogisticRegression
        from sklearn.model_selection import cross_val_score
        from sklearn.pipeline import make_pipeline

        class Own(TransformerMixin, BaseEstimator):
            def fit(self, x, y=None):
                return self

            def transform(self, x):
                return x

        x, y = load_iris(return_X_y=True)
        columns = make_column_transformer((Own(), [0, 1]), n_jobs=2)
        model = make_pipeline(columns, LogisticRegression()).fit(x, y)
        model.set_params(columntransformer__n_jobs=None).predict(x)
        cross_val_score(model, x, y, cv=3, n_jobs=2)
    """
    python(script, tmp_path, OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR=tmp_path / "run")
    recorded = Recorded(tmp_path / "run")
    found = {
        mode: int(histogram(recorded, mode=mode)["Own"]["count"]) for mode in ("train", "eval", "predict")
    }
    assert found == {"train": 4, "eval": 3, "predict": 1}
    assert recorded.run.workers() == ["worker_0"]


def test_the_programs_own_components_count_once_in_workers(tmp_path):
    script = """
        from sklearn.linear_model import LogisticRegression
        from sklearn.model_selection import cross_val_score
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import FunctionTransformer, StandardScaler
        import otel_ml

        @otel_ml.component
        class Scaler(StandardScaler):
            pass

        @otel_ml.component
        def clean(x):
            return x

        otel_ml.init("run")
        model = make_pipeline(FunctionTransformer(clean), Scaler(), LogisticRegression())
        cross_val_score(model, [[0], [1]] * 3, [0, 1] * 3, cv=3, n_jobs=2)
    """
    python(script, tmp_path)
    found = {(row.name, row.mode): row.count for row in components.read(Recorded(tmp_path / "run").run)}
    names = (*PLAIN[::2], "FunctionTransformer", "clean", "Scaler")
    assert found == {(name, mode): 3 for name in names for mode in ("train", "eval")}


def test_the_example(tmp_path):
    code = (ROOT / "examples" / "sklearn_wine.py").read_text()
    assert "otel_ml" not in code
    result = python(code, tmp_path, OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR=tmp_path / "run")
    assert float(result.stdout.split()[-1].rstrip("%")) > 90
    assert int(histogram(Recorded(tmp_path / "run"))["PCA"]["count"]) == 45
    assert "LogisticRegression" in result.stderr
