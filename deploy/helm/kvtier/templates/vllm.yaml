{{- if .Values.vllm.enabled }}
{{- $vllm := .Values.vllm }}
{{- $selector := include "kvtier.selector" (list . "vllm") | fromYaml }}
{{- $transfer := dict "kv_connector" "KvtierConnector" "kv_connector_module_path" "kvtier.vllm" "kv_role" "kv_both" "kv_load_failure_policy" "recompute" "kv_connector_extra_config" $vllm.connector -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ print (include "kvtier.name" .) "-vllm" | toJson }}
  namespace: {{ toJson .Release.Namespace }}
  labels: {{ toJson $selector }}
spec:
  replicas: {{ int $vllm.replicas }}
  selector:
    matchLabels: {{ toJson $selector }}
  strategy:
    # A surge would wait for ever on a cluster with no spare GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {{ toJson $selector }}
    spec:
      {{- include "kvtier.pod" . | nindent 6 }}
      securityContext:
        # Root could open the daemon's admin socket.
        runAsNonRoot: true
        runAsUser: {{ int $vllm.user }}
        runAsGroup: 0
        # The group of the daemon's sockets.
        supplementalGroups: [{{ int .Values.group }}]
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: {{ required "vllm.image is empty; build deploy/container/vllm.Containerfile, push the image, and name it there" $vllm.image | toJson }}
          command: [vllm, serve]
          args:
            - {{ include "kvtier.literal" $vllm.model }}
            - --tensor-parallel-size={{ int $vllm.gpus }}
            - {{ include "kvtier.literal" (print "--kv-transfer-config=" (toJson $transfer)) }}
            {{- range $vllm.extraArgs }}
            - {{ include "kvtier.literal" (kindIs "string" . | ternary . (toJson .)) }}
            {{- end }}
          env:
            - {name: KVTIER_RUNTIME_DIR, value: /run/kvtier}
            - {name: HOME, value: /home/vllm}
            # torch asks for the user's name, and the image may not know this user.
            - {name: USER, value: vllm}
            {{- range $vllm.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          workingDir: /home/vllm
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            limits: {nvidia.com/gpu: {{ int $vllm.gpus }}}
          volumeMounts:
            # Connecting to a socket needs no write access to the mount.
            - {name: sockets, mountPath: /run/kvtier, readOnly: true}
            - {name: home, mountPath: /home/vllm}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        {{- include "kvtier.runtimeVolume" . | nindent 8 }}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        # For vLLM's own processes. kvtier uses no /dev/shm.
        - {name: shm, emptyDir: {medium: Memory}}
{{- end }}
