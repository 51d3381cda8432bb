import sys
import textwrap

import pytest

TOY = '''
import warnings

def old(model=None):
    warnings.warn("It is old.", stacklevel=2)

def decorated(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

def fit(batches, callbacks=(), *, scale=1):
    """Trains."""
    model = Model()
    for batch in batches:
        model.learn(batch * scale)
        for callback in callbacks:
            callback(model)
    return model

@decorated
def version():
    return 1

class Model:
    loss = 0
    old = old

    def learn(self, batch):
        self.loss = 1 / batch
        return self.loss

    @staticmethod
    def double(number):
        return 2 * number

    @classmethod
    def make(cls):
        return cls()

    def stream(self):
        yield 1
'''


class Site:
    """A folder of packages, with the framework `toy`."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "toy.py").write_text(TOY)

    def install(self, source, name="toy", package="toy_adapter"):
        (self.folder / f"{package}.py").write_text("import otel_ml, toy\n" + textwrap.dedent(source))
        (metadata := self.folder / f"{package}-1.0.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: {package}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(
            f"[console_scripts]\nother = {package}:main\n\n[otel_ml.adapters]\n{name} = {package}:Toy\n"
        )


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path / "site")
    monkeypatch.syspath_prepend(site.folder)
    yield site
    for path in site.folder.glob("*.py"):
        sys.modules.pop(path.stem, None)
