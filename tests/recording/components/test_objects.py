"""`component` on a callable that is no plain function leaves it what it was."""

import asyncio
import copy
import functools
import inspect
import pickle
from collections.abc import Iterable, Sized

import numpy as np

import otel_ml
from otel_ml import component


class Tokenizer:
    """Splits text."""

    def __init__(self):
        self.separator = " "

    def __call__(self, text: str) -> list[str]:
        return text.split(self.separator)

    def __len__(self):
        return 5

    def at(self, separator):
        self.separator = separator
        return self

    async def later(self):
        return self.separator


@component
@functools.cache
def square(value):
    return value**2


def counts():
    return {name: figures["count"] for name, figures in otel_ml.stats().items()}


def test_an_object_keeps_its_type_attributes_and_protocols(record):
    marked = component(original := Tokenizer())
    assert isinstance(marked, Tokenizer) and marked.__doc__ == "Splits text."
    assert inspect.signature(marked) == inspect.signature(original)
    assert len(marked) == 5 and isinstance(marked, Sized) and not isinstance(marked, Iterable)
    marked.separator = "-"
    assert vars(marked) == vars(original) == {"separator": "-"}
    with record():
        assert marked.at(",")("a,b") == ["a", "b"] == original("a,b")
        for other in (copy.copy(marked), copy.deepcopy(marked), pickle.loads(pickle.dumps(marked))):
            assert other.at(";")("a;b") == ["a", "b"] and original.separator == ","
    assert counts() == {"Tokenizer": 4}


def test_what_pickled_still_pickles(record):
    marked = [component(Tokenizer().__call__), component(str.split), component(np.log1p), square]
    with record():
        bound, unbound, ufunc, cached = pickle.loads(pickle.dumps(marked))
        assert bound("a b") == unbound("a b") == ["a", "b"] and ufunc(0) == 0 and ufunc.nin == 1
        assert cached is square and square(3) == 9 and square.cache_info().currsize == 1
    assert counts() == {"Tokenizer.__call__": 1, "str.split": 1, "log1p": 1, "square": 1}


def test_a_coroutine_is_still_known_for_one(record):
    class Client:
        url = "here"

        async def __call__(self):
            return 1

    client, method = component("outer")(component(Client())), component(Tokenizer().later)
    assert inspect.iscoroutinefunction(client.__call__) and inspect.iscoroutinefunction(method)
    with record():
        assert (asyncio.run(client()), asyncio.run(method()), client.url) == (1, " ", "here")
    assert counts() == {"outer": 1, "Client": 1, "Tokenizer.later": 1}


def test_each_binds_as_it_did(record):
    class Service:
        size = component(len)

        @component
        @functools.singledispatchmethod
        def kind(self, value):
            return "other"

        @kind.register
        def _(self, value: int):
            return "int"

    with record():
        assert (Service().size([1]), Service().kind(1), Service().kind("a")) == (1, "int", "other")
    assert counts() == {"len": 1, "Service.kind": 2}


def test_a_class_whose_method_is_cached(record):
    @component
    class Embedder:
        @functools.lru_cache  # noqa: B019
        def __call__(self, word):
            return len(word)

        def predict(self, words):
            return [self(word) for word in words]

    with record():
        embedder = Embedder()
        assert (embedder("ab"), embedder.predict(["ab"])) == (2, [2])
    assert counts() == {"Embedder": 2} and embedder.__call__.cache_info().hits == 1
