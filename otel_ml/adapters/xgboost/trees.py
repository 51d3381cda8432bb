"""A booster's nodes, in the columns of `Booster.trees_to_dataframe`.

That method needs pandas, and fails on boolean features.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np

COLUMNS = ("Tree", "Node", "ID", "Feature", "Split", "Yes", "No", "Missing", "Gain", "Cover", "Category")
_ABSENT = "nan"  # As smdebug has it in a column of text.


def table(booster: Any) -> dict[str, Any]:
    rows = [
        _row(number, node)
        for number, dump in enumerate(booster.get_dump(with_stats=True, dump_format="json"))
        for node in sorted(_nodes(json.loads(dump)), key=itemgetter("nodeid"))
    ]
    columns = dict(zip(COLUMNS, map(np.array, zip(*rows, strict=True)), strict=False))
    if rows:
        # A leaf has no threshold. Masked, it is saved as NaN but raises no alarm.
        columns["Split"] = np.ma.masked_invalid(columns["Split"])
    return columns


def _nodes(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    waiting = [root]
    while waiting:
        node = waiting.pop()
        waiting += node.get("children", ())
        yield node


def _row(tree: int, node: dict[str, Any]) -> tuple[Any, ...]:
    condition = node.get("split_condition", math.nan)
    by_category = isinstance(condition, list)
    return (
        tree,
        node["nodeid"],
        f"{tree}-{node['nodeid']}",
        str(node.get("split", "Leaf")),
        math.nan if by_category else float(condition),
        *(f"{tree}-{node[way]}" if way in node else _ABSENT for way in ("yes", "no", "missing")),
        float(node["leaf"] if "leaf" in node else node["gain"]),
        float(node["cover"]),
        ",".join(map(str, condition)) if by_category else _ABSENT,
    )
