{{/*
The values that depend on `platform`, as JSON, each under its path. A value that is given wins, even if it is false or
empty. A map is merged as Helm merges one: the given keys are added, and a null removes its key.
*/}}
{{- define "watchword.platform" -}}
{{- $table := .Files.Get "files/platforms.yaml" | fromYaml }}
{{- $platform := get $table (.Values.platform | default "generic") }}
{{- $values := toJson .Values | fromJson }}
{{- $settings := dict }}
{{- range $path, $value := $table.generic }}
  {{- if hasKey $platform $path }}
    {{- $value = get $platform $path }}
  {{- end }}
  {{- $given := $values }}
  {{- range splitList "." $path }}
    {{- $given = index ($given | default dict) . }}
  {{- end }}
  {{- if kindIs "map" $given }}
    {{- range $key, $entry := $given }}
      {{- $value = ternary (omit $value $key) (set $value $key $entry) (kindIs "invalid" $entry) }}
    {{- end }}
  {{- else if not (kindIs "invalid" $given) }}
    {{- $value = $given }}
  {{- end }}
  {{- $_ := set $settings $path $value }}
{{- end }}
{{- toJson $settings }}
{{- end }}

{{/* `defaultDeny.dns`, as JSON, with the platform's DNS filled in. */}}
{{- define "watchword.dns" -}}
{{- $platform := include "watchword.platform" . | fromJson }}
{{- $dns := deepCopy .Values.defaultDeny.dns }}
{{- range list "namespace" "service" "port" "podLabels" }}
  {{- $_ := set $dns . (get $platform (print "defaultDeny.dns." .)) }}
{{- end }}
{{- if not $dns.podLabels }}
  {{- fail "defaultDeny.dns.podLabels: give at least one label of the DNS pods" }}
{{- end }}
{{- toJson $dns }}
{{- end }}

{{/* The agent's capabilities. */}}
{{- define "watchword.capabilities" -}}
{{- /* SYS_ADMIN is for entering the pods' network namespaces, and DAC_OVERRIDE for CNI folders that are not root's. */ -}}
[DAC_OVERRIDE, NET_ADMIN, NET_RAW, SYS_ADMIN{{ if eq .Values.nodeTraffic "kubelet" }}, SYS_PTRACE{{ end }}]
{{- end }}

{{/*
The relay's capabilities: NET_ADMIN for marked and transparent sockets, NET_BIND_SERVICE to dial a server from its client's
port when that is below 1024, NET_RAW to release held SYNs, and SYS_ADMIN to enter the pods' network namespaces.
*/}}
{{- define "watchword.relayCapabilities" -}}
[NET_ADMIN, NET_BIND_SERVICE, NET_RAW, SYS_ADMIN]
{{- end }}

{{/* Keeps a pod off Fargate and virtual nodes, which have no host to run it on. */}}
{{- define "watchword.realNodes" -}}
nodeAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    nodeSelectorTerms:
    - matchExpressions:
      - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
      - {key: type, operator: NotIn, values: [virtual-kubelet]}
{{- end }}
