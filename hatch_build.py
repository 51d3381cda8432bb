"""Compile the optional C extensions. Without a compiler the package still builds, on its Python paths."""

import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags
from setuptools import Distribution, Extension

ON_WINDOWS = sys.platform == "win32"
POSIX_ONLY = {"_sigterm.c"}


def sources(root: Path) -> list[Path]:
    """None where there is no stable ABI: on PyPy, and in a free-threaded build."""
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return []
    found = sorted(root.glob("otel_ml/**/*.c"))
    return [source for source in found if not (ON_WINDOWS and source.name in POSIX_ONLY)]


def compile_extension(root: Path, source: Path, folder: Path) -> Path:
    """Build one C file as the stable-ABI module of the same name, and return the library."""
    name = ".".join(source.relative_to(root).with_suffix("").parts)
    extension = Extension(
        name,
        [str(source)],
        define_macros=[("Py_LIMITED_API", "0x030A0000")],
        extra_compile_args=[] if ON_WINDOWS else ["-O3", "-g0"],
        py_limited_api=True,
    )
    command = Distribution({"ext_modules": [extension]}).get_command_obj("build_ext")
    command.build_lib, command.build_temp = str(folder / "lib"), str(folder / "objects")
    command.ensure_finalized()
    command.run()
    return Path(command.get_ext_fullpath(name))


def wheel_tag() -> str:
    """For this machine alone: only a tool like `auditwheel` can vouch for other kinds of Linux."""
    platform = next(tag for tag in platform_tags() if not tag.startswith(("manylinux", "musllinux")))
    return f"cp310-abi3-{platform}"


class CompileExtensions(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        self._folder = Path(tempfile.mkdtemp())
        for source in sources(root):
            try:
                library = compile_extension(root, source, self._folder)
            except Exception as error:
                self.app.display_warning(f"{source.name} was not compiled, so Python does its work: {error}")
                continue
            target = source.with_name(library.name)
            if version == "editable":
                target.unlink(missing_ok=True)  # Writing over a loaded library would crash its process.
                shutil.copy(library, target)
            else:
                build_data["force_include"][str(library)] = target.relative_to(root).as_posix()
                build_data.update(pure_python=False, tag=wheel_tag())

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
