{{/* A component's ServiceAccount, and its bindings to the roles of the same name, of the kinds in `roles`. */}}
{{- define "watchword.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: watchword-{{ .component }}
  namespace: {{ quote .namespace }}
  labels: {{ include "watchword.labels" .component }}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- range .roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}Binding
metadata:
  name: watchword-{{ $.component }}
  {{- if eq . "Role" }}
  namespace: {{ quote $.namespace }}
  {{- end }}
  labels: {{ include "watchword.labels" $.component }}
  {{- with $.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ . }}, name: watchword-{{ $.component }}}
subjects:
- {kind: ServiceAccount, name: watchword-{{ $.component }}, namespace: {{ quote $.namespace }}}
{{- end }}
{{- end }}

{{/* The CRDs of the kinds that the agent and the issuer watch. */}}
{{- define "watchword.watchedDefinitions" -}}
- adminnetworkpolicies.policy.networking.k8s.io
- baselineadminnetworkpolicies.policy.networking.k8s.io
- clusternetworkpolicies.policy.networking.k8s.io
- clusteridentitypolicies.watchword.dev
- identitypolicies.watchword.dev
- trustdomains.watchword.dev
- addressclaims.watchword.dev
- flowreports.watchword.dev
- namespacereports.watchword.dev
{{- end }}

{{/* The rules for reading where a CNI's pods live. Those objects are not read if podNetworks says so already. */}}
{{- define "watchword.podPoolRules" -}}
{{- if not .Values.podNetworks }}
- apiGroups: [crd.projectcalico.org]
  resources: [ippools]
  verbs: [list, watch]
- apiGroups: [cilium.io]
  resources: [ciliumnodes]
  verbs: [list, watch]
- apiGroups: [config.openshift.io]
  resources: [networks]
  verbs: [list, watch]
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [ippools.crd.projectcalico.org, ciliumnodes.cilium.io, networks.config.openshift.io]
  verbs: [list, watch]
{{- end }}
{{- end }}
