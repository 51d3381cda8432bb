"""Which tensors to save, when, and in what form. Plain data, with smdebug's names and JSON."""

from otel_ml.collections.collection import Collection
from otel_ml.collections.keys import (
    DEFAULT_MXNET_COLLECTIONS,
    DEFAULT_PYTORCH_COLLECTIONS,
    DEFAULT_TF_COLLECTIONS,
    DEFAULT_XGBOOST_COLLECTIONS,
    NON_HISTOGRAM_COLLECTIONS,
    NON_REDUCTION_COLLECTIONS,
    PYTORCH_REGEXES,
    SCALAR_COLLECTIONS,
    SM_METRIC_COLLECTIONS,
    SUMMARIES_COLLECTIONS,
    CollectionKeys,
)
from otel_ml.collections.manager import (
    DEFAULT_COLLECTIONS_FILE_NAME,
    CollectionManager,
    get_path_to_collections,
    get_worker_name_from_collection_file,
)
from otel_ml.collections.mode_keys import ModeKeys, as_mode, modes
from otel_ml.collections.reduction_config import ReductionConfig
from otel_ml.collections.save_config import SaveConfig, SaveConfigMode

__all__ = [
    "DEFAULT_COLLECTIONS_FILE_NAME",
    "DEFAULT_MXNET_COLLECTIONS",
    "DEFAULT_PYTORCH_COLLECTIONS",
    "DEFAULT_TF_COLLECTIONS",
    "DEFAULT_XGBOOST_COLLECTIONS",
    "NON_HISTOGRAM_COLLECTIONS",
    "NON_REDUCTION_COLLECTIONS",
    "PYTORCH_REGEXES",
    "SCALAR_COLLECTIONS",
    "SM_METRIC_COLLECTIONS",
    "SUMMARIES_COLLECTIONS",
    "Collection",
    "CollectionKeys",
    "CollectionManager",
    "ModeKeys",
    "ReductionConfig",
    "SaveConfig",
    "SaveConfigMode",
    "as_mode",
    "get_path_to_collections",
    "get_worker_name_from_collection_file",
    "modes",
]
