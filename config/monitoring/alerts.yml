# The runbook in docs/operations.md has a row for each alert.
# Every exporter reports the whole service, so the rules take a maximum or minimum over exporters, not a sum.
# The service itself judges what is a taskworker_problem. Those rules only say how long one may last.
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
        expr: max by (job, subject) (taskworker_problem{kind="no_worker"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No worker is alive."

      - alert: TaskWorkerWorkerStopped
        expr: max by (job, subject) (taskworker_problem{kind="worker"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Worker {{ $labels.subject }} is frozen, or takes no messages."

      - alert: TaskWorkerRecurringStopped
        expr: max by (job, subject) (taskworker_problem{kind="housekeeper"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Worker {{ $labels.subject }} runs no recurring actions."

      - alert: TaskWorkerStepsOverdue
        expr: max by (job, subject) (taskworker_problem{kind="steps"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Steps that are due do not run."

      - alert: TaskWorkerNoUsableSchedd
        expr: max by (job, subject) (taskworker_problem{kind="no_schedd"}) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "No schedd takes new DAGs."

      - alert: TaskWorkerScheddUnreachable
        expr: max by (job, subject) (taskworker_problem{kind="schedd_unreachable"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Schedd {{ $labels.subject }} does not answer, or is not listed."

      - alert: TaskWorkerScheddFailing
        expr: max by (job, subject) (taskworker_problem{kind="schedd_failing"}) == 1
        for: 4m
        labels: {severity: warning}
        annotations:
          summary: "Schedd {{ $labels.subject }} rests after failed submissions, or says that it is unhealthy."

      - alert: TaskWorkerCollectorSilent
        expr: max by (job, subject) (taskworker_problem{kind="collector"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The collector does not list the schedds."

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
        expr: max by (job, subject) (taskworker_problem{kind="no_replica"}) == 1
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
        expr: max by (job, subject) (taskworker_problem{kind="storage_low"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Free space is low ({{ $labels.subject }}). New work will soon be refused."

      - alert: TaskWorkerStorageFull
        expr: max by (job, subject) (taskworker_problem{kind="storage_full"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No space is left ({{ $labels.subject }}). New work is refused."

      - alert: TaskWorkerActionHangs
        expr: max by (job, subject) (taskworker_problem{kind="recurring"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The recurring action {{ $labels.subject }} hangs or crashes."

      - alert: TaskWorkerTasksStalled
        expr: max by (job, subject) (taskworker_problem{kind="stalled"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Tasks are held up by a fault of this service."

      - alert: TaskWorkerTasksHeldUp
        expr: max by (job, subject) (taskworker_problem{kind="held_up"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Tasks are waiting ({{ $labels.subject }})."

      - alert: TaskWorkerDeliveriesLate
        expr: max by (job, subject) (taskworker_problem{kind="deliveries"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Files have waited over a day for their delivery."

      - alert: TaskWorkerUnreadableRecords
        expr: max by (job, subject) (taskworker_problem{kind="unreadable"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Stored data cannot be read. Such a task neither moves on nor can be killed."

      - alert: TaskWorkerUnknownDags
        expr: max by (job, subject) (taskworker_problem{kind="unknown_dags"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Schedd {{ $labels.subject }} runs DAGs of tasks that Redis does not know."
