"""Who the telemetry is from."""

from __future__ import annotations

import os
import sys
from typing import Any

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource

from otel_ml.store.launch import Identity
from otel_ml.telemetry import names

INSTANCE = "service.instance.id"
_SDK = {"telemetry.sdk.language": "python", "telemetry.sdk.name": "opentelemetry"}


def of_process(identity: Identity, application: Resource | None = None) -> Resource:
    """With the `application`'s, it is the same service but another instance: each has one ordered sender."""
    configured = OTELResourceDetector().detect().attributes
    # Two processes under one instance id would write to the same series.
    instance = configured.get(INSTANCE) or f"{identity.run_id}-{os.urandom(3).hex()}"
    if INSTANCE not in configured or not identity.first:
        instance = f"{instance}-{identity.worker}"
    attributes = dict(configured if application is None else application.attributes)
    if str(attributes.get(SERVICE_NAME, "unknown_service")).startswith("unknown_service"):
        attributes[SERVICE_NAME] = _program_name()
    ours = {names.RUN_ID: identity.run_id, names.RANK: identity.rank, INSTANCE: instance}
    merged: Any = {**attributes, **ours}
    try:
        return Resource.create(merged)
    except RuntimeError:  # Its detectors run on threads, and none can start once the main one has returned.
        return Resource({**_SDK, **configured, **merged})


def _program_name() -> str:
    """`train` for `python train.py` and for `python -m train`."""
    path = sys.argv[0] if getattr(sys, "argv", None) else ""
    stem = os.path.splitext(os.path.basename(path))[0]
    if stem == "__main__":
        stem = os.path.basename(os.path.dirname(path))
    return stem if stem and not stem.startswith("-") else "python"
