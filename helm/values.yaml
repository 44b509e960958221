# docs/deploying.md explains these. Kafka and ClickHouse are yours to provide.

image:
  repository: rotwatch # none is published: build the Dockerfile, and push it to your registry
  tag: "" # default: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []
fullnameOverride: ""

# Any setting in config/default.toml, for every role. It goes into a ConfigMap, so keep secrets out.
# Running pods reload `model`, `policy` and `trigger`. A change to the rest rolls them.
config:
  kafka:
    brokers: kafka:9092
  clickhouse:
    url: http://clickhouse:8123
  log:
    format: json

# A Secret of yours with the keys `read`, `ingest` and, to allow forgetting over HTTP, `admin`.
# With "", set config.http.allow_unauthenticated.
tokenSecret: rotwatch-tokens

# Settings whose values are in Secrets of yours.
secrets: {}
#   clickhouse.password: {name: clickhouse, key: password}
#   kafka.properties.sasl.password: {name: kafka-user, key: password}

# The keys from here to `securityContext` apply to every pod. A role may repeat any of them: its
# `env`, `volumes` and `volumeMounts` are added, and the others replace these.
env: []
#   - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://collector:4318"}
volumes: []
volumeMounts: []
podAnnotations: {}
podLabels: {}
serviceAccountName: ""
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: [] # default: each role's pods prefer different nodes
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

api:
  enabled: true
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}

# Only for OpenTelemetry data that comes through Kafka.
normalize:
  enabled: false
  replicas: 1
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}

score:
  enabled: true
  replicas: 2 # times kafka.workers, at most the events topic's partitions
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 4Gi}

history:
  enabled: true
  replicas: 1
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}

# One `rotwatch trigger`, with a volume on which it remembers its calls.
trigger:
  enabled: false
  args: [] # such as [--webhook, "http://agents/rotwatch"]
  storage:
    size: 1Gi
    className: ""
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}

service:
  type: ClusterIP
  port: 7411
  annotations: {}

# One for each role but `trigger`.
disruptionBudget:
  enabled: true
  maxUnavailable: 1

# These two need the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s

alerts:
  enabled: false
  labels: {}
  lagRecords: 100000
  latencySeconds: 5
  silenceSeconds: 900
  silenceBy: [team] # from metrics.labels; not version or model, whose old values fall silent by design
  agents:
    by: [team] # from metrics.labels; each combination is judged by itself
    unhealthyShare: 0.25 # of live sessions, degraded or critical
    leastSessions: 5 # fewer are too few for a share
    overflows: 3 # in 15 minutes
    usdPerHour: 100

# dashboards/rotwatch.json, in a ConfigMap for Grafana's sidecar to find by these labels.
grafana:
  enabled: false
  labels: {grafana_dashboard: "1"}

# Scales the scorers on their consumer group's lag. Needs KEDA.
keda:
  enabled: false
  minReplicas: 2
  maxReplicas: 12
  lagThreshold: 20000 # records for each replica
  scaleDownSeconds: 900 # long, because each change moves partitions, and those restore their state
  metadata: {} # more for KEDA's Kafka scaler, such as {tls: enable, sasl: scram_sha512}
  authenticationRef: {} # such as {name: kafka-credentials}
