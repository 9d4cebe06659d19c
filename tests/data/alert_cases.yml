# For `promtool test rules`. Two exporters report a service, as they may in production.
rule_files: [../../config/monitoring/alerts.yml]
tests:
  - name: a busy service with one schedd drained is quiet
    interval: 1m
    input_series:
      - series: 'up{job="taskworker"}'
        values: 1+0x40
      - series: 'taskworker_redis_up{job="taskworker"}'
        values: 1+0x40
      - series: 'taskworker_oldest_waiting_task_seconds{job="taskworker",waiting_for="schedd"}'
        values: 600+0x40
      - series: 'taskworker_queued_messages{job="taskworker",instance="a"}'
        values: 300+0x40
      - series: 'taskworker_queued_messages{job="taskworker",instance="b"}'
        values: 300+0x40
      - series: 'taskworker_outbox_tasks{job="taskworker"}'
        values: 5+0x40
      - series: 'taskworker_undelivered_events{job="taskworker",listener="webhook"}'
        values: 3+0x19 0 3+0x19
      - series: 'taskworker_steps_total{job="taskworker",action="Splitter",outcome="done"}'
        values: 0+20x40
      - series: 'taskworker_steps_total{job="taskworker",action="Splitter",outcome="retry"}'
        values: 0+2x40
      - series: 'taskworker_steps_total{job="taskworker",action="Splitter",outcome="failed"}'
        values: 50+0x40
      - series: 'taskworker_problem{job="taskworker",kind="no_worker",subject=""}'
        values: 0+0x40
      - series: 'taskworker_problem{job="taskworker",kind="no_schedd",subject=""}'
        values: 0+0x40
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples: []

  - name: the exporter is down
    interval: 1m
    input_series:
      - series: 'up{job="taskworker"}'
        values: 0+0x40
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="TaskWorkerMetricsMissing"}', value: 1}

  - name: Redis is down
    interval: 1m
    input_series:
      - series: 'up{job="taskworker"}'
        values: 1+0x40
      - series: 'taskworker_redis_up{job="taskworker",instance="a"}'
        values: 0+0x40
      - series: 'taskworker_redis_up{job="taskworker",instance="b"}'
        values: 0+0x40
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="TaskWorkerRedisDown"}', value: 1}

  - name: the workers are down
    interval: 1m
    input_series:
      - series: 'up{job="taskworker"}'
        values: 1+0x40
      - series: 'taskworker_oldest_waiting_task_seconds{job="taskworker",waiting_for="submission"}'
        values: 3000+60x40
      - series: 'taskworker_queued_messages{job="taskworker"}'
        values: 0+30x40
      - series: 'taskworker_outbox_tasks{job="taskworker"}'
        values: 80+0x40
      - series: 'taskworker_problem{job="taskworker",kind="no_worker",subject=""}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="steps",subject=""}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="collector",subject=""}'
        values: 1+0x40
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="TaskWorkerNoWorkers"}', value: 1}
          - {labels: '{alertname="TaskWorkerStepsOverdue"}', value: 1}
          - {labels: '{alertname="TaskWorkerCollectorSilent"}', value: 1}
          - {labels: '{alertname="TaskWorkerTasksWaiting"}', value: 1}
          - {labels: '{alertname="TaskWorkerBacklog"}', value: 1}
          - {labels: '{alertname="TaskWorkerOutboxBacklog"}', value: 1}

  - name: one worker is frozen, and another runs no recurring actions
    interval: 1m
    input_series:
      - series: 'up{job="taskworker"}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="worker",subject="host:1",instance="a"}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="worker",subject="host:1",instance="b"}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="housekeeper",subject="host:2"}'
        values: 1+0x40
    alert_rule_test:
      - alertname: TaskWorkerWorkerStopped
        eval_time: 1m
        exp_alerts:
          - exp_labels: {job: taskworker, subject: "host:1", severity: critical}
            exp_annotations: {summary: "Worker host:1 is frozen, or takes no messages."}
      - alertname: TaskWorkerRecurringStopped
        eval_time: 1m
        exp_alerts:
          - exp_labels: {job: taskworker, subject: "host:2", severity: critical}
            exp_annotations: {summary: "Worker host:2 runs no recurring actions."}

  - name: one schedd is unreachable and the other refuses DAGs
    interval: 1m
    input_series:
      - series: 'up{job="taskworker"}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="no_schedd",subject=""}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="schedd_unreachable",subject="one"}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="schedd_failing",subject="two"}'
        values: 1+0x40
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="TaskWorkerNoUsableSchedd"}', value: 1}
          - {labels: '{alertname="TaskWorkerScheddUnreachable"}', value: 1}
          - {labels: '{alertname="TaskWorkerScheddFailing"}', value: 1}

  - name: an action fails
    interval: 1m
    input_series:
      - series: 'up{job="taskworker"}'
        values: 1+0x40
      - series: 'taskworker_steps_total{job="taskworker",action="Splitter",outcome="done"}'
        values: 9+0x40
      - series: 'taskworker_steps_total{job="taskworker",action="Splitter",outcome="retry"}'
        values: 0+4x40
      - series: 'taskworker_steps_total{job="taskworker",action="Splitter",outcome="failed"}'
        values: 0+1x40
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="TaskWorkerStepsFailing"}', value: 1}
          - {labels: '{alertname="TaskWorkerStepsRetrying"}', value: 1}

  - name: one of two listeners keeps failing
    interval: 1m
    input_series:
      - series: 'up{job="taskworker"}'
        values: 1+0x40
      - series: 'taskworker_undelivered_events{job="taskworker",listener="webhook",instance="a"}'
        values: 2+0x40
      - series: 'taskworker_undelivered_events{job="taskworker",listener="webhook",instance="b"}'
        values: 2+0x40
      - series: 'taskworker_undelivered_events{job="taskworker",listener="ledger",instance="a"}'
        values: 0+0x40
    alert_rule_test:
      - alertname: TaskWorkerListenerBehind
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: taskworker, listener: webhook, severity: warning}
            exp_annotations: {summary: "Listener webhook has yet to deal with 2 events."}

  - name: passing waits, a single Redis and room to spare are quiet
    interval: 1m
    input_series:
      - series: 'up{job="taskworker"}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="storage_low",subject="redis"}'
        values: 1+0x9 stale 1+0x9 stale 1+0x9 stale 1+0x7
      - series: 'taskworker_problem{job="taskworker",kind="held_up",subject="kill"}'
        values: 1+0x19 stale 1+0x19
      - series: 'taskworker_problem{job="taskworker",kind="no_replica",subject=""}'
        values: 0+0x40
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples: []

  - name: the replica is lost, the store is full and an action hangs
    interval: 1m
    input_series:
      - series: 'up{job="taskworker"}'
        values: 1+0x40
      - series: 'taskworker_redis_durable{job="taskworker"}'
        values: 0+0x40
      - series: 'taskworker_problem{job="taskworker",kind="no_replica",subject=""}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="storage_low",subject="redis"}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="storage_full",subject="artifacts"}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="recurring",subject="Expire"}'
        values: 1+0x40
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="TaskWorkerNoReplica"}', value: 1}
          - {labels: '{alertname="TaskWorkerRedisNotDurable"}', value: 1}
          - {labels: '{alertname="TaskWorkerStorageLow"}', value: 1}
          - {labels: '{alertname="TaskWorkerStorageFull"}', value: 1}
          - {labels: '{alertname="TaskWorkerActionHangs"}', value: 1}
    alert_rule_test:
      - alertname: TaskWorkerActionHangs
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: taskworker, subject: Expire, severity: critical}
            exp_annotations: {summary: "The recurring action Expire hangs or crashes."}

  - name: tasks are held up, damaged or unknown
    interval: 1m
    input_series:
      - series: 'up{job="taskworker"}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="stalled",subject="fault"}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="held_up",subject="kill"}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="held_up",subject="release"}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="held_up",subject="schedd"}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="held_up",subject="results"}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="deliveries",subject=""}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="unreadable",subject=""}'
        values: 1+0x40
      - series: 'taskworker_problem{job="taskworker",kind="unknown_dags",subject="one"}'
        values: 1+0x40
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="TaskWorkerTasksStalled"}', value: 1}
          - {labels: '{alertname="TaskWorkerTasksHeldUp"}', value: 4}
          - {labels: '{alertname="TaskWorkerDeliveriesLate"}', value: 1}
          - {labels: '{alertname="TaskWorkerUnreadableRecords"}', value: 1}
          - {labels: '{alertname="TaskWorkerUnknownDags"}', value: 1}
