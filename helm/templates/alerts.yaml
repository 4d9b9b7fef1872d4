{{- if .Values.prometheusRule.enabled }}
{{- /* The operator names a ServiceMonitor's job after its Service. */}}
{{- $release := printf "namespace=%q, job=%q" .Release.Namespace (include "replay.name" .) }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "replay.name" . }}
  labels: {{- merge (include "replay.labels" . | fromYaml) .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yml" | replace `job="replay-service"` `job=~".+"` | replace `job=~".+"` $release | fromYaml | toYaml | nindent 2 }}
{{- end }}
