"""Small pipelines, and stages that do what a test needs."""

import time
import warnings

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import ColumnTransformer
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

X, Y = load_iris(return_X_y=True)

NESTED_PARENTS = {
    "Pipeline": None,
    "ColumnTransformer": "Pipeline",
    "Pipeline[sepal]": "ColumnTransformer",
    "SimpleImputer[sepal]": "Pipeline[sepal]",
    "StandardScaler": "Pipeline[sepal]",
    "Pipeline[petal]": "ColumnTransformer",
    "SimpleImputer[petal]": "Pipeline[petal]",
    "FeatureUnion": "Pipeline",
    "PCA": "FeatureUnion",
    "MinMaxScaler": "FeatureUnion",
    "LogisticRegression": "Pipeline",
}


def plain(**options):
    return Pipeline([("scale", StandardScaler()), ("model", LogisticRegression())], **options)


def nested(n_jobs=None):
    sepal = Pipeline([("fill", SimpleImputer()), ("scale", StandardScaler())])
    petal = Pipeline([("fill", SimpleImputer())])
    columns = ColumnTransformer([("sepal", sepal, [0, 1]), ("petal", petal, [2, 3])], n_jobs=n_jobs)
    union = FeatureUnion([("pca", PCA(2)), ("range", MinMaxScaler())], n_jobs=n_jobs)
    return Pipeline([("columns", columns), ("union", union), ("model", LogisticRegression())])


class Stage(TransformerMixin, BaseEstimator):
    def __init__(self, seconds=0.0, fails=False, warns=False):
        self.seconds, self.fails, self.warns = seconds, fails, warns

    def fit(self, x, y=None):
        self.fitted_ = True
        return self

    def transform(self, x):
        time.sleep(self.seconds)
        if self.warns:
            for level in range(1, 6):
                warnings.warn(f"level {level}", stacklevel=level)
        if self.fails:
            raise KeyError("theirs")
        return np.asarray(x)


class Duck:
    """It inherits nothing, and has no `fit_transform`."""

    def get_params(self, deep=True):
        return {}

    def fit(self, x, y=None):
        return self

    def transform(self, x):
        return x
