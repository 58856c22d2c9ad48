{{/*
The values under bundleServer, as JSON. Their defaults are here too, because `helm upgrade --reuse-values` does not read
a new chart's.
*/}}
{{- define "watchword.bundleServer" -}}
{{- $defaults := dict
  "enabled" false "profile" "https_spiffe" "tlsSecret" "" "refreshHint" "5m" "service" (dict "type" "ClusterIP" "port" 443)
  "resources" (dict "requests" (dict "cpu" "10m" "memory" "128Mi")) }}
{{- merge (deepCopy (.Values.bundleServer | default dict)) $defaults | toJson }}
{{- end }}
