"""`XGBClassifier` with early stopping: cross-validated, searched over on two processes, refitted and used."""

import json

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV, cross_validate, train_test_split
from xgboost import XGBClassifier

x, x_held_out, y, y_held_out = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)
held_out = {"eval_set": [(x_held_out, y_held_out)], "verbose": False}
model = XGBClassifier(n_estimators=60, max_depth=3, early_stopping_rounds=5, n_jobs=1)

folds = cross_validate(model, x, y, cv=3, params=held_out, return_estimator=True)["estimator"]
search = GridSearchCV(model, {"max_depth": [2, 4]}, cv=2, n_jobs=2).fit(x, y, **held_out)
best = search.best_estimator_
best.save_model("best.json")

losses = [loss for each in (*folds, best) for loss in each.evals_result()["validation_0"]["logloss"]]
# The search's own fits are in other processes.
print(
    json.dumps(
        {"steps": {"train": len(losses)}, "losses": losses, "result": best.score(x_held_out, y_held_out)}
    )
)
