"""What reading a run can raise. The exceptions about steps and tensors have smdebug's names and arguments."""

from __future__ import annotations

from otel_ml.collections import ModeKeys


class RunError(Exception):
    """The base of every error about a stored run."""


class RunNotFound(RunError, FileNotFoundError):
    """There is nothing at the path, or no such attempt."""


class RunUnreachable(RunError, OSError):
    """The disk or S3 would not answer."""


class NotARun(RunError, ValueError):
    """The path holds something other than a run."""


class UnsupportedVersion(RunError, ValueError):
    """The run was written in a newer format."""


class DamagedData(RunError, ValueError):
    """Bytes that are cut off, corrupt or past a limit."""


class _Unavailable(RunError):
    """Builds its message from its fields, and keeps them in `args` so that it pickles."""

    _template: str

    def __init__(self, **fields: object) -> None:
        super().__init__(*fields.values())
        vars(self).update(fields)

    def __str__(self) -> str:
        return self._template.format_map(vars(self))


class TensorUnavailable(_Unavailable):
    _template = "tensor {tname!r} was not saved"
    tname: str

    def __init__(self, tname: str) -> None:
        super().__init__(tname=tname)


class TensorUnavailableForStep(_Unavailable):
    _template = "the value of {tname!r} was not saved at step {step} of mode {mode.name}"
    tname: str
    step: int
    mode: ModeKeys
    has_reductions: bool

    def __init__(
        self, tname: str, step: int, mode: ModeKeys = ModeKeys.GLOBAL, has_reductions: bool = False
    ) -> None:
        super().__init__(tname=tname, step=step, mode=mode, has_reductions=has_reductions)

    def __str__(self) -> str:
        return super().__str__() + ("; its reductions were: see reduction_values()" * self.has_reductions)


class TensorDamaged(TensorUnavailableForStep):
    _template = "the record of {tname!r} at step {step} of mode {mode.name} is damaged"


class ShapeUnavailableForStep(_Unavailable):
    _template = "the shape of {tname!r} was not saved at step {step} of mode {mode.name}"
    tname: str
    step: int
    mode: ModeKeys

    def __init__(self, tname: str, step: int, mode: ModeKeys = ModeKeys.GLOBAL) -> None:
        super().__init__(tname=tname, step=step, mode=mode)


class StepUnavailable(_Unavailable):
    _template = "step {step} of mode {mode.name} was not saved"
    step: int
    mode: ModeKeys

    def __init__(self, step: int, mode: ModeKeys) -> None:
        super().__init__(step=step, mode=mode)


class StepNotYetAvailable(_Unavailable):
    _template = "step {step} of mode {mode.name} is not yet available"
    step: int
    mode: ModeKeys

    def __init__(self, step: int, mode: ModeKeys) -> None:
        super().__init__(step=step, mode=mode)


class NoMoreData(_Unavailable):
    _template = "the run ended before step {step} of mode {mode.name}: the last one saved is {last_step}"
    step: int
    mode: ModeKeys
    last_step: int

    def __init__(self, step: int, mode: ModeKeys, last_step: int) -> None:
        super().__init__(step=step, mode=mode, last_step=last_step)


class InvalidWorker(_Unavailable):
    _template = "the run has no worker {worker!r}"
    worker: str

    def __init__(self, worker: str) -> None:
        super().__init__(worker=worker)


class RuleEvaluationConditionMet(_Unavailable):
    """For rules written against smdebug, which raise it to say that they fired."""

    _template = "the condition of rule {rule_name} was met at step {step}"
    rule_name: str
    step: int
    end_of_rule: bool

    def __init__(self, rule_name: str, step: int, end_of_rule: bool = False) -> None:
        super().__init__(rule_name=rule_name, step=step, end_of_rule=end_of_rule)
