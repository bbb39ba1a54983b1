{{/* Users' text goes through toJson, so that YAML reads it back unchanged. */}}

{{- define "kvtier.name" -}}
{{ contains "kvtier" .Release.Name | ternary .Release.Name (print .Release.Name "-kvtier") }}
{{- end }}

{{/* Takes the root and the component. */}}
{{- define "kvtier.selector" -}}
app.kubernetes.io/name: kvtier
app.kubernetes.io/instance: {{ (first .).Release.Name | toJson }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The kubelet expands $(NAME) and $$ in arguments and variables. */}}
{{- define "kvtier.literal" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}

{{/* What the daemons and the example engine share, so that every engine has a daemon beside it. */}}
{{- define "kvtier.pod" -}}
automountServiceAccountToken: false
# A Service named kvtier or vllm would set variables that look like the programs' own.
enableServiceLinks: false
{{- range $key, $value := pick .Values "imagePullSecrets" "runtimeClassName" "nodeSelector" "affinity" "tolerations" }}
{{- with $value }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "kvtier.runtimeVolume" -}}
# The directory and not its sockets, which each new daemon replaces.
- name: sockets
  hostPath: {path: {{ toJson .Values.hostPaths.runtime }}, type: DirectoryOrCreate}
{{- end }}

{{/* The bytes in a size, read as kvtierd reads it. The schema has checked its spelling. */}}
{{- define "kvtier.bytes" -}}
{{- $unit := regexFind "[a-z]+" (lower .) }}
{{- $base := regexMatch "^.b$" $unit | ternary 1000 1024 }}
{{- $bytes := regexFind "[0-9.]+" . | float64 }}
{{- range until (get (dict "b" 0 "k" 1 "m" 2 "g" 3 "t" 4) (trunc 1 $unit)) }}
{{- $bytes = mulf $bytes $base }}
{{- end }}
{{- int64 $bytes }}
{{- end }}

{{- define "kvtier.memory" -}}
{{- $ram := include "kvtier.bytes" .Values.config.ram }}
{{- $bytes := add $ram (div $ram 512) (include "kvtier.bytes" .Values.memoryOverhead) }}
{{- div (add $bytes 1048575) 1048576 }}Mi
{{- end }}

{{/*
Takes a table's path and its settings. Helm's toToml would write each whole number as a float,
which kvtierd refuses. JSON's strings, numbers and lists are TOML's too.
*/}}
{{- define "kvtier.toml" -}}
{{- $path := first . }}
{{- range $key, $value := last . }}
{{- if not (or (kindIs "map" $value) (kindIs "invalid" $value)) }}
{{ toJson $key }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- range $key, $value := last . }}
{{- if kindIs "map" $value }}
{{- $inner := append $path (toJson $key) }}
[{{ join "." $inner }}]
{{- include "kvtier.toml" (list $inner $value) }}
{{- end }}
{{- end }}
{{- end }}

{{/*
The whole of kvtier.toml. A node's directory appears below /node, so that the daemon's messages
name it and its checks for nested directories hold. The runtime directory is where clients look.
*/}}
{{- define "kvtier.config" -}}
{{- $disks := list }}
{{- range .Values.hostPaths.ssd }}{{ $disks = append $disks (print "/node" (clean .)) }}{{ end }}
{{- $settings := dict "runtime_dir" "/run/kvtier" "ssd_dir" $disks }}
{{- $_ := set $settings "state_dir" (print "/node" (clean .Values.hostPaths.state)) }}
{{- $_ := set $settings "metrics" (printf "0.0.0.0:%d" (int .Values.metricsPort)) }}
{{- include "kvtier.toml" (list list (merge $settings .Values.config)) | trim }}
{{- end }}
