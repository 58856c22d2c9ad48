{{- /* The programs' own limits, which the values' schema cannot express. */ -}}
{{- range $key, $least := dict "certificateLifetime" 3 "drainTimeout" 0 "peerTimeout" 5 "dns.ttlFloor" 0 "dns.grace" 0 }}
{{- $given := $.Values }}
{{- range splitList "." $key }}
{{- $given = get ($given | default dict) . }}
{{- end }}
{{- with $given }}
{{- $seconds := include "watchword.seconds" . | atoi }}
{{- if or (lt $seconds $least) (ge $seconds (mul 366 24 3600 | int)) }}
{{- fail (printf "%s: write a time from %ds to a year, such as 30s, 10m or 24h" $key $least) }}
{{- end }}
{{- end }}
{{- end }}
