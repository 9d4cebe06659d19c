# What to add to Prometheus's configuration. Every exporter reports the whole service, so one is enough.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: taskworker
    scrape_interval: 30s
    static_configs:
      - targets: ["127.0.0.1:9808"]
