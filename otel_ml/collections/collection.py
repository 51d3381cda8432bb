"""A named group of tensors."""

from __future__ import annotations

import re
import weakref
import zlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from otel_ml.collections import _json
from otel_ml.collections.keys import NON_HISTOGRAM_COLLECTIONS, NON_REDUCTION_COLLECTIONS
from otel_ml.collections.reduction_config import ReductionConfig
from otel_ml.collections.save_config import SaveConfig, SaveConfigMode

if TYPE_CHECKING:
    from opentelemetry.sdk.metrics.view import View

_INSTRUMENT_PREFIX = "ml.tensor."
_VIEW_ATTRIBUTES = frozenset({"ml.run.id", "ml.rank", "ml.tensor.name", "ml.mode", "ml.tensor.part"})
_MAX_NAME_IN_INSTRUMENT = 200  # OpenTelemetry allows 255 characters in all.

# What `add_tensor` was given, for the adapters to read. Collections get copied, and hold only names.
added_tensors: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def _has_value(tensor: object) -> bool:
    """Whether it is a TensorFlow or Keras variable, or an eager tensor."""
    packages = {kind.__module__.partition(".")[0] for kind in type(tensor).__mro__}
    is_ours = bool(packages & {"tensorflow", "keras"})
    return is_ours and (hasattr(tensor, "assign") or type(tensor).__name__ == "EagerTensor")


def _name_of(tensor: object) -> object:
    if isinstance(tensor, str):
        return tensor
    if (history := getattr(tensor, "_keras_history", None)) is not None:
        return "inputs" if type(history[0]).__name__ == "InputLayer" else f"{history[0].name}/outputs"
    return getattr(tensor, "path", None) or getattr(tensor, "name", None)


def _hold(tensor: object, wanted: str, listed: set[str]) -> str:
    """Every unnamed variable is `Variable:0`. The second in one collection becomes `Variable:0#2`."""
    name, count = wanted, 1
    while name in listed and added_tensors.get(name, tensor) is not tensor:
        count += 1
        name = f"{wanted}#{count}"
    added_tensors[name] = tensor
    return name


def _texts(name: str, value: object) -> list[str]:
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else None
    if items is None or not all(isinstance(item, str) for item in items):
        raise TypeError(f"{name} must be a list of strings, not {value!r}")
    return items


def checked_regexes(value: object) -> list[str]:
    """One regex or several, as a list. A bad one is refused now, not in the middle of a run."""
    patterns = [value] if isinstance(value, str) else _texts("include_regex", value)
    for pattern in patterns:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{pattern!r} is not a regular expression ({error})") from None
    return patterns


def is_reducible(collection: Collection) -> bool:
    """False for collections of scalars, which are saved whole whatever their `reduction_config` says."""
    return collection.name not in NON_REDUCTION_COLLECTIONS


def has_histogram(collection: Collection) -> bool:
    """`save_histogram`, except for collections of scalars, which never have histograms."""
    return collection.save_histogram and collection.name not in NON_HISTOGRAM_COLLECTIONS


class Collection:
    """The tensors that are listed in `tensor_names` or that any of `include_regex` finds.

    `save_config` says when they are saved, and `reduction_config` in what form. None leaves it to the run.
    """

    def __init__(
        self,
        name: str,
        include_regex: str | Iterable[str] | None = None,
        tensor_names: Iterable[str] | None = None,
        reduction_config: ReductionConfig | None = None,
        save_config: SaveConfig | Mapping[Any, SaveConfigMode] | None = None,
        save_histogram: bool = True,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a collection's name must be a string, not {name!r}")
        if not name:
            raise ValueError("a collection's name must not be empty")
        if not isinstance(save_histogram, bool):
            raise TypeError(f"save_histogram must be True or False, not {save_histogram!r}")
        self.name = name
        self.include_regex = include_regex
        self.tensor_names = tensor_names
        self.reduction_config = reduction_config
        self.save_config = save_config
        self.save_histogram = save_histogram

    @property
    def include_regex(self) -> list[str]:
        return self._include_regex

    @include_regex.setter
    def include_regex(self, value: str | Iterable[str] | None) -> None:
        self._include_regex = [] if value is None else checked_regexes(value)

    @property
    def tensor_names(self) -> set[str]:
        return self._tensor_names

    @tensor_names.setter
    def tensor_names(self, value: Iterable[str] | None) -> None:
        self._tensor_names = set() if value is None else set(_texts("tensor_names", value))

    @property
    def reduction_config(self) -> ReductionConfig | None:
        return self._reduction_config

    @reduction_config.setter
    def reduction_config(self, value: ReductionConfig | None) -> None:
        if not isinstance(value, ReductionConfig | None):
            raise TypeError(f"reduction_config must be a ReductionConfig, not {value!r}")
        self._reduction_config = value

    @property
    def save_config(self) -> SaveConfig | None:
        return self._save_config

    @save_config.setter
    def save_config(self, value: SaveConfig | Mapping[Any, SaveConfigMode] | None) -> None:
        self._save_config = None if value is None else SaveConfig.parse(value)

    def include(self, t: str | Iterable[str]) -> None:
        """Add a regex, or a list of them."""
        self._include_regex += checked_regexes(t)

    def add_tensor(self, tensor: object, name: str | None = None) -> None:
        """Add a name, a tensor or variable that has one, or a list of those.

        A TensorFlow or Keras variable is then recorded under its name or path, or under `name`, for as long
        as it lives. So is an eager tensor, which needs `name`. A Keras layer's `output` stands for that
        layer's outputs.
        """
        if isinstance(tensor, list | tuple | set | frozenset):
            for index, item in enumerate(tensor):
                self.add_tensor(item, None if name is None else f"{name}_{index}")
            return
        has_value = _has_value(tensor)
        found = name if has_value and name is not None else _name_of(tensor)
        if not isinstance(found, str):
            advice = "pass one as `name`" if has_value else "add its name as a string"
            raise TypeError(f"this {type(tensor).__name__} has no name: {advice}")
        self.add_tensor_name(_hold(tensor, found, self.tensor_names) if has_value else found)

    def add_tensor_name(self, tname: str) -> None:
        if not isinstance(tname, str):
            raise TypeError(f"a tensor's name must be a string, not {tname!r}")
        self._tensor_names.add(tname)

    def has_tensor_name(self, tname: str) -> bool:
        return tname in self._tensor_names

    def remove_tensor_name(self, tname: str) -> None:
        self._tensor_names.discard(tname)

    def matches(self, tensor_name: str) -> bool:
        """Whether the tensor belongs here, by name or by regex."""
        return tensor_name in self._tensor_names or any(
            re.search(p, tensor_name) for p in self._include_regex
        )

    @property
    def instrument_name(self) -> str:
        """The metric that carries this collection's histograms: `ml.tensor.<name>`.

        OpenTelemetry ignores letter case and allows few characters. A name that has to be changed for it
        also gets a checksum, so that two collections never share an instrument.
        """
        legal = re.sub(r"[^a-z0-9_./-]", "_", self.name.lower())[:_MAX_NAME_IN_INSTRUMENT]
        if legal != self.name:
            legal += f"_{zlib.crc32(self.name.encode(errors='surrogatepass')):08x}"
        return _INSTRUMENT_PREFIX + legal

    def view(self, **overrides: Any) -> View:
        """An SDK View on this collection's instrument. Keywords are View's own, and replace the defaults.

        `view(attribute_keys={"ml.mode"})` merges all the collection's tensors into one series.
        """
        from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation, View

        arguments = {
            "instrument_name": self.instrument_name,
            "attribute_keys": _VIEW_ATTRIBUTES,
            "aggregation": ExponentialBucketHistogramAggregation(max_scale=3, max_size=512),
            **overrides,
        }
        if arguments["attribute_keys"] is not None:
            arguments["attribute_keys"] = set(_texts("attribute_keys", arguments["attribute_keys"]))
        return View(**arguments)

    def to_json_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "include_regex": list(self.include_regex),
            "tensor_names": sorted(self.tensor_names),
            "reduction_config": self.reduction_config.to_json_dict() if self.reduction_config else None,
            "save_config": self.save_config.to_json_dict() if self.save_config else None,
            "save_histogram": self.save_histogram,
        }

    def to_json(self) -> str:
        return _json.dumps(self.to_json_dict())

    @classmethod
    def from_dict(cls, params: Mapping[str, Any]) -> Collection:
        fields = _json.as_object(params, "a collection")
        return cls(
            fields.get("name", ""),
            include_regex=fields.get("include_regex"),
            tensor_names=fields.get("tensor_names"),
            reduction_config=ReductionConfig.from_dict(fields.get("reduction_config")),
            save_config=SaveConfig.from_dict(fields.get("save_config")),
            save_histogram=fields.get("save_histogram") is not False,
        )

    @classmethod
    def from_json(cls, json_str: str) -> Collection:
        return cls.from_dict(_json.loads(json_str))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Collection):
            return NotImplemented
        return self.to_json_dict() == other.to_json_dict()

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return (
            f"<Collection {self.name!r}: include_regex={self.include_regex}, {len(self.tensor_names)} listed>"
        )
