"""A DeepPavlov intent classifier whose config names its latency histogram. It downloads nothing."""

import os
import tempfile
from pathlib import Path

import otel_ml

os.environ["DP_SKIP_NLTK_DOWNLOAD"] = "TRUE"

from deeppavlov import train_model

DATA = """text,labels
Will it rain today,weather
Is it cold outside,weather
How warm is it today,weather
Play some jazz,music
Play the next song,music
Turn the song up,music
"""


def fitted(name, model_class, inputs, output, **options):
    paths = dict.fromkeys(("save_path", "load_path"), f"{{FOLDER}}/{name}.pkl")
    wiring = {"id": name, "in": inputs[:1], "fit_on": inputs, "out": [output]}
    return {"class_name": "sklearn_component", "model_class": model_class, **wiring, **paths, **options}


TFIDF, LOGISTIC = "sklearn.feature_extraction.text:TfidfVectorizer", "sklearn.linear_model:LogisticRegression"
PIPE = [
    {"class_name": "str_lower", "in": ["text"], "out": ["lower"]},
    fitted("words", TFIDF, ["lower"], "vector", infer_method="transform"),
    fitted("classifier", LOGISTIC, ["vector", "label"], "intent"),
]

otel_ml.init(quiet=True)
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "train.csv").write_text(DATA)
    model = train_model(
        {
            "dataset_reader": {"class_name": "basic_classification_reader", "data_path": folder},
            "dataset_iterator": {"class_name": "data_learning_iterator"},
            "chainer": {"in": ["text"], "in_y": ["label"], "out": ["intent"], "pipe": PIPE},
            "train": {"class_name": "fit_trainer", "evaluation_targets": ["train"]},
            "metadata": {
                "variables": {"FOLDER": folder},
                "profiling": {"name": "intents.duration", "buckets": [0.0005, 0.001, 0.005, 0.025]},
            },
        }
    )

for _ in range(100):
    (intent,) = model(["Will it be cold today?"])
print(intent)
otel_ml.print_stats()
