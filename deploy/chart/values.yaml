# Required. No image is published: build deploy/Dockerfile, and push it to a registry of your own.
image: ""
imagePullPolicy: IfNotPresent
# Names of Secrets.
imagePullSecrets: []

# Empty means `headrace`, or `default-scheduler` for a shadow.
schedulerNames: []
# Only watch another scheduler, from one pod whose account can write nothing.
shadow: false
# If false, the binder is not allowed to evict, and nothing is reclaimed or preempted.
evictions: true
logFormat: json
# Further options of `headrace run`, such as --policy=value.
extraArgs: []
# What the pods listen on. Use "::" on an IPv6 cluster.
listenAddress: 0.0.0.0

kafka:
  # HOST:PORT of each broker. With none, one pod runs every role and keeps the log on a volume.
  brokers: []
  prefix: headrace
  # A Secret with the key kafka.properties. All its keys are files in /etc/headrace/kafka.
  configSecret: ""
  # Secrets to use instead for informer, processor, allocator, binder, dashboard or trim.
  configSecretOf: {}
  # The order is the partition number, so only ever append.
  pools: []

# The volume of the SQLite log. 20Gi holds a year of 100,000 pods a day. Kubernetes does not let an
# upgrade change these.
storage:
  size: 20Gi
  # Empty means the cluster's default.
  className: ""

# The pod of a shadow, or of a scheduler without Kafka.
single:
  resources:
    requests: {cpu: "1", memory: 2Gi}

# With Kafka, each role is a Deployment.
roles:
  informer:
    replicas: 2
    resources:
      requests: {cpu: 500m, memory: 512Mi}
  processor:
    replicas: 2
    resources:
      requests: {cpu: 500m, memory: 1Gi}
  allocator:
    replicas: 2
    resources:
      requests: {cpu: "1", memory: 1Gi}
  binder:
    replicas: 2
    resources:
      requests: {cpu: 500m, memory: 1Gi}

# For every pod.
priorityClassName: ""
nodeSelector: {}
tolerations: []
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}

# Those that are there already, such as KAI-Scheduler's, are left alone. Uninstalling keeps them.
crds: true
priorityClasses: true

# Each gives the binder more rights. Whole cards, time-slicing and static MIG or MPS need none.
gpuSharing:
  hami: false
  tke: false
  nos: false
  # nos with MPS. The ConfigMap's namespace must exist.
  nosMps: false
  mpsConfigMap: nebuly-nvidia/nos-device-plugin-configs
  fractions: false
  # The chart makes it. Users must not be able to create pods there.
  reservationNamespace: headrace-reservations
  # The text of a --mig-profiles file. Give it with --set-file.
  migProfiles: ""

# A share of the API server that other clients cannot crowd out.
flowControl:
  enabled: true
  shares: 40

metrics:
  port: 9090
  # These two need the Prometheus Operator.
  podMonitor: false
  prometheusRule: false
  # For both, so that your Prometheus selects them.
  labels: {}

webhook:
  enabled: false
  replicas: 2
  runtimeClass: ""
  cdi: false
  certificate:
    # generated: made at install for ten years, and kept across upgrades.
    # certManager: issued and renewed by cert-manager.
    # secret: yours, in secretName, signed by the PEM authority in caBundle.
    source: generated
    secretName: ""
    caBundle: ""
  resources:
    requests: {cpu: 50m, memory: 128Mi}

dashboard:
  enabled: false
  # Required: a Secret with the key `token`, of at least 16 characters. It is the password.
  tokenSecret: ""
  # To show only this one of kafka.pools. Empty means all.
  pool: ""
  resources:
    requests: {cpu: 100m, memory: 1Gi}

# Serves `kubectl headrace`, as an extension of the API server. While such an extension is down,
# Kubernetes cannot finish deleting namespaces.
reports:
  enabled: false
  # With Kafka. On SQLite it runs in the scheduler's pod.
  replicas: 2
  # As the webhook's.
  certificate:
    source: generated
    secretName: ""
    caBundle: ""
  resources:
    requests: {cpu: 100m, memory: 1Gi}

# Archive and trim the log on a schedule.
trim:
  enabled: false
  schedule: 17 3 * * *
  keep: 30d
  # Required: a PersistentVolumeClaim for the archive.
  archiveClaim: ""
  resources:
    requests: {cpu: 200m, memory: 1Gi}
