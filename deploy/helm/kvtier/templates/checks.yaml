{{- /* Mistakes that values.schema.json cannot find, or could not explain. */ -}}

{{- /* toJson escapes the other control characters. */ -}}
{{- with regexFind `[\x{7f}-\x{9f}]` (toJson .Values) }}
{{- fail (printf "a value holds the control character %+q; remove it" .) }}
{{- end }}

{{- $instead := dict "runtime_dir" "hostPaths.runtime" "state_dir" "hostPaths.state" "ssd_dir" "hostPaths.ssd" "metrics" "metricsPort" }}
{{- range $key, $_ := .Values.config }}
{{- with get $instead (replace "-" "_" $key) }}
{{- fail (printf "config.%s is the chart's to set; use %s" $key .) }}
{{- end }}
{{- end }}

{{- range $name, $_ := .Values.config.tenants }}
{{- if has $name (list "true" "false") }}
{{- fail (printf "config.tenants has a tenant %q, which is how YAML reads yes, no, on, off, y and n; put the name in quotes" $name) }}
{{- end }}
{{- end }}

{{- if regexMatch "^[^/]*//[^/]*:[^/]*@" (toString .Values.config.remote) }}
{{- fail "config.remote holds a password, which a ConfigMap would show; put it in the Secret that credentialsSecret names" }}
{{- end }}

{{- range $kind, $amounts := .Values.resources }}
{{- range $name, $_ := $amounts }}
{{- if eq $name "memory" }}
{{- fail (printf "resources.%s.memory follows from config.ram and memoryOverhead; set those" $kind) }}
{{- else if contains "/" $name }}
{{- fail (printf "resources.%s has %s, but the daemon must leave the devices to the engines; see visibleGpus" $kind $name) }}
{{- end }}
{{- end }}
{{- end }}

{{- $paths := concat (list .Values.hostPaths.runtime .Values.hostPaths.state) .Values.hostPaths.ssd }}
{{- range $i, $inner := $paths }}
{{- range $j, $outer := $paths }}
{{- if and (ne $i $j) (hasPrefix (print (clean $outer) "/") (print (clean $inner) "/")) }}
{{- fail (printf "hostPaths has %q within %q; each needs a directory of its own" $inner $outer) }}
{{- end }}
{{- end }}
{{- end }}
