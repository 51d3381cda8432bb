"""The CPU that an adapter adds to one call of a pipeline of three stages, with its share of spans.

Stages that do nothing show the cost sharply. Between real ones our code finds cold caches, and costs more.
"""

import argparse
import os
import statistics
import tempfile
import time

import otel_ml
from otel_ml.adapters.base import at_work

WARM_UP = 100  # Calls. A process pays once for its first, which are all traced.
TURN = 0.01  # Seconds.


def sklearn():
    from sklearn.datasets import load_iris
    from sklearn.decomposition import PCA
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    class Idle(StandardScaler):
        def transform(self, x):
            return x

    x, y = load_iris(return_X_y=True)
    idle = make_pipeline(Idle(), Idle(), Idle()).fit(x)
    real = make_pipeline(StandardScaler(), PCA(2), LogisticRegression()).fit(x, y)
    return {
        "idle stages": lambda: idle.transform(x[:1]),
        "scaler, PCA, logistic": lambda: real.predict(x[:1]),
    }


def huggingface():
    import torch
    import transformers

    class Idle(transformers.Pipeline):
        def _sanitize_parameters(self):
            return {}, {}, {}

        def preprocess(self, given):
            return given

        _forward = postprocess = preprocess

    torch.set_num_threads(1)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "film"]
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
    parts = {
        "model": transformers.BertForSequenceClassification(
            transformers.BertConfig(vocab_size=len(words), **sizes)
        ).eval(),
        "tokenizer": transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}),
    }
    idle, real = Idle(**parts), transformers.pipeline("text-classification", **parts)
    return {"idle stages": lambda: idle("a good film"), "two-layer BERT": lambda: real("a good film")}


def deeppavlov():
    os.environ["DP_SKIP_NLTK_DOWNLOAD"] = "TRUE"
    from deeppavlov import Element, Model
    from deeppavlov.models.preprocessors.str_lower import str_lower
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression

    words = TfidfVectorizer().fit(texts := ["a good film", "a bad film"])
    labels = LogisticRegression().fit(words.transform(texts), [1, 0])
    with otel_ml.init(quiet=True):  # So that they are seen being built, and are profiled.
        idle = Model("x", "x", pipe=[Element(list)] * 3)
        real = Model("x", "x", pipe=[Element(each) for each in (str_lower, words.transform, labels.predict)])
    return {"idle stages": lambda: idle(texts[:1]), "TF-IDF, logistic": lambda: real(texts[:1])}


def seconds_each(call, calls):
    started = time.process_time()
    for _ in range(calls):
        call()
    return (time.process_time() - started) / calls


def compare(call, module, seconds):
    """Without and with, in turns so short that whatever slows the machine slows both."""
    with tempfile.TemporaryDirectory() as folder, otel_ml.init(folder, quiet=True, disabled_adapters="torch"):
        patches, turns = at_work[module].patches, {False: [], True: []}
        seconds_each(call, WARM_UP)
        calls = max(1, int(TURN / seconds_each(call, WARM_UP)))
        for _ in range(int(seconds / TURN / 2)):
            for patches.active, times in turns.items():
                times.append(seconds_each(call, calls))
        expected = 2 * WARM_UP + calls * len(turns[True])
        assert [each["count"] for each in otel_ml.stats().values()] == [expected] * 4
    return statistics.mean(turns[False]), statistics.mean(turns[True])


def main():
    frameworks = {
        "sklearn": (sklearn, "sklearn.pipeline"),
        "huggingface": (huggingface, "transformers.pipelines.base"),
        "deeppavlov": (deeppavlov, "deeppavlov"),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["sklearn", "huggingface"], help=", ".join(frameworks))
    parser.add_argument("--seconds", type=float, default=3, help="of CPU, for each row")
    options = parser.parse_args()
    print(f"{'CPU for a call':36}{'without':>11}{'added':>11}")
    for name in options.names:
        build, module = frameworks[name]
        for label, call in build().items():
            off, on = compare(call, module, options.seconds)
            print(f"{f'{name}: {label}':36}{off * 1e6:8.1f} µs{(on - off) * 1e6:8.1f} µs", flush=True)


if __name__ == "__main__":
    main()
