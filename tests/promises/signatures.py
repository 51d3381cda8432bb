"""Signatures as text, and whether a new one still serves the callers of an old one."""

import ast
import enum
import inspect
from inspect import Parameter

_ANY_NUMBER = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_BY_PLACE = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class _Source(str):
    __repr__ = str.__str__


def spelled(function):
    """`(path, attempt=None)`: without annotations, `self`, and parameters whose names are private."""
    kept = [
        each.replace(annotation=each.empty, default=_default(each.default))
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and (each.kind in _ANY_NUMBER or not each.name.startswith("_"))
    ]
    return str(inspect.Signature(kept))


def _default(value):
    if value is Parameter.empty or type(value) in (type(None), bool, int, float, str, tuple):
        return value
    return _Source(f"{type(value).__name__}.{value.name}" if isinstance(value, enum.Enum) else "...")


def accepts_every_call(old, new):
    """With the same meaning: each parameter keeps its place, its name and its default."""
    old, new = _parameters(old), _parameters(new)
    places = [each for each in new if each.kind in _BY_PLACE]
    named = {each.name: each for each in new if each.kind in _BY_NAME}
    heirs = []
    for place, each in enumerate(old):
        if each.kind in _ANY_NUMBER:
            if each.kind not in {other.kind for other in new}:
                return False
            continue
        heir = named.get(each.name) if each.kind in _BY_NAME else next(iter(places[place:]), None)
        moved = each.kind in _BY_PLACE and places[place : place + 1] != [heir]
        if heir is None or moved or each.default not in (each.empty, heir.default):
            return False
        heirs.append(heir)
    return all(each in heirs or each.default is not each.empty or each.kind in _ANY_NUMBER for each in new)


def _parameters(text):
    """Their defaults are left as text."""
    function = ast.parse(f"lambda {text[1:-1]}: 0", mode="eval")
    arguments = function.body.args
    for defaults in (arguments.defaults, arguments.kw_defaults):
        defaults[:] = [each and ast.Constant(ast.unparse(each)) for each in defaults]
    return list(inspect.signature(eval(ast.unparse(function))).parameters.values())
