{{- /* OpenShift admits a pod only under a SecurityContextConstraints. These allow what each pod asks for, and no more. */ -}}
{{- if (include "watchword.platform" . | fromJson).securityContextConstraints }}
{{- $components := dict "agent" (list "agent") "issuer" (list "issuer" "cleanup") }}
{{- if (include "watchword.bundleServer" . | fromJson).enabled }}
{{- $_ := set $components "bundle-server" (list "bundle-server") }}
{{- end }}
{{- range $component, $accounts := $components }}
{{- $isServer := eq $component "bundle-server" }}
{{- $isAgent := eq $component "agent" }}
---
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: watchword-{{ $component }}
  labels: {{ include "watchword.labels" $component }}
users:
{{- range $accounts }}
- system:serviceaccount:{{ $.Release.Namespace }}:watchword-{{ . }}
{{- end }}
allowHostNetwork: {{ not $isServer }}
allowHostPorts: false
allowHostIPC: false
allowHostPID: {{ and $isAgent (eq $.Values.nodeTraffic "kubelet") }}
allowHostDirVolumePlugin: {{ $isAgent }}
allowPrivilegedContainer: false
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
requiredDropCapabilities: [ALL]
seccompProfiles: [runtime/default]
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
{{- if $isAgent }}
{{- $ofAgent := include "watchword.capabilities" $ | fromYamlArray }}
{{- $ofRelay := include "watchword.relayCapabilities" $ | fromYamlArray }}
allowedCapabilities: {{ concat $ofAgent $ofRelay | uniq | sortAlpha | toJson }}
runAsUser: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
volumes: [emptyDir, hostPath, projected]
{{- else }}
allowedCapabilities: []
runAsUser: {type: MustRunAsNonRoot}
seLinuxContext: {type: MustRunAs}
volumes: [emptyDir, projected{{ if $isServer }}, secret{{ end }}]
{{- end }}
{{- end }}
{{- end }}
