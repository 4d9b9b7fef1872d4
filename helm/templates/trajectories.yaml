{{- if .Values.trajectories.files }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "replay.name" . }}-trajectories
  labels: {{- include "replay.labels" . | nindent 4 }}
# Base64, so that YAML cannot touch a byte of a recording.
binaryData:
  {{- range $name, $content := .Values.trajectories.files }}
  {{ quote $name }}: {{ b64enc $content | quote }}
  {{- end }}
{{- end }}
