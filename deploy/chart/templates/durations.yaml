{{- /* The programs' own limits, which the values' schema cannot express. */ -}}
{{- range $key := list "certificateLifetime" "drainTimeout" }}
{{- $seconds := get $.Values $key | include "watchword.seconds" | atoi }}
{{- if or (lt $seconds 3) (ge $seconds (mul 366 24 3600 | int)) }}
{{- fail (print $key ": write a time from 3s to a year, such as 30s, 10m or 24h") }}
{{- end }}
{{- end }}
