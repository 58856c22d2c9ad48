{{/* The labels of a component, given its name. They are also its selector, so they can never change. */}}
{{- define "watchword.labels" -}}
{app.kubernetes.io/name: watchword, app.kubernetes.io/component: {{ . }}}
{{- end }}

{{/* A duration such as 1h30m, in seconds. */}}
{{- define "watchword.seconds" -}}
{{- $total := 0 }}
{{- range regexFindAll "[0-9]+[hms]" . -1 }}
{{- $total = add $total (mul (atoi (regexFind "[0-9]+" .)) (get (dict "h" 3600 "m" 60 "s" 1) (trunc -1 .))) }}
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

{{/* Files rather than a port, which on the host's network would be open to all and could be taken already. */}}
{{- define "watchword.probes" -}}
readinessProbe:
  exec:
    command: [sh, -c, test -e /health/ready]
  periodSeconds: 2
  timeoutSeconds: 5
livenessProbe:
  exec:
    command: [sh, -c, 'test -n "$(find /health/alive -mmin -1)"']
  initialDelaySeconds: 30
  periodSeconds: 10
  timeoutSeconds: 5
{{- end }}
