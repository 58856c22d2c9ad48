{{/*
The validations that refuse unknown fields and fields with no value, made by walking a schema so that they cannot
fall behind it.

  schema    the part being walked
  path      its name in messages
  value     its name in CEL
  every     CEL that is true if @ is true wherever this part occurs
  gather    CEL that joins the text @ from wherever this part occurs
  nullable  a dict that receives the names of the fields that must have a value
*/}}
{{- define "watchword.strictness" -}}
{{- if eq (.schema.type | default "") "array" }}
  {{- $item := print "item" (len (splitList "[]" .path)) }}
  {{- $every := replace "@" (printf "%s.all(%s, @)" .value $item) .every }}
  {{- $gather := replace "@" (printf "%s.map(%s, @).join('')" .value $item) .gather }}
  {{- include "watchword.strictness" (dict "schema" .schema.items "path" (print .path "[]") "value" $item "every" $every "gather" $gather "nullable" $.nullable) }}
{{- else if get .schema "x-kubernetes-preserve-unknown-fields" }}
  {{- $names := keys .schema.properties | sortAlpha }}
  {{- $known := printf "key in ['%s']" (join "', '" $names) }}
  {{- $unknown := replace "@" (printf "%s.map(key, !(%s), ' ' + key).join('')" .value $known) .gather }}
  {{- $place := trimPrefix "." .path | default "the object" }}
- expression: {{ replace "@" (printf "%s.all(key, %s)" .value $known) .every | quote }}
  message: {{ printf "unknown field in %s; write one of %s" $place (join ", " $names) | quote }}
  messageExpression: {{ printf "'unknown field' + %s + ' in %s; write one of %s'" $unknown $place (join ", " $names) | quote }}
  {{- range $name, $schema := .schema.properties }}
    {{- $path := print $.path "." $name }}
    {{- $value := print $.value "." $name }}
    {{- if $schema.nullable }}
    {{- $_ := set $.nullable $name true }}
- expression: {{ replace "@" (printf "!has(%s) || %s != null" $value $value) $.every | quote }}
  message: {{ printf "%s has no value; fill it in or leave it out" (trimPrefix "." $path) | quote }}
    {{- end }}
    {{- $absent := printf "!has(%s) || %s == null" $value $value }}
    {{- $every := replace "@" (printf "%s || @" $absent) $.every }}
    {{- $gather := replace "@" (printf "(%s ? '' : @)" $absent) $.gather }}
    {{- include "watchword.strictness" (dict "schema" $schema "path" $path "value" $value "every" $every "gather" $gather "nullable" $.nullable) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Puts the ValidatingAdmissionPolicy of this name in force. */}}
{{- define "watchword.binding" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
  labels: {{ include "watchword.labels" "api" }}
spec:
  policyName: {{ . }}
  validationActions: [Deny]
{{- end }}
