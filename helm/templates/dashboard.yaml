{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "replay.name" . }}-dashboard
  labels: {{- merge (include "replay.labels" . | fromYaml) .Values.dashboard.labels | toYaml | nindent 4 }}
data:
  replay-service.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
