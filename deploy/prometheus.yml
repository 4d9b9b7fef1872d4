global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: replay-service
    static_configs:
      - targets: ["replay:9100"]
