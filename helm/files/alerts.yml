# Compose loads this file as it is. The chart narrows each job selector to its own release.
groups:
  - name: replay-service
    rules:
      - alert: ReplayMisses
        expr: sum by (namespace, job, reason) (increase(replay_misses_total{job=~".+"}[5m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Calls found no recorded turn ({{ $labels.reason }}).
          description: The service's log names the task and the turn of each miss.

      - alert: ReplayDivergences
        expr: sum by (namespace, job, kind) (increase(replay_divergences_total{job=~".+"}[5m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Runs differ from their recordings ({{ $labels.kind }}).
          description: The service's log names the task and the turn of each divergence.

      # For each replica, since a sum would hide one that is overloaded.
      - alert: ReplayPacingLag
        expr: histogram_quantile(0.99, rate(replay_pacing_lag_seconds_bucket{job=~".+"}[2m])) > 0.1
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: Over 1% of replies on {{ $labels.instance }} are more than 100 ms late.
          description: The service is slowing the run down. Add workers, replicas or CPU.

      - alert: ReplayCallsNotWritten
        expr: >-
          sum by (namespace, job) (
          increase(replay_journal_dropped_total{job=~".+"}[5m]) + increase(replay_record_failures_total{job=~".+"}[5m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: Calls are missing from the journal or the recording.
          description: The service's log gives the cause, such as a full or slow disk.

      # The operator drops a pod that is gone from its targets, so there may be no `up` at all.
      - alert: ReplayDown
        expr: max by (namespace, job) (up{job="replay-service"}) == 0 or absent(up{job="replay-service"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No replica of the service answers.
          description: The service's log says why it does not start.

      # A file that is still being copied clears by itself.
      - alert: ReplayFilesSkipped
        expr: >-
          max by (namespace, job) (replay_skipped_files{job=~".+"}) > 0
          or sum by (namespace, job) (increase(replay_reload_failures_total{job=~".+"}[2m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Some logs cannot be read, and are not served.
          description: The service's log names each file, and what is wrong with it.
