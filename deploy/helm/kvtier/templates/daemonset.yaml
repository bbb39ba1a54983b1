{{- $repository := required "image.repository is empty; build deploy/container/Containerfile, push the image, and name it there" .Values.image.repository }}
{{- $image := printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- $selector := include "kvtier.selector" (list . "daemon") | fromYaml }}
{{- $drain := .Values.config.drain_seconds | default (get .Values.config "drain-seconds") | default 60 }}
{{- $memory := dict "memory" (include "kvtier.memory" .) }}
{{- $directories := dict "state" .Values.hostPaths.state }}
{{- range $i, $path := .Values.hostPaths.ssd }}{{ $_ := set $directories (printf "ssd-%d" $i) $path }}{{ end }}
{{- $mounts := list (dict "name" "sockets" "mountPath" "/run/kvtier") }}
{{- range $name, $path := $directories }}
{{- $mounts = append $mounts (dict "name" $name "mountPath" (print "/node" (clean $path))) }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "kvtier.name" . | toJson }}
  namespace: {{ toJson .Release.Namespace }}
  labels: {{ toJson $selector }}
spec:
  selector:
    matchLabels: {{ toJson $selector }}
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    # No surge: a node's new daemon needs the directories and the memory that the old one holds.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson .Values.maxUnavailable }}}
  template:
    metadata:
      labels: {{ merge dict $selector .Values.podLabels | toJson }}
      annotations: {{ merge (dict "checksum/config" (include "kvtier.config" . | sha256sum)) .Values.podAnnotations | toJson }}
    spec:
      {{- include "kvtier.pod" . | nindent 6 }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ toJson . }}
      {{- end }}
      # The daemon ends itself at most 5 s after drain_seconds.
      terminationGracePeriodSeconds: {{ add $drain 10 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: {{ int .Values.user }}
        runAsGroup: {{ int .Values.group }}
        seccompProfile: {{ toJson .Values.seccompProfile }}
      initContainers:
        - name: claim-directories
          image: {{ toJson $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [kvtier-claim-directories]
          args:
            - "{{ int .Values.user }}"
            - "{{ int .Values.group }}"
            {{- range $mounts }}
            - {{ include "kvtier.literal" .mountPath }}
            {{- end }}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          resources:
            requests: {cpu: 100m, memory: 32Mi}
            limits: {cpu: 100m, memory: 32Mi}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts: {{ toJson $mounts }}
      containers:
        - name: kvtierd
          image: {{ toJson $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [--config, /etc/kvtier/kvtier.toml]
          env:
            # These show the daemon the GPUs without claiming one from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: {{ include "kvtier.literal" .Values.visibleGpus }}}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          {{- with .Values.credentialsSecret }}
          envFrom:
            - secretRef: {name: {{ toJson . }}}
          {{- end }}
          ports:
            - {name: metrics, containerPort: {{ int .Values.metricsPort }}}
          # /healthz answers 503 until the index has been read, and 200 even with a failed disk.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 2
            periodSeconds: 2
            failureThreshold: {{ div (add1 .Values.startupSeconds) 2 }}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            periodSeconds: 10
            failureThreshold: 3
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {{ merge (dict "requests" (deepCopy $memory) "limits" (deepCopy $memory)) (.Values.resources | default dict) | toJson }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/kvtier, readOnly: true}
            {{- range concat $mounts .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "kvtier.name" . | toJson }}}
        {{- include "kvtier.runtimeVolume" . | nindent 8 }}
        {{- range $name, $path := $directories }}
        - name: {{ $name }}
          hostPath: {path: {{ toJson $path }}, type: DirectoryOrCreate}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
