{{- if .Values.podMonitor.enabled }}
{{- $selector := include "kvtier.selector" (list . "daemon") | fromYaml -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "kvtier.name" . | toJson }}
  namespace: {{ toJson .Release.Namespace }}
  labels: {{ merge dict .Values.podMonitor.labels $selector | toJson }}
spec:
  selector:
    matchLabels: {{ toJson $selector }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ toJson .Values.podMonitor.interval }}
      relabelings:
        # The alert rules expect this job. A node's name, unlike a pod's address, outlives an upgrade.
        - {action: replace, targetLabel: job, replacement: kvtier}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
