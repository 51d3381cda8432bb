# No rule has a `for`: each looks at a window of its own, so it also fires on a run that has just died.
groups:
  - name: otel-ml
    rules:
      - alert: MLNonFiniteLoss
        # A scraped counter appears already above zero, where `increase` sees nothing.
        expr: |
          sum by (job, ml_run_id, ml_rank, ml_mode) (
            increase(ml_non_finite_total{ml_scalar_name="loss"}[10m]) > 0
            or ml_non_finite_total{ml_scalar_name="loss"} unless ml_non_finite_total offset 10m
          )
        labels:
          severity: critical
        annotations:
          summary: "Run {{ $labels.ml_run_id }} has a NaN or infinite {{ $labels.ml_mode }} loss on rank {{ $labels.ml_rank }}."
          description: Search Jaeger for ml.loss=NaN to find the step. Check its batch, then the learning rate.

      - alert: MLStall
        # Five minutes with no step, unless ten usual steps take longer than that.
        expr: |
          max by (job, ml_run_id, ml_rank, ml_phase) (ml_step_age_seconds) > 300
          unless on (ml_run_id, ml_rank) (
            max by (ml_run_id, ml_rank) (ml_step_age_seconds)
            < 10 * max by (ml_run_id, ml_rank) (ml_step_duration_seconds_sum / ml_step_duration_seconds_count)
          )
        labels:
          severity: critical
        annotations:
          summary: "Run {{ $labels.ml_run_id }} has ended no step for {{ $value | humanizeDuration }}; rank {{ $labels.ml_rank }} is in {{ $labels.ml_phase }}."
          description: Ranks that are in backward or optimizer usually wait for one that is somewhere else.

      - alert: MLRunSilent
        # A run that ends in order leaves its age at 0.
        expr: |
          max by (job, ml_run_id, ml_rank) (last_over_time(ml_step_age_seconds[30m])) > 0
          unless on (ml_run_id, ml_rank) last_over_time(ml_step_age_seconds[5m])
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.ml_rank }} of run {{ $labels.ml_run_id }} has sent nothing for five minutes, and did not finish."
          description: It was killed, it is frozen while holding the interpreter's lock, or it cannot reach the backend.

      - alert: MLSlowRank
        # Ranks wait for each other, so all their steps are equally long. The first part is for waits that are
        # hidden in backward and optimizer, and the second for those that are measured, or that never happen.
        expr: |
          (
            sum by (job, ml_run_id, ml_rank) (rate(ml_phase_duration_seconds_sum{ml_mode="train", ml_phase!~"backward|optimizer|checkpoint|wait"}[10m]))
            / sum by (job, ml_run_id, ml_rank) (rate(ml_step_duration_seconds_count{ml_mode="train"}[10m]))
            > on (job, ml_run_id) group_left ()
            quantile by (job, ml_run_id) (
              0.25,
              (
                1.5 * sum by (job, ml_run_id, ml_rank) (rate(ml_phase_duration_seconds_sum{ml_mode="train", ml_phase!~"backward|optimizer|checkpoint|wait"}[10m]))
                + 0.1 * sum by (job, ml_run_id, ml_rank) (rate(ml_step_duration_seconds_sum{ml_mode="train"}[10m]))
              )
              / (sum by (job, ml_run_id, ml_rank) (rate(ml_step_duration_seconds_count{ml_mode="train"}[10m])) > 0)
            )
            or
            sum by (job, ml_run_id, ml_rank) (rate(ml_phase_duration_seconds_sum{ml_mode="train", ml_phase!~"checkpoint|wait"}[10m]))
            / sum by (job, ml_run_id, ml_rank) (rate(ml_step_duration_seconds_count{ml_mode="train"}[10m]))
            > on (job, ml_run_id) group_left ()
            1.5 * quantile by (job, ml_run_id) (
              0.25,
              sum by (job, ml_run_id, ml_rank) (rate(ml_phase_duration_seconds_sum{ml_mode="train", ml_phase!~"checkpoint|wait"}[10m]))
              / (sum by (job, ml_run_id, ml_rank) (rate(ml_step_duration_seconds_count{ml_mode="train"}[10m])) > 0)
            )
          )
          and on (ml_run_id, ml_rank) increase(ml_step_duration_seconds_count{ml_mode="train"}[10m]) >= 20
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.ml_rank }} of run {{ $labels.ml_run_id }} is slower than the others: it works for {{ $value | humanizeDuration }} a step."
          description: Open one step's trace, which has every rank. Check this rank's data shard, host and GPU.

      - alert: MLInputBound
        expr: |
          sum by (job, ml_run_id) (rate(ml_phase_duration_seconds_sum{ml_mode="train", ml_phase="data"}[10m]))
          / sum by (job, ml_run_id) (rate(ml_step_duration_seconds_sum{ml_mode="train"}[10m]))
          > 0.3
          and on (ml_run_id) increase(ml_step_duration_seconds_count{ml_mode="train"}[10m]) >= 20
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.ml_run_id }} waits for data {{ $value | humanizePercentage }} of the time."
          description: Give the loader more workers, prefetch, or move preprocessing out of the loop.

      - alert: MLTelemetryDropped
        expr: |
          sum by (job, ml_run_id, ml_rank, ml_signal) (
            increase(ml_telemetry_dropped_total[10m]) > 0
            or ml_telemetry_dropped_total unless ml_telemetry_dropped_total offset 10m
          )
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.ml_rank }} of run {{ $labels.ml_run_id }} has dropped {{ $labels.ml_signal }}."
          description: The run's log has one warning with the cause. `otel-ml doctor` checks the endpoints.
