"""What to save in place of a whole tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from otel_ml.collections import _json

ALLOWED_REDUCTIONS = ("min", "max", "mean", "std", "variance", "sum", "prod")
ALLOWED_NORMS = ("l1", "l2")


def _listed(name: str, value: object) -> list[Any]:
    """The items of a list, or of a comma-joined string."""
    if value is None:
        return []
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    if not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list, not {value!r}")
    return list(value)


def _chosen(name: str, value: object, allowed: tuple[str, ...]) -> list[str]:
    items = _listed(name, value)
    for item in items:
        if item not in allowed:
            raise ValueError(f"{name} can only hold {', '.join(allowed)}, not {item!r}")
    return list(dict.fromkeys(items))


def _split(spelled: object) -> tuple[str, str]:
    """`abs_l2_norm` -> the argument it belongs in, and its name there: (`abs_norms`, `l2`)."""
    name = str(spelled).strip().lower()
    prefix = "abs_" if name.startswith("abs_") else ""
    name = name.removeprefix("abs_")
    if name in ALLOWED_REDUCTIONS:
        return f"{prefix}reductions", name
    if name.removesuffix("_norm") in ALLOWED_NORMS:
        return f"{prefix}norms", name.removesuffix("_norm")
    raise ValueError(
        f"reductions can only hold {', '.join(ALLOWED_REDUCTIONS)}, l1_norm and l2_norm, "
        f"each with or without abs_ in front, not {spelled!r}"
    )


def reduction_names(config: ReductionConfig) -> tuple[str, ...]:
    """Every reduction and norm as records spell it: `min`, `l2`, `abs_mean`, `abs_l1`."""
    absolute = (f"abs_{name}" for name in (*config.abs_reductions, *config.abs_norms))
    return (*config.reductions, *config.norms, *absolute)


class ReductionConfig:
    """Statistics to save for each tensor. The `abs_` ones are taken over absolute values.

    The tensor itself is then saved only with `save_raw_tensor=True`.
    """

    def __init__(
        self,
        reductions: Iterable[str] | None = None,
        abs_reductions: Iterable[str] | None = None,
        norms: Iterable[str] | None = None,
        abs_norms: Iterable[str] | None = None,
        save_raw_tensor: bool = False,
        save_shape: bool = False,
    ) -> None:
        for name, flag in (("save_raw_tensor", save_raw_tensor), ("save_shape", save_shape)):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be True or False, not {flag!r}")
        self.reductions = _chosen("reductions", reductions, ALLOWED_REDUCTIONS)
        self.abs_reductions = _chosen("abs_reductions", abs_reductions, ALLOWED_REDUCTIONS)
        self.norms = _chosen("norms", norms, ALLOWED_NORMS)
        self.abs_norms = _chosen("abs_norms", abs_norms, ALLOWED_NORMS)
        self.save_raw_tensor = save_raw_tensor
        self.save_shape = save_shape

    def to_json_dict(self) -> dict[str, Any]:
        spelled = (f"{name}_norm" if name.endswith(ALLOWED_NORMS) else name for name in reduction_names(self))
        return {
            "save_raw_tensor": self.save_raw_tensor,
            "reductions": ",".join(spelled),
            "save_shape": self.save_shape,
        }

    def to_json(self) -> str:
        return _json.dumps(self.to_json_dict())

    @classmethod
    def from_dict(cls, params: Mapping[str, Any] | None) -> ReductionConfig | None:
        if params is None:
            return None
        fields = _json.as_object(params, "reduction_config")
        arguments: dict[str, Any] = {
            flag: fields.get(flag, False) for flag in ("save_raw_tensor", "save_shape")
        }
        for argument, name in map(_split, _listed("reductions", fields.get("reductions"))):
            arguments.setdefault(argument, []).append(name)
        return cls(**arguments)

    @classmethod
    def from_json(cls, json_str: str) -> ReductionConfig | None:
        return cls.from_dict(_json.loads(json_str))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ReductionConfig):
            return NotImplemented
        return self.to_json_dict() == other.to_json_dict()

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if value)
        return f"ReductionConfig({fields})"
