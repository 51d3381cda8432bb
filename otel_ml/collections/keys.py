"""The built-in collections."""


class CollectionKeys:
    DEFAULT = "default"
    ALL = "all"

    INPUTS = "inputs"
    OUTPUTS = "outputs"
    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    LOSSES = "losses"
    BIASES = "biases"
    LAYERS = "layers"
    SM_METRICS = "sm_metrics"
    OPTIMIZER_VARIABLES = "optimizer_variables"
    TENSORFLOW_SUMMARIES = "tensorflow_summaries"
    METRICS = "metrics"

    HYPERPARAMETERS = "hyperparameters"
    PREDICTIONS = "predictions"
    LABELS = "labels"
    FEATURE_IMPORTANCE = "feature_importance"
    AVERAGE_SHAP = "average_shap"
    FULL_SHAP = "full_shap"
    TREES = "trees"


_K = CollectionKeys

BUILT_IN = frozenset(name for key, name in vars(_K).items() if key.isupper())

SM_METRIC_COLLECTIONS = frozenset({_K.LOSSES, _K.METRICS, _K.SM_METRICS})
SCALAR_COLLECTIONS = SM_METRIC_COLLECTIONS | {_K.FEATURE_IMPORTANCE, _K.AVERAGE_SHAP}
SUMMARIES_COLLECTIONS = frozenset({_K.TENSORFLOW_SUMMARIES})
NON_REDUCTION_COLLECTIONS = SCALAR_COLLECTIONS | SUMMARIES_COLLECTIONS
NON_HISTOGRAM_COLLECTIONS = SCALAR_COLLECTIONS | SUMMARIES_COLLECTIONS

DEFAULT_PYTORCH_COLLECTIONS = frozenset({_K.ALL, _K.DEFAULT, _K.WEIGHTS, _K.BIASES, _K.GRADIENTS, _K.LOSSES})
DEFAULT_MXNET_COLLECTIONS = DEFAULT_PYTORCH_COLLECTIONS
DEFAULT_TF_COLLECTIONS = DEFAULT_PYTORCH_COLLECTIONS | {
    _K.METRICS,
    _K.INPUTS,
    _K.OUTPUTS,
    _K.SM_METRICS,
    _K.OPTIMIZER_VARIABLES,
}
DEFAULT_XGBOOST_COLLECTIONS = frozenset(
    {
        _K.ALL,
        _K.DEFAULT,
        _K.HYPERPARAMETERS,
        _K.PREDICTIONS,
        _K.LABELS,
        _K.FEATURE_IMPORTANCE,
        _K.AVERAGE_SHAP,
        _K.FULL_SHAP,
        _K.TREES,
    }
)

PYTORCH_REGEXES: dict[str, list[str]] = {
    _K.WEIGHTS: ["^(?!gradient).*weight"],
    _K.BIASES: ["^(?!gradient).*bias"],
    _K.GRADIENTS: ["^gradient"],
    _K.LOSSES: ["[Ll]oss_(?!input).*output"],
}
