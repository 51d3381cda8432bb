"""Every block of every page works, and the output that is shown is what it prints."""

import pytest

from otel_ml import SettingError
from tests.docs.forms import json_missing, text_missing
from tests.docs.pages import PAGES, Page
from tests.docs.reader import Reader
from tests.recorded import spans_in


@pytest.mark.parametrize("page", PAGES, ids=repr)
def test_a_reader_can_follow(page, tmp_path, receiver):
    Reader(tmp_path, receiver.endpoint).follow(page)
    if page.path.stem in ("backends", "commands"):
        assert "train step" in {span["name"] for span in spans_in(filter(None, receiver.traces))}


def test_few_blocks_are_not_run():
    """These install, build, benchmark or serve until they are stopped. Make any other block runnable."""
    not_run = [page.path.stem for page in PAGES for block in page.blocks if "not-run" in block.marks]
    assert not_run == ["README", "performance", "performance", "serving"]


def fenced(*blocks):
    return "".join(f"```{kind}\n{text}\n```\n" for kind, text in blocks)


@pytest.mark.parametrize(
    ("blocks", "complaint"),
    [
        ([("python", "import otel_ml\notel_ml.begin()")], "exit status 1"),
        ([("python", "x = 1"), ("python", "x")], "page.md:4"),
        ([("pycon", ">>> 1 + 1\n3")], "exit status 1"),
        ([("pycon", "1 + 1")], "no prompt"),
        ([("sh", "true\notel-ml show nowhere")], "exit status 2"),
        ([("sh", "true  # exits 1")], "exit status 0"),
        ([("sh", "echo 3 steps"), ("text", "4 rounds")], "4 rounds"),
        ([("sh", "echo {}"), ("json", '{"steps": 1}')], r"\$\.steps"),
        ([("sh", "echo hi"), ("sh not-run", "make"), ("text", "hi")], "no command was run"),
        ([("toml file=a.toml", "save_intervall = 1")], "save_intervall"),
        ([("python file=a.py", "pass")], "never uses"),
        ([("python not-run", "pass")], "no kind of block"),
        ([("", "anything")], "no kind of block"),
        ([("toml", "quiet = true")], "no kind of block"),
    ],
)
def test_a_wrong_page_fails(blocks, complaint, tmp_path):
    with pytest.raises((AssertionError, SettingError), match=complaint):
        Reader(tmp_path, "unused").follow(Page(tmp_path / "page.md", fenced(*blocks)))


def test_figures_may_differ_but_not_words_or_their_order():
    shown = "steps  400 train (982 µs each)\n...\ntime  data 9%, forward 3%  █▌"
    assert not text_missing(shown, "steps 1,200 train\n (1.20 s each)\nmore\ntime forward 50%, data <1%")
    assert text_missing(shown, "steps 400 eval (982 µs each)\ntime data 9%, forward 3%")
    assert text_missing(shown, "time data 9%, forward 3%\nsteps 400 train (982 µs each)")
    assert text_missing("worker_1", "worker_0")


def test_json_may_have_more_keys_but_no_other_types():
    shown = {"findings": [{"step": 1}], "ended_on": None}
    assert not json_missing(shown, {"findings": [{"step": 2.5, "rule": "hang"}], "ended_on": None})
    assert json_missing(shown, {"findings": [{"step": "2"}], "ended_on": None}) == "$.findings[0].step"
    assert json_missing(shown, {"findings": [], "ended_on": None}) == "$.findings"
