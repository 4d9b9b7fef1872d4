fullnameOverride: ""

# No image is published: build the Dockerfile, and push it where your cluster can pull it.
image:
  repository: replay-service
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# More than one, or autoscaling, needs settings.deals (or REPLAY_DEALS in extraEnv), or settings.on-repeat: last.
replicaCount: 1

# Options of `replay-service serve`, by their names without the leading dashes. For example:
#   inter-token-time: 20
#   task: ["django__*"]
settings:
  workers: 1
  watch: true
  log-format: json
  shutdown-grace: 30 # the termination grace follows this; make it longer than your longest reply
  max-body-bytes: 67108864 # the Ingress's limit follows this
extraEnv: []

# Set existingSecret or value. With neither, whoever reaches the Service can read the recordings.
apiKey:
  existingSecret: ""
  secretKey: api-key
  value: ""

# Set one of existingClaim, existingConfigMap, files and initContainer. With none, the bundled demo is served.
trajectories:
  existingClaim: "" # replicas on several nodes need ReadOnlyMany or ReadWriteMany
  subPath: "" # a folder in the claim
  existingConfigMap: ""
  files: {} # name: content, up to 1 MiB in all
  initContainer: {} # image, command, env, ...; it fills /trajectories. With restartPolicy: Always it is a sidecar
  # Change this to replace the pods, which runs the init container again.
  revision: ""

# With a claim, attempts keep their numbers when the pod is replaced. It serves one replica.
catalog:
  existingClaim: ""

journal:
  existingClaim: "" # all replicas may share it

# How long loading the recordings may take before the pod is restarted.
startupSeconds: 600
# The pause before SIGTERM, in which the cluster stops sending new connections to the pod.
preStopSeconds: 5

# For one worker. There is no CPU limit, since throttling makes tokens late.
resources:
  requests:
    cpu: "1"
    memory: 512Mi
  limits:
    memory: 2Gi

# The volume for /tmp. Without a claim of its own the catalog is there, so it needs disk of about the recordings' size.
tmp: {} # an emptyDir by default
extraVolumes: []
extraVolumeMounts: []

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}

service:
  type: ClusterIP
  port: 9100
  annotations: {}

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  targetCPUUtilizationPercentage: 50 # a busy event loop is late before it is full

podDisruptionBudget:
  enabled: false
  maxUnavailable: 1

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {} # added to, or replacing, the chart's own for ingress-nginx

# These two need the Prometheus Operator. Give them the labels that your Prometheus selects.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar. One dashboard shows all releases.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
