"""Every command's help, its examples, and what is said of a slip."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from otel_ml._version import __version__
from otel_ml.cli import build_parser
from tests.cli.runs import write_training_run
from tests.otlp_server import receiver  # noqa: F401

COMMANDS = ["run", "show", "check", "report", "compare", "export", "replay", "doctor"]
PAGES = [[], *([command] for command in COMMANDS)]
TRAIN = """\
import otel_ml
for step in otel_ml.steps(range(30)):
    otel_ml.save_scalar("loss", 1 / (1 + step))
"""
RULES = """\
import otel_ml
class Silent(otel_ml.Rule):
    def on_scalar(self, name, value, step, mode): pass
"""


def examples(page):
    return [line.strip() for line in page.splitlines() if line.startswith("  otel-ml ")]


def can_run(words):
    """Those with `--` start another launcher, and a spool needs S3. Both have tests of their own."""
    return "--" not in words and "--upload" not in words


@pytest.mark.parametrize("command", PAGES, ids=str)
def test_help_has_examples_that_parse_and_fits_80_columns(cli, command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    status, page, err = cli(*command, "--help")
    assert (status, err) == (0, "")
    assert max(map(len, page.splitlines())) <= 80
    assert page.isascii()
    assert len(examples(page)) >= 2
    for words in map(shlex.split, examples(page)):
        assert words[1 : 1 + len(command)] == command
        if "--help" not in words:
            assert build_parser().parse_args(words[1:]).handler


@pytest.mark.parametrize("command", PAGES, ids=str)
def test_the_examples_run(cli, command, receiver, monkeypatch):  # noqa: F811
    Path("my").mkdir()
    for script in ("train.py", "my/train.py"):
        Path(script).write_text(TRAIN)
    Path("my_rules.py").write_text(RULES)
    for _ in range(2):
        write_training_run(Path("runs/first"))
    shutil.copytree("runs/first", "runs/second")
    if command == ["replay"]:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.endpoint)
    for example in examples(cli(*command, "--help").out):
        words = shlex.split(example.replace("http://localhost:4318", receiver.endpoint))[1:]
        if words[0] == "report" and "--help" not in words:
            pytest.importorskip("plotly")
        if can_run(words) and words[0] == "run":  # It takes over the process.
            subprocess.run([sys.executable, "-m", "otel_ml", *words], check=True, env=os.environ)
        elif can_run(words):
            status, out, err = cli(*words)
            assert status in ((0, 1) if words[0] == "compare" else (0,)), (example, out, err)
            assert out


def test_help_names_every_command(cli):
    listed = cli("--help").out.partition("COMMAND\n")[2].partition("\n\n")[0]
    assert [line.split()[0] for line in listed.splitlines() if line[4] != " "] == COMMANDS


def test_help_loads_nothing_heavy():
    code = "import sys, otel_ml.cli; otel_ml.cli.main(['--help']); sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_version(cli):
    assert cli("--version") == (0, f"otel-ml {__version__}\n", "")


def test_with_no_command_the_help_is_the_error(cli):
    assert cli() == (2, "", cli("--help").out)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("shwo runs/first", "no command 'shwo'; did you mean show?"),
        ("tensorboard", "the commands are run, show, check"),
        ("train.py", "use: otel-ml run train.py"),
        ("--vers", "no option --vers; did you mean --version?"),
        ("help", "did you mean --help?"),
        ("--json show a", "give a command first"),
        ("check a --config missing", "--config must be"),
        ("show", "required: DIR (see otel-ml show --help)"),
        ("show a --jsno", "no option --jsno; did you mean --json? (see otel-ml show --help)"),
        ("show a --js", "no option --js; did you mean --json?"),
        ("show a -json", "did you mean --json?"),
        ("show a --colour=never", "no option --colour (see"),
        ("show a b", "one argument too many: b"),
        ("compare a b --attempt 1", "did you mean --attempts?"),
        ("export a --to pdf", "tensorboard"),
        ("show a --attempt \x1b[2J", "--attempt"),
    ],
)
def test_a_slip_is_one_line_that_helps(cli, words, said):
    status, out, err = cli(*words.split())
    assert (status, out) == (2, "")
    assert err.startswith("otel-ml: ") and said in err and err[:-1].isprintable()
