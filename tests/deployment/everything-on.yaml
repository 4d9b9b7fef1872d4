# Every option of the chart. Those that exclude each other are varied by the test.
fullnameOverride: replay
image: {repository: team/replay-service, tag: "1", pullPolicy: Always}
imagePullSecrets: [{name: pull}]
replicaCount: 3
settings: {workers: 2, inter-token-time: 12.5, cache-bytes: 268435456, fault: [429=0.1, cut=0.1], shutdown-grace: 120}
extraEnv:
  - {name: REPLAY_UPSTREAM_API_KEY, valueFrom: {secretKeyRef: {name: upstream, key: key}}}
  - {name: REPLAY_DEALS, valueFrom: {secretKeyRef: {name: valkey, key: url}}}
apiKey: {value: test-key}
trajectories: {existingClaim: logs, subPath: nightly, revision: 2}
catalog: {existingClaim: ""}
journal: {existingClaim: journal}
startupSeconds: 1200
preStopSeconds: 10
resources: {requests: {cpu: 2}}
tmp: {emptyDir: {sizeLimit: 10Gi}}
extraVolumes: [{name: tokenizer, configMap: {name: tokenizer}}]
extraVolumeMounts: [{name: tokenizer, mountPath: /tokenizer}]
podSecurityContext: {runAsUser: 2000}
securityContext: {runAsGroup: 2000}
podAnnotations: {team: evals}
podLabels: {team: evals}
nodeSelector: {pool: mocks}
tolerations: [{key: mocks, operator: Exists}]
affinity:
  podAntiAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {team: evals}}}
service: {type: LoadBalancer, port: 80, annotations: {team: evals}}
autoscaling: {enabled: true}
podDisruptionBudget: {enabled: true, maxUnavailable: 25%}
ingress: {enabled: true, className: nginx, host: replay.test, tlsSecret: tls, annotations: {team: evals}}
serviceMonitor: {enabled: true, labels: {release: prometheus}}
prometheusRule: {enabled: true, labels: {release: prometheus}}
dashboard: {enabled: true}
