"""Imports run one way."""

import ast

import pytest

from tests.recorded import ROOT

# Each may import itself and the rows above it.
LAYERS = [
    ("_cost", "_forks", "_text", "_version"),
    ("_faults", "_threads"),
    ("collections", "tensors"),
    ("settings", "store"),
    ("diagnosis", "telemetry"),
    ("recording",),
    ("adapters",),
    ("cli",),
    ("__init__", "__main__"),
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
SOURCES = sorted((ROOT / "otel_ml").rglob("*.py"))


def imports(path):
    """Every dotted name that a file imports: also inside functions, for type checkers, or by a literal."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            yield from (each.value for each in node.args[:1] if isinstance(each, ast.Constant))


def layer_of(path):
    return path.relative_to(ROOT / "otel_ml").parts[0].removesuffix(".py")


def layers_used(path):
    """A public name, as in `from otel_ml import init`, counts as the top layer's."""
    for package, _, rest in (name.partition(".") for name in imports(path)):
        if package == "otel_ml":
            layer = rest.partition(".")[0]
            yield layer if layer in LEVEL else "__init__"


def test_every_module_has_a_layer():
    assert set(map(layer_of, SOURCES)) == set(LEVEL)


@pytest.mark.parametrize("layer", [name for names in LAYERS[:-1] for name in names])
def test_a_layer_imports_only_those_below_it(layer):
    upward = {
        (str(path.relative_to(ROOT)), used)
        for path in SOURCES
        if layer_of(path) == layer
        for used in layers_used(path)
        if used != layer and LEVEL[used] >= LEVEL[layer]
    }
    assert not upward


def test_the_exporters_are_reached_only_by_entry_point():
    assert not [path for path in SOURCES for name in imports(path) if name.startswith("otel_ml_exporters")]


def test_the_exporters_need_no_recorder():
    used = {layer for path in (ROOT / "exporters").rglob("*.py") for layer in layers_used(path)}
    assert max(used, key=LEVEL.get) == "telemetry"
