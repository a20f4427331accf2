# docs/operations.md says what to do about each.
groups:
  - name: headrace
    rules:
      - alert: HeadraceIsGone
        expr: absent(headrace_log_reachable)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Headrace process is being scraped.
      - alert: HeadraceRoleIsVacant
        # The second half finds a role whose processes have all gone, and their series with them.
        expr: >-
          max by (namespace, role, pool) (headrace_active) == 0
          or (max by (namespace, role, pool) (max_over_time(headrace_active[1d]))
          unless max by (namespace, role, pool) (headrace_active))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Pool {{ $labels.pool }} has no active {{ $labels.role }}.
      - alert: HeadraceLogIsUnreachable
        expr: headrace_log_reachable == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach its log."
      - alert: HeadraceViewIsStale
        expr: headrace_view_current == 0 or time() - headrace_log_time_seconds > 180
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Pool {{ $labels.pool }} has no current view of the cluster.
      - alert: HeadraceSchedulingHasStopped
        expr: max by (namespace, pool, cause) (headrace_stalled) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Scheduling has stopped in pool {{ $labels.pool }}: {{ $labels.cause }}."
      - alert: HeadraceKindIsUnavailable
        expr: headrace_kind_unavailable == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} cannot be listed, so the pods that depend on it wait."
      - alert: HeadraceLogDiskIsFilling
        # By namespace, since a restart of the pod begins another series.
        expr: >-
          predict_linear(min by (namespace) (headrace_log_free_bytes)[1d:10m], 30 * 86400) < 0
          or min by (namespace) (headrace_log_free_bytes / headrace_log_used_bytes) < 1 / 4
        # The newest records are not compressed, so a new log's first hours are no guide.
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: The log's disk is 80% used, or will be full within 30 days.
      - alert: HeadraceLogDiskIsAlmostFull
        expr: >-
          predict_linear(min by (namespace) (headrace_log_free_bytes)[6h:10m], 3 * 86400) < 0
          or min by (namespace) (headrace_log_free_bytes) < 256 * 2^20
        for: 1h
        labels: {severity: critical}
        annotations:
          summary: The log's disk will be full within 3 days, and scheduling will then stop.
      - alert: HeadraceIsBehind
        expr: headrace_lag_records > 500
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} of pool {{ $labels.pool }} is behind the log.
      - alert: HeadraceCyclesAreSlow
        expr: rate(headrace_cycle_seconds_sum[5m]) > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The allocator of pool {{ $labels.pool }} does little but decide.
      - alert: HeadraceCommandsAreStuck
        expr: >-
          max by (namespace, pool) (headrace_open_commands) > 0
          unless sum by (namespace, pool) (rate(headrace_outcomes_total[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Pool {{ $labels.pool }} has open commands, and none is ending.
      - alert: HeadraceCommandsAreFailing
        expr: >-
          sum by (namespace, pool, outcome)
          (increase(headrace_outcomes_total{outcome=~"BindFailed|PartitionFailed"}[15m])) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.outcome }} keeps happening in pool {{ $labels.pool }}."
      - alert: HeadraceQueueIsShortOfItsQuota
        expr: >-
          headrace_queue_allocated{resource="gpu"} < 0.5 * headrace_queue_deserved
          and headrace_queue_request >= headrace_queue_deserved
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Queue {{ $labels.queue }} wants its whole quota, and has under half.
      - alert: HeadraceBudgetIsLow
        expr: headrace_queue_spent_gpu_hours >= 0.8 * (headrace_queue_budget_gpu_hours > 0)
        labels: {severity: warning}
        annotations:
          summary: Queue {{ $labels.queue }} has spent 80% of its GPU-hours, or more.
      - alert: HeadraceRecordsAreUnreadable
        expr: increase(headrace_unreadable_records_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: Something else is writing to the log of pool {{ $labels.pool }}.
