{{ include "watchword.account" (dict "component" "agent" "namespace" .Release.Namespace "roles" (list "ClusterRole" "Role")) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: watchword-agent
  labels: {{ include "watchword.labels" "agent" }}
rules:
- apiGroups: [""]
  resources: [namespaces, serviceaccounts, nodes, pods, services]
  verbs: [list, watch]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies, servicecidrs]
  verbs: [list, watch]
- apiGroups: [policy.networking.k8s.io]
  resources: [adminnetworkpolicies, baselineadminnetworkpolicies, clusternetworkpolicies]
  verbs: [list, watch]
- apiGroups: [watchword.dev]
  resources: [identitypolicies, clusteridentitypolicies, trustdomains]
  verbs: [list, watch]
# An admission policy lets it write only its own node's.
- apiGroups: [watchword.dev]
  resources: [addressclaims]
  verbs: [list, watch, create, patch]
{{- if (include "watchword.flowRecord" . | fromJson).enabled }}
# Another does the same for these.
- apiGroups: [watchword.dev]
  resources: [flowreports]
  verbs: [get, create, update]
{{- end }}
{{- include "watchword.podPoolRules" . }}
# To learn at once when one of these is installed.
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames:
  {{- include "watchword.watchedDefinitions" . | nindent 2 }}
  verbs: [list, watch]
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests]
  verbs: [create, get]
{{- if .Values.metrics.enabled }}
- apiGroups: [authentication.k8s.io]
  resources: [tokenreviews]
  verbs: [create]
- apiGroups: [authorization.k8s.io]
  resources: [subjectaccessreviews]
  verbs: [create]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: watchword-agent
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "watchword.labels" "agent" }}
rules:
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [watchword-trust-bundle]
  verbs: [list, watch]
- apiGroups: [apps]
  resources: [daemonsets]
  resourceNames: [watchword-agent]
  verbs: [get]
# Its report to the issuer. An admission policy keeps it to its own node's.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create, patch]
