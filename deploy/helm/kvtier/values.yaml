# docs/operating/kubernetes.md explains these values.

image:
  # Required: where you pushed the image that deploy/container/Containerfile builds.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Becomes kvtier.toml, so it takes any setting of kvtierd. A change restarts the daemons.
config:
  ram: 8GiB
  # ssd: 500GiB
  # remote: s3://bucket/prefix
  # tenants:
  #   "team-a": {weight: 2, ram_reserve: 2GiB, users: [2000]}

# A Secret whose keys become the daemon's environment variables, for the remote store's credentials.
credentialsSecret: ""

# Directories on each node. They are created if missing, and must be empty or kvtier's.
hostPaths:
  # The sockets. Engines mount this directory.
  runtime: /run/kvtier
  # The record of invalidations, which must outlive a reboot and the SSD tier's disks.
  state: /var/lib/kvtier
  # The SSD tier, with one directory for each disk. [] turns the tier off.
  ssd: [/var/cache/kvtier]

# The pod's memory request and limit are config.ram, 0.2% for its page tables, and this.
memoryOverhead: 4GiB
# CPU and ephemeral storage. A CPU limit would pause the copy threads in the middle of a restore.
resources:
  requests:
    cpu: 2

# The daemon's user, and the group that an engine needs to open its sockets.
user: 9477
group: 9477
# RuntimeDefault usually forbids io_uring and NUMA placement. The daemon then does without them.
seccompProfile:
  type: RuntimeDefault

# The class of NVIDIA's container runtime, usually "nvidia", unless that is the nodes' default.
runtimeClassName: ""
# The GPUs that NVIDIA's runtime shows the daemon: "all", a list of UUIDs, or "void" for none.
visibleGpus: all

# The pod's port for /metrics and the probes.
metricsPort: 9477
# Needs the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 30s
  # What your Prometheus selects its PodMonitors by.
  labels: {}

# How long a start may take to read the SSD tier's index before the kubelet restarts the daemon.
startupSeconds: 600
# How many nodes, or what share of them, an upgrade takes at a time.
maxUnavailable: 1

nodeSelector: {}
affinity: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
priorityClassName: ""
podLabels: {}
podAnnotations: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# An example engine, on the same nodes as the daemons.
vllm:
  enabled: false
  # Required: the image, with its tag, that deploy/container/vllm.Containerfile builds.
  image: ""
  model: Qwen/Qwen3-0.6B
  replicas: 1
  gpus: 1
  # The user that vLLM's image provides.
  user: 2000
  # The connector's settings, such as tenant.
  connector: {}
  extraArgs: []
  extraEnv: []
