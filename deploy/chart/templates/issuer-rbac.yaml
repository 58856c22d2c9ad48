{{ include "watchword.account" (dict "component" "issuer" "namespace" .Release.Namespace "roles" (list "ClusterRole" "Role")) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: watchword-issuer
  labels: {{ include "watchword.labels" "issuer" }}
rules:
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests]
  verbs: [get, list, watch]
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests/approval, certificatesigningrequests/status]
  verbs: [update]
- apiGroups: [certificates.k8s.io]
  resources: [signers]
  resourceNames: [watchword.dev/workload]
  verbs: [approve, sign]
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get, list, watch]
{{- if .Values.sharedTrustDomain }}
# For Istio's tunnel label. An admission policy keeps the patches to that.
- apiGroups: [""]
  resources: [pods]
  verbs: [patch]
{{- end }}
- apiGroups: [""]
  resources: [nodes, serviceaccounts]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [services]
  verbs: [list, watch]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
- apiGroups: [networking.k8s.io]
  resources: [servicecidrs]
  verbs: [list, watch]
- apiGroups: [policy.networking.k8s.io]
  resources: [adminnetworkpolicies, baselineadminnetworkpolicies, clusternetworkpolicies]
  verbs: [list, watch]
- apiGroups: [policy.networking.k8s.io]
  resources: [adminnetworkpolicies/status, baselineadminnetworkpolicies/status, clusternetworkpolicies/status]
  verbs: [patch]
- apiGroups: [watchword.dev]
  resources: [identitypolicies, clusteridentitypolicies, trustdomains]
  verbs: [list, watch]
- apiGroups: [watchword.dev]
  resources: [trustdomains]
  verbs: [get]
- apiGroups: [watchword.dev]
  resources: [identitypolicies/status, clusteridentitypolicies/status, trustdomains/status]
  verbs: [patch]
- apiGroups: [watchword.dev]
  resources: [flowreports]
  verbs: [list, watch]
- apiGroups: [watchword.dev]
  resources: [flowreports/status]
  verbs: [patch]
- apiGroups: [watchword.dev]
  resources: [flowrecords]
  verbs: [get, list, create, update, delete]
- apiGroups: [watchword.dev]
  resources: [namespacereports]
  verbs: [get, list, watch, create, patch]
{{- with include "watchword.flowRecord" . | fromJson }}
{{- if and .enabled .events }}
- apiGroups: [""]
  resources: [events]
  verbs: [create, patch]
{{- end }}
{{- end }}
{{- include "watchword.podPoolRules" . }}
# To learn at once when one of these is installed.
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames:
  {{- include "watchword.watchedDefinitions" . | nindent 2 }}
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: watchword-issuer
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "watchword.labels" "issuer" }}
rules:
# RBAC cannot limit create to a name.
- apiGroups: [""]
  resources: [configmaps, secrets]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create, list, watch]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [watchword-namespace-reports]
  verbs: [patch]
- apiGroups: [apps]
  resources: [daemonsets]
  resourceNames: [watchword-agent]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [watchword-ca-rotation{{ if not .Values.caSecret }}, watchword-ca{{ end }}]
  verbs: [get, update]
{{- with .Values.caSecret }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ quote . }}]
  verbs: [get]
{{- end }}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [watchword-trust-bundle, watchword-ca-status]
  verbs: [get, update]
{{- if (include "watchword.bundleServer" . | fromJson).enabled }}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [watchword-bundle-fetches]
  verbs: [get]
{{- end }}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [watchword-issuer]
  verbs: [get, update]
