"""Keep passwords, tokens and keys out of whatever we print."""

from __future__ import annotations

import base64
import re
from urllib.parse import unquote, unquote_plus

FILES = ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE")  # How the variables that name one end.

_SECRET = re.compile(r"token(?![is])|secret|passw|credential|(api|access).?key|auth(?!or$)", re.I)
# A password may hold any character, so all up to the last `@` counts as credentials.
_ADDRESS = re.compile(
    r"(?P<scheme>\w+://)?(?P<user>.*@)?(?P<host>[^/?#]*)(?P<path>[^?#]*)(?P<query>.*)", re.S
)
# Unless that `@` is plainly in the value of a query.
_WITH_QUERY = re.compile(
    r"(?P<scheme>\w+://)?(?P<user>.*?@)??(?P<host>([\w.-]+|\[[^]]*\])(:\d+)?)(?P<path>/[^?#@]*)?"
    r"(?P<query>\?[^@=]*=.*)",
    re.S,
)


def shown(variable: str, value: str) -> str:
    """A standard variable's value, as it may be printed."""
    if variable.endswith("ENDPOINT"):
        return bare_url(value)
    if variable.endswith(("HEADERS", "HEADER")):
        return ",".join(map(header_name, value.split(",")))
    if variable.endswith(FILES):
        return "***" if is_contents(value) else value
    if _is_secret(variable) or variable.endswith("KEY"):
        return "***"
    return ",".join(map(_unless_secret, re.sub(r"://\S*@", "://***@", value).split(",")))


def hidden_in(text: str, url: str, headers: str) -> str:
    """`text` without the secrets of a request that has this address and these headers."""
    parts = url_parts(url)
    user = parts["user"].removesuffix("@")
    basic = unquote(user if ":" in user else f"{user}:").encode("latin-1", "replace")
    pairs = (*headers.split(","), *parts["query"][1:].split("&"))
    given = {*user.split(":", 1), *(pair.split("=", 1)[-1].strip() for pair in pairs)}
    forms = {form for each in given for form in (each, unquote(each), unquote_plus(each))}
    secrets = forms | {each.split()[-1] for each in forms if each.strip()}  # As in `Bearer token`.
    secrets |= {base64.b64encode(basic).decode()} if user else set()
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) > 3 else text
    return text


def is_contents(value: str) -> bool:
    """Of a key's file, as it is or in base64, where its path belongs."""
    return "-----BEGIN" in value or value.startswith("LS0tLS1CRUdJT") or "\n" in value


def _is_secret(key: str) -> bool:
    return bool(_SECRET.search(key))


def header_name(pair: str) -> str:
    """What is no `name=value` may be a token that was pasted alone."""
    match = re.match(r"\s*([\w-]+)\s*=[^=]", pair)
    return f"{match[1]}=***" if match else "***"


def _unless_secret(pair: str) -> str:
    key, equals, _ = pair.partition("=")
    return f"{key}=***" if equals and _is_secret(key) else pair


def bare_url(url: str) -> str:
    parts = url_parts(url)
    user, query = "***@" * bool(parts["user"]), "?***" * bool(parts["query"])
    return parts["scheme"] + user + parts["host"] + parts["path"] + query


def url_parts(url: str) -> dict[str, str]:
    match = _WITH_QUERY.fullmatch(url) or _ADDRESS.fullmatch(url)
    assert match is not None  # Every part may be empty.
    return match.groupdict("")
