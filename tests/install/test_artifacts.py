"""What the sdist and the wheels hold."""

import tarfile
import zipfile

from tests.recorded import ROOT


def files_in(folder, *patterns):
    return {path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern)}


def packaged(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def test_the_sdist_has_the_sources_and_no_litter(sdist, checkout):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {name.partition("/")[0] for name in names} == {
        *("otel_ml", "exporters", "docs", "examples", "LICENSE", "README.md", "PKG-INFO", ".gitignore"),
        *("pyproject.toml", "hatch_build.py", "otel_ml_startup.pth"),
    }
    assert files_in(checkout, "otel_ml/**/*.[ch]") <= names
    assert not [name for name in names if name.endswith((".so", ".pyc"))]


def test_a_wheel_has_both_packages_and_nothing_else(wheel, pure_wheel, checkout):
    assert pure_wheel.name.endswith("-py3-none-any.whl") and "-cp310-abi3-" in wheel.name
    assert packaged(pure_wheel) == {
        "otel_ml_startup.pth",
        "otel_ml/py.typed",
        "otel_ml_exporters/py.typed",
        *files_in(checkout, "otel_ml/**/*.py", "otel_ml/**/*.pyi", "otel_ml/cli/reporting/assets/*"),
        *files_in(checkout / "exporters", "otel_ml_exporters/**/*.py"),
    }
    extensions = {f"{name.removesuffix('.c')}.abi3.so" for name in files_in(ROOT, "otel_ml/**/*.c")}
    assert extensions and packaged(wheel) == packaged(pure_wheel) | extensions


def test_the_metadata_is_fit_for_an_index(builder, sdist, wheel):
    builder.install("twine")
    assert builder.run("twine", "check", "--strict", sdist, wheel).stdout.count("PASSED") == 2
