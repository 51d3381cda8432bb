"""OpenTelemetry for machine learning: every step and tensor distribution, cheap enough to leave on.

Each name is imported when it is first used, so importing this package costs nothing and claims nothing.
"""

TYPE_CHECKING = False  # Type checkers know this name, and importing `typing` would take milliseconds.
if TYPE_CHECKING:
    from otel_ml._version import __version__ as __version__
    from otel_ml.adapters.public import Adapter as Adapter
    from otel_ml.adapters.session import *  # noqa: F403
    from otel_ml.collections import *  # noqa: F403
    from otel_ml.diagnosis.rule import Rule as Rule
    from otel_ml.diagnosis.stopping import RunStopped as RunStopped
    from otel_ml.recording.api import *  # noqa: F403
    from otel_ml.recording.components.marker import *  # noqa: F403
    from otel_ml.recording.components.statistics import *  # noqa: F403
    from otel_ml.recording.iterating import *  # noqa: F403
    from otel_ml.recording.numbering import *  # noqa: F403
    from otel_ml.settings import SettingError as SettingError
    from otel_ml.store.errors import *  # noqa: F403
    from otel_ml.store.files import *  # noqa: F403
    from otel_ml.store.run import Run as Run
    from otel_ml.store.run import StepState as StepState
    from otel_ml.store.run import create_trial as create_trial
    from otel_ml.store.run import open_run as open_run
    from otel_ml.tensors import Summary as Summary
    from otel_ml.tensors import summarize as summarize

_EXPORTS = {
    "_version": "__version__",
    "adapters.session": "init shutdown watch callback get_collections",
    "adapters.public": "Adapter",
    "recording.api": "step phase save_scalar save_tensor",
    "recording.iterating": "steps",
    "recording.numbering": "set_step",
    "recording.components.marker": "component",
    "recording.components.statistics": "stats print_stats",
    "diagnosis.rule": "Rule",
    "diagnosis.stopping": "RunStopped",
    "tensors": "summarize Summary",
    "settings": "SettingError",
    "collections": """
        Collection CollectionKeys CollectionManager ModeKeys modes ReductionConfig SaveConfig SaveConfigMode
        SCALAR_COLLECTIONS SUMMARIES_COLLECTIONS SM_METRIC_COLLECTIONS
        NON_REDUCTION_COLLECTIONS NON_HISTOGRAM_COLLECTIONS
        DEFAULT_PYTORCH_COLLECTIONS DEFAULT_MXNET_COLLECTIONS
        DEFAULT_TF_COLLECTIONS DEFAULT_XGBOOST_COLLECTIONS
        DEFAULT_COLLECTIONS_FILE_NAME get_path_to_collections get_worker_name_from_collection_file
    """,
    "store.run": "open_run create_trial Run StepState",
    "store.files": "FileReader get_collection_files is_s3 list_s3_objects load_collections",
    "store.errors": """
        RunError TensorUnavailable TensorUnavailableForStep StepUnavailable StepNotYetAvailable NoMoreData
        RuleEvaluationConditionMet
    """,
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = [name for name in _MODULE_OF if name != "__version__"]

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF and name != "testing":
            raise AttributeError(f"module 'otel_ml' has no attribute {name!r}")
        from importlib import import_module  # It brings `warnings`, and would double this package's cost.

        if name == "testing":
            return import_module("otel_ml.testing")
        value = globals()[name] = getattr(import_module(f"otel_ml.{_MODULE_OF[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*_MODULE_OF, "testing"]
