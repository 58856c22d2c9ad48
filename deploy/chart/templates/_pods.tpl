{{/* The labels of a component, given its name. They are also its selector, so they can never change. */}}
{{- define "watchword.labels" -}}
{app.kubernetes.io/name: watchword, app.kubernetes.io/component: {{ . }}}
{{- end }}

{{/* A duration such as 1h30m, in seconds. */}}
{{- define "watchword.seconds" -}}
{{- $total := 0 }}
{{- range regexFindAll "[0-9]+[dhms]" . -1 }}
{{- $total = add $total (mul (atoi (regexFind "[0-9]+" .)) (get (dict "d" 86400 "h" 3600 "m" 60 "s" 1) (trunc -1 .))) }}
{{- end }}
{{- $total }}
{{- end }}

{{/* On the host's network, no policy can cut a pod off from the API server, and it starts without the CNI plugin. */}}
{{- define "watchword.pod" -}}
hostNetwork: true
enableServiceLinks: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "watchword.container" -}}
image: {{ quote .Values.image }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "watchword.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* The security context of the agent and the relay, but for capabilities. They pass sockets to each other. */}}
{{- define "watchword.onNode" -}}
runAsUser: 0
runAsGroup: 0
privileged: false
{{- with get (include "watchword.platform" . | fromJson) "agent.seLinuxType" }}
# A container's usual type may not write to the node's folders.
seLinuxOptions: {type: {{ quote . }}}
{{- end }}
{{- if eq .Values.nodeTraffic "kubelet" }}
# The runtimes' own profile hides the node's processes from the agent, and so would the lack of SYS_PTRACE.
appArmorProfile: {type: Unconfined}
{{- end }}
{{ include "watchword.confined" . }}
{{- end }}

{{- define "watchword.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
capabilities: {drop: [ALL]}
{{ include "watchword.confined" . }}
{{- end }}

{{/* A node whose pod network is broken has these taints, and can still run a pod that does not use it. */}}
{{- define "watchword.tolerations" -}}
- {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoSchedule}
- {key: node.kubernetes.io/network-unavailable, operator: Exists, effect: NoSchedule}
- {key: CriticalAddonsOnly, operator: Exists}
{{- end }}

{{/*
The probes look at files, since a port on the host's network would be open to all and could be taken already.
The program touches them twice a second. The startup probe removes them first, since they outlive a container's restart.

Their defaults are here and not in values.yaml, because `helm upgrade --reuse-values` does not read a new chart's.
Each run of a probe is charged to the container's CPU limit, so none runs more often than it needs to.
*/}}
{{- define "watchword.probes" -}}
{{- $commands := dict
  "startup" "rm -f /health/alive /health/ready; sleep 1; test -e /health/alive"
  "readiness" "test -e /health/ready"
  "liveness" `test -n "$(find /health/alive -mmin -1)"` }}
{{- $defaults := dict
  "startup" (dict "periodSeconds" 2 "failureThreshold" 300)
  "liveness" (dict "periodSeconds" 10 "failureThreshold" 3)
  "readiness" (dict "periodSeconds" .readinessPeriod "failureThreshold" 3) }}
{{- range $kind := list "startup" "readiness" "liveness" }}
{{- $probe := dict "exec" (dict "command" (list "sh" "-c" (get $commands $kind))) }}
{{- $given := dig $kind dict ($.given | default dict) }}
{{ $kind }}Probe:
  {{- merge $probe $given (get $defaults $kind) (dict "timeoutSeconds" 10) | toYaml | nindent 2 }}
{{- end }}
{{- end }}
