{{- $trajectories := include "replay.trajectories" . -}}
{{- include "replay.checkReplicas" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "replay.name" . }}
  labels: {{- include "replay.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 300 }}
  strategy:
    {{- if .Values.catalog.existingClaim }}
    type: Recreate # a catalog serves one pod at a time
    {{- else }}
    rollingUpdate:
      maxUnavailable: 0
    {{- end }}
  selector:
    matchLabels: {{- include "replay.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "replay.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- merge (dict "checksum/inputs" (include "replay.checksum" .)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # Else a Service named `replay` would set REPLAY_PORT=tcp://... in the pod.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.preStopSeconds (get .Values.settings "shutdown-grace") 5 }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- with .Values.trajectories.initContainer }}
      {{- $container := mergeOverwrite (dict "name" "trajectories" "securityContext" (deepCopy $.Values.securityContext)) . }}
      {{- $mounts := list (dict "name" "trajectories" "mountPath" "/trajectories") (dict "name" "tmp" "mountPath" "/tmp") }}
      initContainers:
        - {{- set $container "volumeMounts" (concat $mounts (.volumeMounts | default list)) | toYaml | nindent 10 }}
      {{- end }}
      containers:
        - name: replay-service
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | include "replay.text") | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          ports:
            - name: http
              containerPort: 9100
          env:
            {{- range $option, $value := .Values.settings }}
            - name: REPLAY_{{ $option | replace "-" "_" | upper }}
              {{- /* Kubernetes expands $(NAME) in a value, and reads $$ as $. */}}
              value: {{ include "replay.text" $value | replace "$" "$$" | quote }}
            {{- end }}
            - name: REPLAY_CATALOG
              value: {{ empty .Values.catalog.existingClaim | ternary "/tmp" "/catalog" }}/catalog
            {{- if $trajectories }}
            - name: REPLAY_PATHS
              value: /trajectories
            {{- end }}
            {{- if .Values.journal.existingClaim }}
            - name: REPLAY_JOURNAL
              value: /journal
            {{- end }}
            {{- with include "replay.secret" . }}
            - name: REPLAY_API_KEY
              valueFrom:
                secretKeyRef:
                  name: {{ quote . }}
                  key: {{ quote $.Values.apiKey.secretKey }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          # The port opens only once the recordings are loaded.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 }}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, since restarting a pod that is only busy would cut its streams.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ .Values.preStopSeconds | quote }}]
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - name: tmp
              mountPath: /tmp
            {{- if $trajectories }}
            - name: trajectories
              mountPath: /trajectories
              readOnly: true
              {{- with .Values.trajectories.subPath }}
              subPath: {{ quote . }}
              {{- end }}
            {{- end }}
            {{- if .Values.journal.existingClaim }}
            - name: journal
              mountPath: /journal
            {{- end }}
            {{- if .Values.catalog.existingClaim }}
            - name: catalog
              mountPath: /catalog
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: tmp
          {{- .Values.tmp | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- with $trajectories }}
        - name: trajectories
          {{ . }}
        {{- end }}
        {{- with .Values.journal.existingClaim }}
        - name: journal
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
        {{- with .Values.catalog.existingClaim }}
        - name: catalog
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
