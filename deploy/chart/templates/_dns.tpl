{{/*
The CIDRs at which a DNS cache on each node answers, as JSON, given defaultDeny.dns.

NodeLocal DNSCache also takes the DNS Service's own address. Nothing translates that to a pod's, so a rule that names
the Service or its pods does not match it. Only a live cluster can tell the address.
*/}}
{{- define "watchword.dnsCaches" -}}
{{- $networks := .networks | default list }}
{{- if $networks }}
{{- range without (dig "spec" "clusterIPs" list (lookup "v1" "Service" .namespace .service)) "None" }}
{{- $networks = append $networks (print . (ternary "/128" "/32" (contains ":" .))) }}
{{- end }}
{{- end }}
{{- $networks | uniq | toJson }}
{{- end }}

{{/*
The agent's flags for rules with DNS names, as JSON. After an upgrade with --reuse-values, `dns` is absent.

Unless dns.services is given, the trusted Service is the one that the default deny lets through.
*/}}
{{- define "watchword.dnsFlags" -}}
{{- $own := .Values.dns | default dict }}
{{- $platform := include "watchword.platform" . | fromJson }}
{{- $services := list (print (get $platform "defaultDeny.dns.namespace") "/" (get $platform "defaultDeny.dns.service")) }}
{{- if kindIs "slice" $own.services }}
{{- $services = $own.services }}
{{- end }}
{{- $flags := list }}
{{- range $services }}
{{- $flags = append $flags (print "--dns-service=" .) }}
{{- end }}
{{- range get $platform "dns.resolvers" }}
{{- $flags = append $flags (print "--dns-resolver=" .) }}
{{- end }}
{{- /* With neither flag, the agent would trust its own defaults. */}}
{{- if not $flags }}
{{- fail "dns.services and dns.resolvers are both empty; give at least one resolver to trust" }}
{{- end }}
{{- $flags = append $flags (print "--dns-ttl-floor=" ($own.ttlFloor | default "1m")) }}
{{- append $flags (print "--dns-grace=" ($own.grace | default "1m")) | toJson }}
{{- end }}
