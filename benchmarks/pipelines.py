"""The CPU that an adapter adds to one call of a pipeline of three stages, with counting and writing.

Stages that do nothing show the cost sharply. A small real pipeline shows what share of a call that is.
"""

import argparse
import os
import statistics
import tempfile
import time

import otel_ml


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
            transformers.BertConfig(len(words), **sizes)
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


def seconds_each(call, calls, finish=lambda: None):
    started = time.process_time()
    for _ in range(calls):
        call()
    finish()
    return (time.process_time() - started) / calls


def recorded(call, calls):
    """Without the first calls, which are all traced, as a process pays for them once."""
    with tempfile.TemporaryDirectory() as folder, otel_ml.init(folder, quiet=True):
        seconds_each(call, 50, otel_ml.stats)
        seconds = seconds_each(call, calls, otel_ml.stats)
        assert [each["count"] for each in otel_ml.stats().values()] == [calls + 50] * 4
    return seconds


def main():
    frameworks = {each.__name__: each for each in (sklearn, huggingface, deeppavlov)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["sklearn", "huggingface"], help=", ".join(frameworks))
    parser.add_argument("--pairs", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.5, help="of CPU, for each half of a pair")
    options = parser.parse_args()
    print(f"{'CPU for a call':36}{'without':>11}{'added':>11}{'':8}  range over {options.pairs} pairs")
    for name in options.names:
        for label, call in frameworks[name]().items():
            seconds_each(call, 20)
            calls = int(options.seconds / (seconds_each(call, 50) + 20e-6))
            pairs = [(seconds_each(call, calls), recorded(call, calls)) for _ in range(options.pairs)]
            added = sorted(1e6 * (on - off) for off, on in pairs)
            base, median = 1e6 * statistics.median(off for off, _ in pairs), statistics.median(added)
            print(
                f"{f'{name}: {label}':36}{base:8.1f} µs{median:8.1f} µs{median / base:8.1%}"
                f"  {added[0]:.1f} to {added[-1]:.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
