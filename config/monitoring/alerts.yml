# The runbook in docs/operations.md has a row for each alert.
# Every exporter reports the whole service, so the rules take a maximum or minimum over exporters, not a sum.
# Give each service its own Prometheus job.
groups:
  - name: taskworker
    rules:
      - alert: TaskWorkerMetricsMissing
        expr: absent(up{job="taskworker"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No exporter answers, so no other alert can fire."

      - alert: TaskWorkerRedisDown
        expr: max by (job) (taskworker_redis_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Redis does not answer. No task is taken in or moves on."

      - alert: TaskWorkerNoWorkers
        expr: max by (job) (taskworker_workers) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No worker is alive."

      - alert: TaskWorkerStepsOverdue
        expr: max by (job) (taskworker_overdue_step_seconds) > 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Overdue steps are not being published again."

      - alert: TaskWorkerNoUsableSchedd
        expr: |
          sum by (job) (
            taskworker_schedd_listed * taskworker_schedd_reachable
              * (1 - taskworker_schedd_drained) * (1 - taskworker_schedd_resting)
          ) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Every schedd is unlisted, unreachable, drained or resting."

      - alert: TaskWorkerScheddUnreachable
        expr: max by (job, schedd) (taskworker_schedd_reachable) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Schedd {{ $labels.schedd }} does not answer."

      - alert: TaskWorkerScheddFailing
        expr: |
          max by (job, schedd) (increase(taskworker_schedd_submissions_total{result="failure"}[30m])) > 3
          and max by (job, schedd) (taskworker_schedd_resting) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Submissions to schedd {{ $labels.schedd }} keep failing."

      - alert: TaskWorkerCollectorSilent
        expr: min by (job) (taskworker_collector_age_seconds) > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The list of schedds is {{ $value | humanizeDuration }} old."

      - alert: TaskWorkerTasksWaiting
        expr: max by (job, waiting_for) (taskworker_oldest_waiting_task_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A task has waited {{ $value | humanizeDuration }} ({{ $labels.waiting_for }})."

      - alert: TaskWorkerBacklog
        expr: max by (job) (taskworker_queued_messages) > 500
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} messages wait for a worker."

      - alert: TaskWorkerStepsFailing
        expr: max by (job, action) (increase(taskworker_steps_total{outcome="failed"}[30m])) > 3
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.action }} is failing tasks."

      - alert: TaskWorkerStepsRetrying
        expr: |
          max by (job, action) (increase(taskworker_steps_total{outcome="retry"}[15m]))
            > max by (job, action) (increase(taskworker_steps_total{outcome="done"}[15m])) + 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.action }} is retried more often than it succeeds."

      - alert: TaskWorkerOutboxBacklog
        expr: max by (job) (taskworker_outbox_tasks) > 50
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Changes to {{ $value }} tasks have not been reported to crabserver."

      - alert: TaskWorkerListenerBehind
        expr: max by (job, listener) (taskworker_undelivered_events) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Listener {{ $labels.listener }} has yet to deal with {{ $value }} events."

      - alert: TaskWorkerNoReplica
        expr: max by (job) (taskworker_redis_replicas) < max by (job) (taskworker_redis_replicas_wanted)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Redis's master has no replica."

      - alert: TaskWorkerRedisNotDurable
        expr: min by (job) (taskworker_redis_durable) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Redis is set up so that it can lose tasks."

      - alert: TaskWorkerStorageLow
        expr: max by (job, store) (taskworker_storage_low) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Free space is low ({{ $labels.store }}). New work will soon be refused."

      - alert: TaskWorkerStorageFull
        expr: max by (job, store) (taskworker_storage_full) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No space is left ({{ $labels.store }}). New work is refused."

      - alert: TaskWorkerActionHangs
        expr: max by (job, action) (taskworker_hung_runs) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The recurring action {{ $labels.action }} hangs."

      - alert: TaskWorkerTasksStalled
        expr: max by (job) (taskworker_waiting_tasks{waiting_for="fault"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} tasks are held up by a fault of this service."

      # Leaves out tasks that wait for a retry or a delivery. A busy service always has some, so they have rules of their own.
      - alert: TaskWorkerTasksHeldUp
        expr: max by (job, waiting_for) (taskworker_waiting_tasks{waiting_for=~"kill|release|results|schedd"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} tasks are waiting ({{ $labels.waiting_for }})."

      - alert: TaskWorkerDeliveriesLate
        expr: max by (job) (taskworker_oldest_undelivered_seconds) > 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Files have waited {{ $value | humanizeDuration }} for their delivery."

      - alert: TaskWorkerUnreadableRecords
        expr: max by (job) (taskworker_unreadable_tasks) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} tasks cannot be read. They neither move on nor can be killed."

      - alert: TaskWorkerUnknownDags
        expr: max by (job, schedd) (taskworker_unknown_dags) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Schedd {{ $labels.schedd }} runs {{ $value }} DAGs of tasks that Redis does not know."
