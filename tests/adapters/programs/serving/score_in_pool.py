"""A batch job: a pool of processes, each of which loads the pipeline once and scores chunks of rows."""

import json
import multiprocessing

import joblib
import numpy as np
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.adapters.programs.marks import component, marked


def load(path):
    global model
    model = joblib.load(path)


@component
def score(rows):
    return model.predict(rows).tolist()


@component
def score_with(model, rows):
    return model.predict(rows).tolist()


if __name__ == "__main__":
    x, y = load_iris(return_X_y=True)
    fitted = make_pipeline(StandardScaler(), LogisticRegression()).fit(x, y)
    joblib.dump(fitted, "model.joblib")
    chunks, answers = np.array_split(x, 10), []
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(2, load, ["model.joblib"]) as pool:
            answers += pool.map(score, chunks)
    answers += joblib.Parallel(2)(joblib.delayed(score_with)(fitted, rows) for rows in chunks)
    calls = dict.fromkeys(["Pipeline", "StandardScaler", "LogisticRegression"], 30)
    calls |= {"score": 20, "score_with": 10} if marked else {}
    print(json.dumps({"steps": {}, "calls": calls, "result": answers}))
