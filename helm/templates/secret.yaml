{{- if .Values.apiKey.value }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "replay.name" . }}
  labels: {{- include "replay.labels" . | nindent 4 }}
data:
  {{ quote .Values.apiKey.secretKey }}: {{ .Values.apiKey.value | b64enc | quote }}
{{- end }}
