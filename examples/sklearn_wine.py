"""A scikit-learn pipeline, tuned and then asked about one wine at a time. It knows nothing of otel-ml."""

from sklearn.compose import ColumnTransformer
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import PowerTransformer, StandardScaler

x, new_x, y, new_y = train_test_split(*load_wine(return_X_y=True), random_state=0)

columns = ColumnTransformer([("skewed", PowerTransformer(), [1, 4, 12])], remainder=StandardScaler())
model = Pipeline([("columns", columns), ("pca", PCA()), ("model", LogisticRegression())])
search = GridSearchCV(model, {"pca__n_components": [2, 5]}, cv=3).fit(x, y)

right = sum(search.predict([wine])[0] == label for wine, label in zip(new_x, new_y, strict=True))
print(f"accuracy {right / len(new_y):.1%}")
