apiVersion: 1
providers:
  - name: replay-service
    type: file
    options:
      path: /etc/grafana/dashboards
