"""Whether the output that a page shows has the form of the real one: the same words and keys."""

import re

_BARS = "▁▂▃▄▅▆▇█▏▎▍▌▋▊▉"
_FIGURE = re.compile(r"(?<![\w.])[-+<]?\d[\d,]*(\.\d+)?(e[-+]?\d+)?( ?(ns|µs|ms|s|min|[kMG]B)\b|%)?")
_SHARES = re.compile(r"\w+ #(, \w+ #)+")


def form_of(text):
    """Its words, without the figures, charts, wrapping and order of shares that differ from run to run."""
    words = " ".join(re.sub(f"[{_BARS}]", " ", _FIGURE.sub("#", text)).split())
    return _SHARES.sub(lambda shares: ", ".join(sorted(shares[0].split(", "))), words)


def text_missing(shown, real):
    """The first line that the real output lacks. It may have further lines, and `...` stands for some."""
    rest = form_of(real)
    for line in shown.splitlines():
        if line.strip() != "...":
            _, found, rest = rest.partition(form_of(line)) if line.strip() else ("", " ", rest)
            if not found:
                return line
    return None


def json_missing(shown, real, path="$"):
    """The first path at which the real value lacks a key, or has another type. It may have further keys."""
    if _kind(shown) != _kind(real) or (isinstance(shown, list) and shown and not real):
        return path
    if isinstance(shown, dict):
        inner = (
            json_missing(value, real[key], f"{path}.{key}") if key in real else f"{path}.{key}"
            for key, value in shown.items()
        )
        return next(filter(None, inner), None)
    if isinstance(shown, list) and shown:
        return json_missing(shown[0], real[0], f"{path}[0]")
    return None


def _kind(value):
    return float if type(value) is int else type(value)
