"""Estimators outside any pipeline: a forest, and a linear model that learns batch by batch."""

import json

import numpy as np
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import SGDClassifier

x, y = load_digits(return_X_y=True)
forest = RandomForestClassifier(10, random_state=0).fit(x[:1000], y[:1000])
linear = SGDClassifier(random_state=0)
for rows in np.array_split(np.arange(1000), 20):
    linear.partial_fit(x[rows], y[rows], classes=range(10))
print(json.dumps({"steps": {}, "result": [each.score(x[1000:], y[1000:]) for each in (forest, linear)]}))
