"""The names of our own spans, metrics and attributes."""

SCOPE = "otel_ml"

# Attributes
RUN_ID = "ml.run.id"
RANK = "ml.rank"
MODE = "ml.mode"
STEP = "ml.step"
STEP_SKIPPED = "ml.step.skipped"
PHASE = "ml.phase"
BATCH_SIZE = "ml.batch.size"
SCALAR_NAME = "ml.scalar.name"
TENSOR_NAME = "ml.tensor.name"
TENSOR_PART = "ml.tensor.part"
COLLECTION = "ml.collection"
REDUCTION_NAME = "ml.reduction.name"
SIGNAL = "ml.signal"
PROFILE_FILE = "ml.profile.file"
DEVICE = "ml.device"
MEMORY_STATE = "ml.memory.state"
COMPONENT_NAME = "ml.component.name"
PIPELINE_NAME = "ml.pipeline.name"
RULE = "ml.rule"
FINDING_SUBJECT = "ml.finding.subject"
FINDING_EVIDENCE = "ml.finding.evidence"
FINDING_ADVICE = "ml.finding.advice"
ERROR_TYPE = "error.type"
INCIDENT_PHASE = "ml.incident.phase"
STALL_WAITING = "ml.stall.waiting"
STACK = "code.stacktrace"
BUCKETS = "ml.buckets"  # Of a scope, not of a point.

# The event, and the span that carries it into the trace of a step whose own span has left
FINDING = "finding"

# Metrics
STEP_DURATION = "ml.step.duration"
PHASE_DURATION = "ml.phase.duration"
COMPONENT_DURATION = "ml.component.duration"
FIRST_ITEM = "ml.component.time_to_first_item"  # Also an attribute of a stream's span.
STEP_NUMBER = "ml.step.number"
STEP_AGE = "ml.step.age"
LOSS = "ml.loss"  # Also an attribute of a step's span.
SCALAR = "ml.scalar"
REDUCTION = "ml.reduction"
SAMPLES = "ml.samples"
TOKENS = "ml.tokens"
NON_FINITE = "ml.non_finite"
FINDINGS = "ml.findings"
DROPPED = "ml.telemetry.dropped"
CPU_TIME = "ml.telemetry.cpu.time"
ACCELERATOR_MEMORY = "ml.accelerator.memory"
GC_DURATION = "ml.gc.duration"
REFRESH = "ml.telemetry.refresh"  # It never has a point.
TENSOR_PREFIX = "ml.tensor."


def step_span(mode: str) -> str:
    return f"{mode} step"
