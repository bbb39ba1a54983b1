apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kvtier.name" . | toJson }}
  namespace: {{ toJson .Release.Namespace }}
  labels:
    {{- include "kvtier.selector" (list . "daemon") | nindent 4 }}
data:
  {{- dict "kvtier.toml" (print (include "kvtier.config" .) "\n") | toYaml | nindent 2 }}
