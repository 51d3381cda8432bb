"""Imports run one way."""

import ast
import graphlib
import sys

import pytest

from tests.recorded import ROOT

# Each may import itself and the rows above it. Modules like `_faults` come before them all.
LAYERS = [
    ("collections", "tensors"),
    ("settings", "store"),
    ("diagnosis", "telemetry"),
    ("recording",),
    ("adapters",),
    ("cli", "testing"),
    ("__init__", "__main__"),
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
BASICS = "_"

# Where each library may be imported, if not everywhere. Importing a framework elsewhere would load it
# into a program that does not use it.
HOMES = {
    "opentelemetry": ("collections", "telemetry", "recording", "adapters.session", "cli", "testing"),
    "torch": (
        "tensors",
        *(f"adapters.{name}" for name in ("pytorch", "trainers", "lightning", "transformers")),
    ),
    "tensorflow": ("adapters.tensorflow", "adapters.estimator"),
    "keras": ("adapters.keras",),
    "jax": ("adapters.jax", "adapters.keras"),
    "scipy": ("adapters.keras",),
    "mxnet": ("adapters.mxnet",),
    "transformers": ("adapters.transformers",),
    "xgboost": ("adapters.xgboost",),
    "botocore": ("store",),
    "packaging": ("cli",),
    "pandas": ("store",),
    "plotly": ("cli",),
    "google": ("telemetry",),
    "pynvml": ("telemetry",),
    "requests": ("telemetry",),
    "tomli": ("settings",),
}
REQUIRED = {"numpy", "psutil"}


def modules_in(folder):
    return {
        ".".join(path.relative_to(folder.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.pyi")])
    }


MODULES = modules_in(ROOT / "otel_ml")


def imports(path, *, for_types=True):
    """Every dotted name that a file imports: also inside functions, for type checkers, or by a literal."""
    pending = [ast.parse(path.read_text(encoding="utf-8"))]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING" and not for_types:
            pending += node.orelse
            continue
        pending += ast.iter_child_nodes(node)
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            yield from (each.value for each in node.args[:1] if isinstance(each, ast.Constant))


def layer_of(name):
    """A public name, as in `from otel_ml import init`, counts as the top layer's."""
    part = [*name.split("."), "__init__"][1]
    if f"otel_ml.{part}" not in MODULES:
        return "__init__"
    return BASICS if part.startswith("_") and part not in LEVEL else part


def layers_used(path):
    return {layer_of(name) for name in imports(path) if name.partition(".")[0] == "otel_ml"}


def cycle_in(modules):
    """Some modules that import each other as they run, even from inside a function; or None."""

    def module_of(name):
        return name if name in modules else name.rpartition(".")[0]

    graph = {name: set(map(module_of, imports(path, for_types=False))) for name, path in modules.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_every_module_has_a_layer():
    assert set(map(layer_of, MODULES)) == {BASICS, *LEVEL}


@pytest.mark.parametrize("layer", [BASICS, *(name for names in LAYERS[:-1] for name in names)])
def test_a_layer_imports_only_those_below_it(layer):
    upward = {
        (name, used)
        for name, path in MODULES.items()
        if layer_of(name) == layer
        for used in layers_used(path) - {layer, BASICS}
        if LEVEL[used] >= LEVEL.get(layer, -1)
    }
    assert not upward


def test_no_modules_import_each_other():
    assert cycle_in(MODULES | modules_in(ROOT / "exporters" / "otel_ml_exporters")) is None


def test_a_cycle_is_found_inside_a_function_but_not_among_annotations(tmp_path):
    (package := tmp_path / "package").mkdir()
    (package / "one.py").write_text("from package.other import Thing")
    (package / "other.py").write_text("if TYPE_CHECKING:\n    from package import one")
    assert cycle_in(modules_in(package)) is None
    (package / "other.py").write_text("def late():\n    from package import one")
    assert set(cycle_in(modules_in(package))) == {"package.one", "package.other"}


def test_a_library_is_imported_only_where_it_belongs():
    astray = {
        (name, library)
        for name, path in MODULES.items()
        for library in {each.partition(".")[0] for each in imports(path, for_types=False)}
        if library not in {"otel_ml", *sys.stdlib_module_names, *REQUIRED}
        and not any(f"{name}.".startswith(f"otel_ml.{home}.") for home in HOMES.get(library, ()))
    }
    assert not astray


def test_the_exporters_are_reached_only_by_entry_point():
    assert not [name for name, path in MODULES.items() if "otel_ml_exporters" in "".join(imports(path))]


def test_the_exporters_need_no_recorder():
    used = {layer for path in (ROOT / "exporters").rglob("*.py") for layer in layers_used(path)}
    assert max(used - {BASICS}, key=LEVEL.get) == "telemetry"
