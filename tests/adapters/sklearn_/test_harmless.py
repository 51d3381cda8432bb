"""scikit-learn behaves as it does without us."""

import gc
import inspect
import pickle
import sys
import warnings
import weakref

import cloudpickle
import numpy as np
import pytest
import sklearn
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import FeatureUnion, Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.utils.parallel import Parallel, delayed

from tests.adapters.sklearn_.pipelines import Stage, X, Y, nested, plain
from tests.adapters.stages.counting import attributes, counts


def said(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [(str(each.message), each.category, each.filename, each.lineno) for each in caught]


def test_pickles_and_clones_are_the_same_bytes(record):
    def pickles():
        model = nested().fit(X, Y)
        return [pickle.dumps(each) for each in (model, clone(model), model.predict)]

    without = pickles()
    with record():
        assert pickles() == without


def test_what_is_pickled_by_value_is_free_of_us(record):
    class Local(StandardScaler):
        def fit(self, x, y=None):
            return super().fit(x)

    class Own(Pipeline):
        def predict(self, x):
            return super().predict(x)

    with record():
        model = Own([("local", Local()), ("model", LogisticRegression())]).fit(X, Y)
        pickled = cloudpickle.dumps((model, model.predict, model.score))
        assert b"otel_ml" not in pickled
        _, predict, score = pickle.loads(pickled)
        assert np.mean(predict(X) == Y) == score(X, Y) > 0.9


def test_methods_are_there_or_not_and_look_as_before(record):
    def seen():
        models = [plain(), make_pipeline(StandardScaler(), LinearSVC()), plain()[:1], FeatureUnion([])]
        names = ("fit", "predict", "predict_proba", "transform", "fit_predict", "inverse_transform", "score")
        methods = [getattr(each, name, None) for each in (*models, Pipeline) for name in names]
        looks = (
            inspect.signature,
            inspect.getsource,
            inspect.getdoc,
            inspect.ismethod,
            lambda m: m.__qualname__,
        )
        return [method and [look(method) for look in looks] for method in methods], dir(models[0])

    seen()
    without = seen()
    with record():
        assert seen() == without
        model = plain()
        assert model.predict == model.predict


def test_metadata_is_routed_as_before(record):
    def outcome():
        with sklearn.config_context(enable_metadata_routing=True):
            model = plain()
            model[0].set_fit_request(sample_weight=False)
            model[1].set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
            search = GridSearchCV(model, {"model__C": [1]}, cv=2).fit(X, Y, sample_weight=X[:, 0])
            return str(model.get_metadata_routing()), search.best_estimator_[1].coef_.tobytes()

    without = outcome()
    with record():
        assert outcome() == without
    assert counts("train")["LogisticRegression"] == 3


def test_warnings_blame_the_same_lines(record):
    model = make_pipeline(FeatureUnion([("a", Stage(warns=True))]), Stage(warns=True), LogisticRegression())
    heard = []
    for recording in (False, True):
        with record(instrument=recording):
            heard.append(said(lambda: model.fit(X, Y).predict(X)))
    assert heard[0] == heard[1]
    assert sum(text.startswith("level") for text, *_ in heard[0]) == 20


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a frame cannot leave its traceback before 3.11")
def test_the_traceback_in_a_failed_fits_warning_is_the_same(record):
    search = GridSearchCV(make_pipeline(Stage(), LinearSVC()), {"stage__fails": [True, False]}, cv=2)
    without = said(lambda: search.fit(X, Y))
    with record():
        assert said(lambda: search.fit(X, Y)) == without
    assert any("KeyError: 'theirs'" in text for text, *_ in without)


def test_outside_a_pipeline_an_estimator_has_its_own_methods_and_is_not_recorded(record):
    fit, predict = LogisticRegression.fit, LogisticRegression.predict
    with record() as recorded:
        GridSearchCV(LogisticRegression(max_iter=500), {"C": [1]}, cv=2).fit(X, Y).predict(X)
    assert not recorded.folder.exists()
    with record():
        model = plain().fit(X, Y)
        assert (model[1].fit.__func__, model[1].predict.__func__, LogisticRegression.fit) == (
            fit,
            predict,
            fit,
        )
        model[1].predict(X)
    assert counts() == {}


def test_a_method_can_be_held_across_runs_and_sent_to_workers(record):
    with record():
        predict = plain().fit(X, Y).predict
    expected = predict(X)
    with record():
        predict(X)
        assert counts()["StandardScaler"] == 1
        for found in Parallel(n_jobs=2)(delayed(predict)(X) for _ in range(2)):
            assert list(found) == list(expected)


@pytest.mark.parametrize(
    "steps", [[], None, [("a",)], [("a", StandardScaler)], [("a", 3), ("b", LinearSVC())]]
)
def test_a_malformed_pipeline_gets_scikit_learns_own_error(record, steps):
    def error():
        with pytest.raises(Exception) as caught:
            Pipeline(steps).fit(X, Y)
        return repr(caught.value)

    without = error()
    with record():
        assert error() == without


def test_models_are_not_kept_alive(record):
    with record():
        model = nested().fit(X, Y)
        model.predict(X)
        references = [weakref.ref(each) for each in (model, model[0], model[-1])]
        del model
        gc.collect()
        assert [each() for each in references] == [None] * 3


def test_shutdown_undoes_every_patch(record):
    kinds = (Pipeline, FeatureUnion, ColumnTransformer, StandardScaler, LogisticRegression, Parallel)
    owners = [*{each for kind in kinds for each in kind.__mro__}, BaseEstimator, TransformerMixin]
    nested().fit(X, Y)
    before = attributes(*owners)
    with record():
        nested().fit(X, Y)
        assert attributes(*owners) != before
    assert attributes(*owners) == before


@pytest.mark.parametrize("name", ["sklearn", "scikit-learn"])
def test_it_can_be_switched_off(record, name):
    with record(disabled_adapters=name) as recorded:
        plain().fit(X, Y)
    assert not recorded.folder.exists()
