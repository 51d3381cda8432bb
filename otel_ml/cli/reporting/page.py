"""Put the sections, the styles and the scripts together in one file."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Callable
from importlib import resources
from string import Template
from typing import NamedTuple

import numpy as np

from otel_ml._version import __version__
from otel_ml.cli.contents import Contents
from otel_ml.cli.reporting import (
    components,
    facts,
    histories,
    markup,
    memory,
    mishaps,
    ranks,
    scalars,
    tensors,
    timing,
    verdict,
)
from otel_ml.cli.reporting.markup import Html, Section, tag
from otel_ml.diagnosis.checking import check
from otel_ml.settings import Settings
from otel_ml.store import components as stored_components

NEEDS_PLOTLY = "the charts need plotly, which is otel-ml's extra `report`: pip install plotly"

_SCRIPTS = ("plotting.js", "charts.js", "explorer.js", "page.js")
# Only our own scripts run, and nothing is fetched, whatever a name in the run may hold.
_POLICY = "default-src 'none'; img-src data: blob:; style-src 'unsafe-inline'; script-src {}"
_CHECKED, _TENSORS_READ = 0.5, 0.9  # Shares of the work.


class Page(NamedTuple):
    headline: str
    html: str


def plotly_script() -> str | None:
    """plotly.js, from the package that is installed."""
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        return None
    return str(get_plotlyjs())


def render(
    contents: Contents,
    plotly: str | None,
    settings: Settings | None = None,
    progress: Callable[[float], object] = float,
) -> Page:
    """Without `plotly`, the page has its text and tables only."""
    with np.errstate(all="ignore"):  # A run that diverged holds the largest numbers there are.
        diagnosis = check(contents.run, settings=settings, progress=_part(progress, 0, _CHECKED))
        findings = diagnosis.findings
        calls, charts = stored_components.read(contents.run), scalars.read(contents)
        found = histories.read(contents, _part(progress, _CHECKED, _TENSORS_READ)) if plotly else []
        sections = [
            scalars.section(charts, findings) if plotly else None,
            timing.section(contents, findings),
            ranks.section(contents, findings),
            components.section(calls, findings),
            tensors.layers(contents, found) if plotly else None,
            tensors.distributions(contents, found, findings),
            memory.section(contents, findings) if plotly else None,
            facts.settings(contents),
        ]
        tiles = facts.tiles(contents, charts, calls)
    befell = mishaps.gather(contents, is_empty=not (contents.modes or calls))
    card = verdict.card(contents, diagnosis, befell, {each.name for each in found})
    opening = [card, tiles, None if plotly else markup.note(f"Only the tables are shown: {NEEDS_PLOTLY}")]
    headline, _ = verdict.headline(diagnosis, befell)
    return Page(headline, _fill(contents, opening, [*filter(None, sections)], plotly))


def _part(progress: Callable[[float], object], start: float, end: float) -> Callable[[float], None]:
    def tell(share: float) -> None:
        progress(start + share * (end - start))

    return tell


def _fill(contents: Contents, opening: markup.Content, sections: list[Section], plotly: str | None) -> str:
    scripts = [plotly, "\n".join(map(_asset, _SCRIPTS))] if plotly else []
    links = [("verdict", "Verdict"), *((each.anchor, each.title) for each in sections)]
    bodies = (tag("section", tag("h2", each.title), each.content, id=each.anchor) for each in sections)
    return Template(_asset("page.html")).substitute(
        policy=_POLICY.format(" ".join(map(_digest, scripts)) or "'none'"),
        name=markup.join(contents.run.run_id),
        state=markup.join(facts.state(contents)),
        style=_asset("page.css"),
        links=markup.join(tag("a", title, href=f"#{anchor}") for anchor, title in links if plotly),
        sections=markup.join(tag("section", opening, id="verdict"), bodies),
        origin=markup.join(f"Made by otel-ml {__version__} from {contents.run.path}"),
        scripts=markup.join(tag("script", Html(script)) for script in scripts),
    )


def _asset(name: str) -> str:
    return (resources.files("otel_ml.cli.reporting") / "assets" / name).read_text(encoding="utf-8")


def _digest(script: str) -> str:
    """A browser hashes a script after it has made all line ends alike."""
    text = script.replace("\r\n", "\n").replace("\r", "\n")
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
