"""Batches of steps become OpenTelemetry spans and metric points. Internal: no name here is public.

What is recorded     `stamps` (times), `step` (all else), `rows` (a plain step as bytes), `table` (a batch)
Names                `names`, `instruments`, `resource`
Spans                `spans`, `incident_spans`; `doorway` lets the application's spans nest under ours
Metric points        `meters` takes measurements, `views` says which streams they feed, `aggregation` adds
                     them up, and `points` carries the result
The machine          `system` measures the process and its `gpus`; `pauses` times garbage collections
Where they go        `destinations` chooses among the `application`'s providers, the run folder, and the
                     backends of `sending/`; each has an `outbox`, which does the I/O on a thread
The SDK's corners    `limits`, `sdk_instrument`; `private` and `private_histograms` use its internals
"""

from otel_ml.telemetry import limits

limits.let_sdk_import()
