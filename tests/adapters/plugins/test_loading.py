"""How another package's adapter is found, and what a broken one costs."""

import sys
from importlib import import_module, metadata

import pytest

import otel_ml
from otel_ml import _faults
from otel_ml.adapters import plugins
from otel_ml.testing import capture
from tests.recorded import Recorded, python

GOOD = """
    class Toy(otel_ml.Adapter):
        def instrument(self):
            self.around(toy.Model, "learn", self.learning)

        def learning(self, model, batch):
            with self.loop() as loop:
                loop.begin_step()
                otel_ml.save_scalar("loss", (yield))
"""


def test_it_is_loaded_only_with_its_framework(site):
    site.install(GOOD)
    with capture() as captured:
        assert not {"toy", "toy_adapter"} & set(sys.modules)
        import_module("toy").fit([1, 2])
    assert captured.scalars() == {"loss": {0: 1, 1: 0.5}}


@pytest.mark.parametrize("first", ["toy", "toy_adapter"])
@pytest.mark.parametrize("before_the_run", [False, True])
def test_the_order_of_imports_does_not_matter(site, first, before_the_run):
    site.install(GOOD)
    if before_the_run:
        import_module(first)
    with capture() as captured:
        import_module(first)
        import_module("toy").fit([1, 2])
    assert len(captured.steps()) == 2


def test_a_folder_that_joins_the_path_later_is_searched(site):
    site.install(GOOD)
    sys.path.remove(str(site.folder))
    with capture() as captured:
        sys.path.append(str(site.folder))
        import_module("toy").fit([1])
    assert len(captured.steps()) == 1


def test_it_finds_what_importlib_finds(site):
    site.install(GOOD)
    site.install(GOOD, name="other.inner", package="second")
    theirs = {(each.name, each.value) for each in metadata.entry_points(group="otel_ml.adapters")}
    assert {plugin[:2] for plugin in plugins.installed()} == theirs
    assert len(theirs) >= 2


def test_the_variable_starts_it_without_a_search_at_start_up(site, tmp_path):
    site.install(GOOD)
    script = """
        import sys, json
        from otel_ml.adapters import plugins
        bare = not any(map(plugins._may_be_a_framework, sys.modules))  # Other packages have .pth files too.
        assert bare == (plugins._in_folder.cache_info().misses == 0)
        assert "otel_ml.adapters.public" not in sys.modules
        import toy
        toy.fit([1, 2, 4])
    """
    python(script, tmp_path, PYTHONPATH=site.folder, OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR="run")
    assert Recorded(tmp_path / "run").values("loss") == [1, 0.5, 0.25]


@pytest.mark.parametrize("settings", [{"disabled_adapters": "Toy"}, {"instrument": False}], ids=str)
def test_it_can_be_switched_off(site, settings):
    site.install("raise ImportError")
    with capture(**settings) as captured:
        import_module("toy").fit([1])
    assert captured.steps() == []


BROKEN = {
    "ModuleNotFoundError": "import missing_dependency",
    "SyntaxError": "def",
    "SystemExit": "raise SystemExit(3)",
    "AttributeError": "",
    "no subclass of otel_ml.Adapter": "class Toy: pass",
    "abstract": "class Toy(otel_ml.Adapter): pass",
    "has no attribute 'gone'": GOOD.replace(
        "learning)", "learning); self.around(toy, 'gone', self.learning)"
    ),
    "must yield once": GOOD.replace("(yield)", "0"),
    "no coroutine or generator": GOOD.replace('"learn"', '"stream"'),
    "positional argument": GOOD.replace("model, batch", "model"),
    "KeyError": GOOD.replace("loop.begin_step()", "loop.begin_step(); {}[0]"),
    "ZeroDivisionError": GOOD.replace("(yield)", "(yield) / 0"),
    "only once": GOOD.replace("(yield)", "(yield) + (yield)"),
    "unexpected keyword": GOOD.replace("(yield)", "(yield {'unknown': 1})"),
    "to stop": GOOD + "\n        def uninstrument(self): raise OSError",
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_one_warns_once_and_harms_nothing(site, record, monkeypatch, warnings_said, cause):
    monkeypatch.setattr(_faults, "strict", False)
    site.install(BROKEN[cause])
    toy = import_module("toy")
    before = dict(vars(toy.Model))
    with record() as recorded:
        assert toy.fit([1, 2, 4]).loss == 0.25
        with otel_ml.step("eval"):
            pass
    (warning,) = warnings_said()
    assert "the adapter toy of the package toy-adapter failed" in warning
    assert cause in warning
    assert vars(toy.Model) == before
    assert recorded.counts["eval"] == 1
    assert not [span for span in recorded.spans if "error.type" in span]


@pytest.mark.parametrize("error", [ModuleNotFoundError, ZeroDivisionError])
def test_under_capture_its_error_is_raised(site, error):
    site.install(BROKEN[error.__name__])
    with pytest.raises(error), capture():
        import_module("toy").fit([1])
    assert not hasattr(sys.modules["toy"].Model.learn if "toy" in sys.modules else len, "__wrapped__")


def test_of_two_with_one_name_the_first_is_used(site, warnings_said):
    site.install(GOOD)
    site.install("raise ImportError", package="toy_rival")
    with capture() as captured:
        import_module("toy").fit([1])
    assert len(captured.steps()) == 1
    assert warnings_said() == [
        "otel-ml: the adapter toy of the package toy-rival is not used: "
        "the package toy-adapter has an adapter of that name"
    ]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("huggingface", "otel-ml has an adapter of that name"),
        ("my-adapter", "its name must be that of its framework's module"),
    ],
)
def test_a_name_that_it_cannot_have_is_refused(site, warnings_said, name, reason):
    site.install("raise ImportError", name=name)
    (site.folder / "huggingface.py").touch()
    with capture():
        import_module("huggingface")
    assert warnings_said() == [
        f"otel-ml: the adapter {name} of the package toy-adapter is not used: {reason}"
    ]
