"""A value as the user wrote it, and the error that refuses it."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from typing import NamedTuple

# Enough to recognise a value by, while a pasted megabyte still gives a one-line message.
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


class SettingError(ValueError):
    """A setting that cannot be used. The message names it, its value and what is allowed."""


class Given(NamedTuple):
    key: str
    value: object
    file: str | None = None

    @property
    def source(self) -> str:
        return f"{self.key} in {self.file}" if self.file else self.key

    def part(self, value: object) -> Given:
        """One item of this value, for a message that points at the item."""
        return self._replace(value=value)

    def refuse(self, allowed: str, reason: object = None) -> SettingError:
        message = f"{self.source} must be {allowed}, not {_brief.repr(self.value)}"
        return SettingError(f"{message}: {reason}" if reason else message)

    def unknown(self, name: str, known: Iterable[str]) -> SettingError:
        """The error for a key whose last part, `name`, is none of `known`."""
        keys = list(dict.fromkeys(known))
        close, plain = nearest(name, keys), (key for key in keys if "." not in key)
        hint = f"did you mean {close}?" if close else f"the keys there are {', '.join(plain)}"
        return SettingError(f"{self.source} is not a setting; {hint}")


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The one of `known` that `name` may be a misspelling of."""
    from difflib import get_close_matches

    spellings = {key.lower(): key for key in known}
    close = get_close_matches(name.lower(), spellings, n=1)
    return spellings[close[0]] if close else None


def is_blank(value: object) -> bool:
    """None and empty text both mean "not given"."""
    return value is None or (isinstance(value, str) and not value.strip())
