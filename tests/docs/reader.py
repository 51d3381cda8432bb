"""Follow a page from top to bottom in an empty folder, as a reader would.

| Block | What is done with it |
|---|---|
| `python` | Run as a script of its own |
| `pycon` | Run by doctest |
| `sh` | Each line is run, and must exit with 0 unless it ends in `# exits N` |
| `text`, `json` | Must have the form of what the last command printed |
| Any, with `file=NAME` | Saved, for a later block to use. A config file is loaded, and a package registered |
| `sh not-run` | Its targets, paths, extras and options are checked: see test_references.py |
| `text diagram` | Nothing |

The folder has the examples, and a `train.py` that stands for the reader's own script.
"""

import configparser
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from otel_ml.settings import resolve
from tests.docs.forms import json_missing, text_missing
from tests.recorded import ROOT

toml = import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")

COLLECTOR = "http://localhost:4318"
TRAIN = """
import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
for inputs in torch.randn(21, 16, 4):
    model.zero_grad()
    (model(inputs) - inputs[:, :1]).square().mean().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
"""


class Reader:
    def __init__(self, folder, endpoint):
        """`endpoint` takes the place of the Collector's address."""
        self.folder, self.endpoint = folder, endpoint
        self.printed = None
        self.unused = set()
        self.variables = {
            **os.environ,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }
        shutil.copytree(ROOT / "examples", folder / "examples")
        (folder / "train.py").write_text(TRAIN)

    def follow(self, page):
        for block in page.blocks:
            self.unused -= {name for name in self.unused if name in block.text}
            self._take(block)
        assert not self.unused, f"{page} never uses {self.unused}"

    def _take(self, block):
        match block.language, block.marks:
            case (_, (_,)) if block.file:
                self._save(block)
            case ("python", ()):
                self._run(block, f"python {self._script(block, 'snippet.py')}")
            case ("pycon", ()):
                assert ">>>" in block.text, f"{block.place} has no prompt"
                self._run(block, f"python -m doctest {self._script(block, 'snippet.txt')}")
            case ("sh", ()):
                for line in block.text.replace(COLLECTOR, self.endpoint).splitlines():
                    self._shell(block, line)
            case ("text" | "json", ()):
                self._compare(block)
            case ("sh", ("not-run",)) | ("text", ("diagram",)):
                self.printed = None
            case _:
                raise AssertionError(f"{block.place} is no kind of block that is checked")

    def _save(self, block):
        path = self.folder / self._script(block, block.file)
        if block.file == "pyproject.toml":
            self._register(toml.loads(block.text)["project"]["entry-points"])
            return
        self.unused.add(path.stem)
        if block.language in ("toml", "json"):
            resolve({"config": path}, {})

    def _register(self, groups):
        """This is all that installing the package would add, since its module is in the folder."""
        entry_points = configparser.ConfigParser()
        entry_points.read_dict(groups)
        (metadata := self.folder / "package-1.0.dist-info").mkdir()
        (metadata / "METADATA").write_text("Name: package\nVersion: 1.0\n")
        with (metadata / "entry_points.txt").open("w") as file:
            entry_points.write(file)

    def _script(self, block, name):
        (self.folder / name).write_text(block.text, encoding="utf-8")
        return name

    def _shell(self, block, line):
        first, *rest = shlex.split(line, comments=True)
        if first == "export":
            self.variables.update(each.split("=", 1) for each in rest)
        else:
            status = re.search(r"# exits (\d)$", line)
            self._run(block, line, int(status[1]) if status else 0)

    def _run(self, block, command, status=0):
        options = {"cwd": self.folder, "env": self.variables, "encoding": "utf-8", "timeout": 600}
        self.printed = result = subprocess.run(command, shell=True, capture_output=True, **options)
        said = f"{block.place}: {command}\n{result.stdout}{result.stderr}"
        assert result.returncode == status, f"exit status {result.returncode} at {said}"
        assert status or "Traceback" not in result.stderr, said

    def _compare(self, block):
        assert self.printed, f"{block.place} shows output, but no command was run"
        real = self.printed.stdout + self.printed.stderr
        if block.language == "json":
            missing = json_missing(json.loads(block.text), json.loads(self.printed.stdout))
        else:
            missing = text_missing(block.text, real)
        assert not missing, f"{block.place} shows {missing!r}, but the output is:\n{real}"
