{{- $labels := include "watchword.labels" "metrics" | fromYaml }}
{{- $operatorLabels := merge (dict) $labels .Values.metrics.operatorLabels }}
{{- with .Values.metrics }}
{{- if .enabled }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: watchword-metrics
  labels: {{ toJson $labels }}
rules:
# No such resource is served. An agent asks the API server whether its caller may get it.
- apiGroups: [watchword.dev]
  resources: [agents/metrics]
  verbs: [get]
{{- with .readers }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: watchword-metrics
  labels: {{ toJson $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: watchword-metrics}
subjects:
{{- range . }}
- {kind: ServiceAccount, namespace: {{ quote .namespace }}, name: {{ quote .name }}}
{{- end }}
{{- end }}
{{- end }}
{{- if .podMonitor.enabled }}
{{- if or (not .enabled) (eq (empty .podMonitor.scrapeClass) (empty .podMonitor.tokenSecret)) }}
{{- fail "metrics.podMonitor needs metrics.enabled, and a token from one of scrapeClass and tokenSecret" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: watchword-agent
  namespace: {{ quote $.Release.Namespace }}
  labels: {{ toJson $operatorLabels }}
spec:
  selector:
    matchLabels: {{ include "watchword.labels" "agent" }}
  {{- with .podMonitor.scrapeClass }}
  scrapeClass: {{ quote . }}
  {{- end }}
  podMetricsEndpoints:
  - path: /metrics
    {{- with .podMonitor.tokenSecret }}
    authorization:
      credentials: {name: {{ quote . }}, key: token}
    {{- end }}
    relabelings:
    # Each container is discovered as a target, so the relay's would count the agent a second time.
    - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_name], regex: agent}
    # The agent declares no port. It would become a hostPort, and keep a new agent from starting beside the old.
    - {sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", targetLabel: __address__, replacement: "${1}:{{ int .port }}"}
    - {sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", targetLabel: __address__, replacement: "[${1}]:{{ int .port }}"}
    - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
    - {targetLabel: job, replacement: watchword-agent}
    # The new agent and the old share an address. With no pod label they are one target, and nothing is counted twice.
    - {action: labeldrop, regex: pod}
{{- end }}
{{- if .prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: watchword
  namespace: {{ quote $.Release.Namespace }}
  labels: {{ toJson $operatorLabels }}
spec:
  {{- $.Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: watchword-dashboard
  namespace: {{ quote $.Release.Namespace }}
  labels: {{ merge (dict) $labels .dashboard.labels | toJson }}
data:
  watchword.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}
