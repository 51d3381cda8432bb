"""Whatever a page names exists: links, files, make targets, options, variables and metrics."""

import re
import shlex
from functools import cache

import pytest

from otel_ml import cli
from tests.docs.pages import PAGES, Page, code_in
from tests.docs.test_tables import make_targets, named, page
from tests.recorded import ROOT

FOLDERS = ("benchmarks", "docs", "examples", "exporters", "otel_ml", "requirements", "tests")
_SOURCE_PATH = re.compile(r"[\w./*-]+(\.(py|c|h|pth|txt|toml|ya?ml)|/)")
_NOT_IN_THE_CHECKOUT = re.compile(r"(first-|runs/|otel/|profiles/|otel-ml/)")


@cache
def files():
    found = [*ROOT.iterdir(), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))]
    return [path for path in found if "__pycache__" not in path.parts]


def commands_in(page):
    """Those in a sentence, and those of the blocks that are not run."""
    lines = [line for block in page.blocks if "not-run" in block.marks for line in block.text.splitlines()]
    return [*code_in(page.prose), *(line.partition("#")[0].strip() for line in lines)]


def broken_links(page):
    for link in page.links:
        path, _, anchor = link.partition("#")
        target = page.path.parent / path if path else page.path
        if not target.exists() or (anchor and anchor not in Page(target).anchors):
            yield link


def missing_paths(page):
    """A path may leave out its first folders, as `recording/loop.py` does."""
    own = {block.file for block in page.blocks} | {"train.py", "pins.txt"}
    for word in (word for command in commands_in(page) for word in command.split()):
        is_ours = _SOURCE_PATH.fullmatch(word) and word not in own and not _NOT_IN_THE_CHECKOUT.match(word)
        if is_ours and not any(path.match(word) for path in files()):
            yield word


def unknown_commands(found):
    targets = make_targets(page("architecture"))[1]
    for command in commands_in(found):
        match command.split():
            case ["make", target] if target not in targets:
                yield command
            case ["python", "-m", module, *_] if not _is_module(module):
                yield command
            case ["pip", "install", *_] if set(re.findall(r"\[(\w+)\]", command)) - named("extra"):
                yield command
            case ["otel-ml", name, *rest] if name != "COMMAND" and not _parses(name, rest):
                yield command


def _is_module(name):
    path = ROOT / name.replace(".", "/")
    return path.with_suffix(".py").exists() or (path / "__main__.py").exists()


def _parses(name, rest):
    if not rest:
        return name in named("command")
    try:
        cli.build_parser().parse_args([name, *shlex.split(" ".join(rest))])
    except SystemExit:
        return False
    return True


def unknown_names(page):
    yield from set(re.findall(r"\bOTEL_ML_[A-Z_]+", page.text)) - named("variable")
    modules = {path.stem for path in (ROOT / "otel_ml").iterdir()} | {"adapters", "display"}
    public = {name.split()[0] for name in named("python")}
    for name in re.findall(r"`(otel_ml\.\w+)", page.prose):
        if name not in public and name.partition(".")[2] not in modules:
            yield name


def unknown_series(page):
    """In Prometheus, a name has underscores for its dots, and then its unit and a suffix."""
    known = {name.split()[-1].replace(".", "_") for name in named("metric") | named("name")}
    for name in re.findall(r"\bml_[a-z_]+", page.prose):
        plain = re.sub(r"(_seconds)?(_bucket|_total|_count|_sum)?$", "", name)
        if plain not in known and not name.startswith("ml_tensor_"):
            yield name


CHECKS = [broken_links, missing_paths, unknown_commands, unknown_names, unknown_series]


@pytest.mark.parametrize("check", CHECKS)
def test_all_that_the_pages_name_exists(check):
    assert not [(page, each) for page in PAGES for each in check(page)]


@pytest.mark.parametrize(
    ("check", "text"),
    [
        (broken_links, "[a](nowhere.md)"),
        (broken_links, "[a](signals.md#nowhere)"),
        (broken_links, "![a](images/nowhere.png)"),
        (missing_paths, "`recording/nowhere.py`"),
        (missing_paths, "`adapters/*/nowhere.py`"),
        (unknown_commands, "```sh not-run\nmake nothing  # at all\n```"),
        (unknown_commands, "`python -m benchmarks.nothing`"),
        (unknown_commands, "`pip install '.[nothing]'`"),
        (unknown_commands, "`otel-ml list`"),
        (unknown_commands, "`otel-ml export DIR --to parquet`"),
        (unknown_names, "`OTEL_ML_OUTPUT`"),
        (unknown_names, "`otel_ml.begin()`"),
        (unknown_series, "`rate(ml_steps_total[5m])`"),
    ],
)
def test_what_does_not_exist_is_found(check, text):
    assert len(list(check(Page(ROOT / "docs" / "page.md", text)))) == 1


def test_the_pages_that_other_files_name_exist():
    texts = (".py", ".c", ".toml", ".yaml", ".yml", ".json", ".txt")
    mentions = {
        (str(path.relative_to(ROOT)), mention)
        for path in files()
        if path.suffix in texts or path.name == "Makefile"
        for mention in re.findall(r"(?<![\w/])docs/[\w/-]+\.(?:md|png)", path.read_text("utf-8", "replace"))
    }
    assert mentions
    assert not [(path, mention) for path, mention in mentions if not (ROOT / mention).exists()]


def test_every_image_is_shown():
    shown = {(page.path.parent / link).resolve() for page in PAGES for link in page.links}
    assert {path.resolve() for path in (ROOT / "docs" / "images").iterdir()} <= shown
