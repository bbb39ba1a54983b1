# Sets each value that passes through to an object, with text that is easy to mangle.
image: {repository: "localhost:5000/kvtier", tag: "1.10", pullPolicy: Always}
imagePullSecrets: [{name: "123"}]
credentialsSecret: "1e3"
hostPaths:
  runtime: /run/kv tier
  state: /var/lib/kvtier/
  ssd: [/mnt/nvme0/kvtier, "/mnt/it's #1/$$(HOME)"]
resources: {requests: {cpu: 500m}, limits: {cpu: 8, ephemeral-storage: 1Gi}}
user: 1000000
group: 2000000
seccompProfile: {type: Localhost, localhostProfile: profiles/io-uring.json}
runtimeClassName: nvidia
visibleGpus: "0"
metricsPort: 19477
podMonitor: {enabled: true, interval: 1m30s, labels: {release: "true"}}
startupSeconds: 1
maxUnavailable: 10%
nodeSelector: {nvidia.com/gpu.present: "true"}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: In, values: ["007"]}]}]
tolerations: [{operator: Exists}]
priorityClassName: system-node-critical
podLabels: {team: "no"}
podAnnotations: {note: "a: b\n---\n{{ .Release.Name }}"}
extraEnv: [{name: AWS_REGION, value: eu-west-1}]
extraVolumes: [{name: ca, configMap: {name: ca}}]
extraVolumeMounts: [{name: ca, mountPath: /etc/ca}]
vllm:
  replicas: 2
  gpus: 2
  user: 3000000
  connector: {tenant: "a \"b\"", tokens_per_segment: 1024}
  extraArgs: [--max-model-len, 1048576, --gpu-memory-utilization, 0.8]
  extraEnv: [{name: HF_TOKEN, valueFrom: {secretKeyRef: {name: hf, key: token}}}]
