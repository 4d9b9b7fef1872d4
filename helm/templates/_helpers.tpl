{{/* Short enough to take a suffix within 63 characters. */}}
{{- define "replay.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{- define "replay.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "replay.labels" -}}
{{ include "replay.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The Secret that holds the API key, or nothing. */}}
{{- define "replay.secret" -}}
{{- if and .Values.apiKey.existingSecret .Values.apiKey.value -}}
{{- fail "set only one of apiKey.existingSecret and apiKey.value" -}}
{{- else if .Values.apiKey.value -}}
{{- include "replay.name" . -}}
{{- else -}}
{{- .Values.apiKey.existingSecret -}}
{{- end -}}
{{- end }}

{{/* The source of the volume at /trajectories, or nothing. */}}
{{- define "replay.trajectories" -}}
{{- $from := .Values.trajectories -}}
{{- if gt (list $from.existingClaim $from.existingConfigMap $from.files $from.initContainer | compact | len) 1 -}}
{{- fail "set only one of trajectories.existingClaim, existingConfigMap, files and initContainer" -}}
{{- else if $from.existingClaim -}}
persistentVolumeClaim: {claimName: {{ $from.existingClaim | quote }}, readOnly: true}
{{- else if or $from.existingConfigMap $from.files -}}
configMap: {name: {{ $from.existingConfigMap | default (printf "%s-trajectories" (include "replay.name" .)) | quote }}}
{{- else if $from.initContainer -}}
emptyDir: {}
{{- end -}}
{{- end }}

{{/* Replicas that each deal by themselves would serve some attempts twice and others never. */}}
{{- define "replay.checkReplicas" -}}
{{- if or .Values.autoscaling.enabled (gt (int .Values.replicaCount) 1) -}}
{{- $isExact := or .Values.settings.deals (eq (toString (get .Values.settings "on-repeat")) "last") -}}
{{- range .Values.extraEnv -}}
{{- $isExact = or $isExact (eq .name "REPLAY_DEALS") -}}
{{- end -}}
{{- if not $isExact -}}
{{- fail "several replicas need settings.deals=redis://HOST:6379/0 to share their deal, or settings.on-repeat=last" -}}
{{- else if .Values.catalog.existingClaim -}}
{{- fail "catalog.existingClaim serves only one replica" -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* What the service reads only at its start, and the pod's spec does not show. */}}
{{- define "replay.checksum" -}}
{{- $inputs := list (toString .Values.trajectories.revision) .Values.apiKey.value -}}
{{- if not .Values.settings.watch -}}
{{- $inputs = append $inputs .Values.trajectories.files -}}
{{- with .Values.trajectories.existingConfigMap -}}
{{- $inputs = append $inputs (pick (lookup "v1" "ConfigMap" $.Release.Namespace .) "data" "binaryData") -}}
{{- end -}}
{{- end -}}
{{- with .Values.apiKey.existingSecret -}}
{{- $inputs = append $inputs (lookup "v1" "Secret" $.Release.Namespace . | dig "metadata" "resourceVersion" "") -}}
{{- end -}}
{{- toJson $inputs | sha256sum -}}
{{- end }}

{{/* A value as text. toJson keeps a large number from turning into 6.7e+07. */}}
{{- define "replay.text" -}}
{{- if kindIs "slice" . }}{{ join " " . }}{{ else if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end -}}
{{- end }}
