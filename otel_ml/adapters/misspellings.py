"""Names in the settings that mean nothing to us. They stop no run, but nor should they pass in silence."""

from __future__ import annotations

import os
from collections.abc import Iterator

from otel_ml._faults import warn_once
from otel_ml.adapters.plugins import installed
from otel_ml.adapters.registry import ADAPTERS, ALIASES
from otel_ml.settings import Settings
from otel_ml.settings.given import nearest
from otel_ml.settings.resolution import unknown_variables

_SAID = "_OTEL_ML_MISSPELT"


def find(settings: Settings) -> list[str]:
    """A sentence for each."""
    return [*unknown_variables(), *_unknown_adapters(settings)]


def warn(settings: Settings) -> None:
    said = os.environ.get(_SAID, "").splitlines()
    for sentence in find(settings):
        if sentence not in said:
            warn_once(sentence, sentence)


def spare_children(settings: Settings) -> None:
    """The variable switches them on too, and they need not repeat what this process has said."""
    if found := find(settings):
        os.environ[_SAID] = "\n".join(found)


def _unknown_adapters(settings: Settings) -> Iterator[str]:
    if not (others := settings.disabled_adapters - {*ADAPTERS, *ALIASES}):
        return
    adapters = [*ADAPTERS, *(plugin.name.lower() for plugin in installed())]
    for name in sorted(others.difference(adapters)):
        close = nearest(name, [*adapters, *ALIASES])
        hint = f"did you mean {close}?" if close else f"the adapters are {', '.join(adapters)}"
        yield f"{settings.sources['disabled_adapters']} names {name!r}, which is no adapter; {hint}"
