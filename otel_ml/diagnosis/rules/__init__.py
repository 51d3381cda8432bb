"""The built-in rules, a file each."""

from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.rules.dead_units import DeadUnits
from otel_ml.diagnosis.rules.exploding_gradients import ExplodingGradients
from otel_ml.diagnosis.rules.feature_dominance import FeatureDominance
from otel_ml.diagnosis.rules.hang import Hang
from otel_ml.diagnosis.rules.input_bound import InputBound
from otel_ml.diagnosis.rules.loss_not_decreasing import LossNotDecreasing
from otel_ml.diagnosis.rules.loss_spike import LossSpike
from otel_ml.diagnosis.rules.memory_growth import MemoryGrowth
from otel_ml.diagnosis.rules.non_finite import NonFinite
from otel_ml.diagnosis.rules.not_updating import NotUpdating
from otel_ml.diagnosis.rules.overfit import Overfit
from otel_ml.diagnosis.rules.recompiles import Recompiles
from otel_ml.diagnosis.rules.replica_drift import ReplicaDrift
from otel_ml.diagnosis.rules.saturated_activation import SaturatedActivation
from otel_ml.diagnosis.rules.slow_component import SlowComponent
from otel_ml.diagnosis.rules.slowdown import Slowdown
from otel_ml.diagnosis.rules.straggler import Straggler
from otel_ml.diagnosis.rules.update_ratio import UpdateRatio
from otel_ml.diagnosis.rules.vanishing_gradients import VanishingGradients

# In the order of their findings: what spoils the result comes before what costs time, and causes come first.
BUILT_IN: tuple[type[BuiltIn], ...] = (
    NonFinite,
    Hang,
    ReplicaDrift,
    ExplodingGradients,
    UpdateRatio,
    DeadUnits,
    SaturatedActivation,
    VanishingGradients,
    NotUpdating,
    LossSpike,
    LossNotDecreasing,
    FeatureDominance,
    Overfit,
    Recompiles,
    MemoryGrowth,
    Straggler,
    InputBound,
    Slowdown,
    SlowComponent,
)
