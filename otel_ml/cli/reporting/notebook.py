"""A run as a notebook shows it. `Run` finds this by the entry point `otel_ml.display`."""

from __future__ import annotations

import html

from otel_ml.cli.contents import Contents
from otel_ml.cli.reporting import page
from otel_ml.cli.reporting.markup import tag

# The frame keeps the page's styles from the notebook, and its scripts from the notebook's server.
_FRAME = (
    '<iframe sandbox="allow-scripts" title="otel-ml report" '
    'style="width: 100%; height: 44rem; border: 0; resize: vertical" srcdoc="{}"></iframe>'
)


def as_html(folder: str, attempt: int) -> str:
    """The verdict also stands outside the frame, for viewers that leave frames out."""
    contents = Contents(folder, attempt)
    report = page.render(contents, page.plotly_script())
    heading = tag("p", "Run ", tag("b", contents.run.run_id), f": {report.headline}")
    return heading + _FRAME.format(html.escape(report.html))
