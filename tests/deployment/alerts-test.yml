rule_files: [../../helm/files/alerts.yml]
evaluation_interval: 30s
tests:
  - name: a miss on one replica fires, and clears; a restart fires nothing
    interval: 30s
    input_series:
      - {series: 'replay_misses_total{job="r", instance="a", reason="exhausted"}', values: 0x4 1x20}
      - {series: 'replay_misses_total{job="r", instance="b", reason="exhausted"}', values: 0x25}
      - {series: 'replay_misses_total{job="r", instance="b", reason="side_call"}', values: 7x4 0x20}
    alert_rule_test:
      - {alertname: ReplayMisses, eval_time: 2m}
      - alertname: ReplayMisses
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: r, reason: exhausted}
            exp_annotations:
              summary: Calls found no recorded turn (exhausted).
              description: The service's log names the task and the turn of each miss.
      - {alertname: ReplayMisses, eval_time: 9m}

  - name: a divergence fires, and clears
    interval: 30s
    input_series:
      - {series: 'replay_divergences_total{job="r", instance="a", kind="tool_status"}', values: 0x4 1x20}
      - {series: 'replay_divergences_total{job="r", instance="a", kind="history"}', values: 0x25}
    alert_rule_test:
      - {alertname: ReplayDivergences, eval_time: 2m}
      - alertname: ReplayDivergences
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: r, kind: tool_status}
            exp_annotations:
              summary: Runs differ from their recordings (tool_status).
              description: The service's log names the task and the turn of each divergence.
      - {alertname: ReplayDivergences, eval_time: 9m}

  - name: lasting lag fires for the late replica, not for a punctual or an idle one
    interval: 30s
    input_series:
      - {series: 'replay_pacing_lag_seconds_bucket{job="r", instance="late", le="0.1"}', values: 0+95x20}
      - {series: 'replay_pacing_lag_seconds_bucket{job="r", instance="late", le="+Inf"}', values: 0+100x20}
      - {series: 'replay_pacing_lag_seconds_bucket{job="r", instance="late", le="0.25"}', values: 0+100x20}
      - {series: 'replay_pacing_lag_seconds_bucket{job="r", instance="punctual", le="0.1"}', values: 0+9990x20}
      - {series: 'replay_pacing_lag_seconds_bucket{job="r", instance="punctual", le="0.25"}', values: 0+10000x20}
      - {series: 'replay_pacing_lag_seconds_bucket{job="r", instance="punctual", le="+Inf"}', values: 0+10000x20}
      - {series: 'replay_pacing_lag_seconds_bucket{job="r", instance="idle", le="0.1"}', values: 0x20}
      - {series: 'replay_pacing_lag_seconds_bucket{job="r", instance="idle", le="+Inf"}', values: 0x20}
    alert_rule_test:
      - {alertname: ReplayPacingLag, eval_time: 2m}
      - alertname: ReplayPacingLag
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: r, instance: late}
            exp_annotations:
              summary: Over 1% of replies on late are more than 100 ms late.
              description: The service is slowing the run down. Add workers, replicas or CPU.

  - name: a call missing from either file fires
    interval: 30s
    input_series:
      - {series: 'replay_journal_dropped_total{job="journal"}', values: 0x4 3x20}
      - {series: 'replay_record_failures_total{job="journal"}', values: 0x25}
      - {series: 'replay_journal_dropped_total{job="recording"}', values: 0x25}
      - {series: 'replay_record_failures_total{job="recording"}', values: 0x4 1x20}
    alert_rule_test:
      - {alertname: ReplayCallsNotWritten, eval_time: 2m}
      - alertname: ReplayCallsNotWritten
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: journal}
            exp_annotations: &not_written
              summary: Calls are missing from the journal or the recording.
              description: The service's log gives the cause, such as a full or slow disk.
          - exp_labels: {severity: warning, job: recording}
            exp_annotations: *not_written

  - name: the service is down once no replica answers, or none is left
    interval: 30s
    input_series:
      - {series: 'up{job="replay-service", instance="a"}', values: 0x20 stale}
      - {series: 'up{job="replay-service", instance="b"}', values: 1x10 0x9 stale}
    alert_rule_test:
      - {alertname: ReplayDown, eval_time: 5m}
      - alertname: ReplayDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, job: replay-service}
            exp_annotations:
              summary: No replica of the service answers.
              description: The service's log says why it does not start.
      - alertname: ReplayDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: replay-service}
            exp_annotations:
              summary: No replica of the service answers.
              description: The service's log says why it does not start.

  - name: a file that stays unreadable fires, and one that was being copied does not
    interval: 1m
    input_series:
      - {series: 'replay_skipped_files{job="r", instance="a"}', values: 1x5 0x5 1x20}
    alert_rule_test:
      - {alertname: ReplayFilesSkipped, eval_time: 15m}
      - alertname: ReplayFilesSkipped
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: r}
            exp_annotations:
              summary: Some logs cannot be read, and are not served.
              description: The service's log names each file, and what is wrong with it.
