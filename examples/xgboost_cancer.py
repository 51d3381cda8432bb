"""Boosted trees that tell malignant tumours from benign ones, stopping when held-out data stops gaining."""

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from xgboost import XGBClassifier

x, y = load_breast_cancer(return_X_y=True, as_frame=True)
x, x_test, y, y_test = train_test_split(x, y, test_size=0.2, random_state=0)
x_train, x_valid, y_train, y_valid = train_test_split(x, y, test_size=0.2, random_state=0)

model = XGBClassifier(
    n_estimators=300,
    max_depth=3,
    learning_rate=0.1,
    subsample=0.8,
    eval_metric=["auc", "logloss"],
    early_stopping_rounds=10,
)
model.fit(x_train, y_train, eval_set=[(x_train, y_train), (x_valid, y_valid)], verbose=False)

print(f"{model.get_booster().num_boosted_rounds()} rounds, test accuracy {model.score(x_test, y_test):.1%}")
