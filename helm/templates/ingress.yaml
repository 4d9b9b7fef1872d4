{{- if .Values.ingress.enabled }}
{{- /* By default nginx refuses a history over 1 MB, and gives up on a reply that is silent for 60 s. */}}
{{- $annotations := dict
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-body-size" (get .Values.settings "max-body-bytes" | toJson)
  "nginx.ingress.kubernetes.io/proxy-read-timeout" "3600"
}}
{{- $host := required "ingress.host is needed" .Values.ingress.host }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "replay.name" . }}
  labels: {{- include "replay.labels" . | nindent 4 }}
  annotations: {{- mergeOverwrite $annotations .Values.ingress.annotations | toYaml | nindent 4 }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - hosts: [{{ quote $host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "replay.name" . }}
                port:
                  name: http
{{- end }}
