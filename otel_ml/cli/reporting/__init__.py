"""The page that `otel-ml report` writes, and that a run shows in a notebook.

Python writes the text and the tables, and leaves each chart's numbers beside it for `assets/` to draw.
"""
