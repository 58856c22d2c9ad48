{{/* The values under flowRecord, with their defaults, as JSON. After an upgrade with --reuse-values they are absent. */}}
{{- define "watchword.flowRecord" -}}
{{- $values := dict "enabled" true "events" true "retentionDays" 30 "maxMebibytes" 64 "reportInterval" "1m" }}
{{- range $key, $value := .Values.flowRecord }}
{{- $_ := set $values $key $value }}
{{- end }}
{{- $seconds := include "watchword.seconds" $values.reportInterval | atoi }}
{{- if or (lt $seconds 1) (gt $seconds 600) }}
{{- fail "flowRecord.reportInterval: write a time from 1s to 10m" }}
{{- end }}
{{- toJson $values }}
{{- end }}

{{/* The schemas of the types in watchword/observability/flow_record.py. */}}
{{- define "watchword.schema.recordedEnd" -}}
type: object
properties:
  namespace: {type: string, maxLength: 63}
  workload: {type: string, maxLength: 320}
  serviceAccount: {type: string, maxLength: 253}
  identity: {type: string, maxLength: 2048}
  node: {type: string, maxLength: 253}
  domainName: {type: string, maxLength: 255}
  address: {type: string, maxLength: 49}
  ambient: {type: boolean}
{{- end }}

{{- define "watchword.schema.recordedAnswer" -}}
type: object
required: [verdict, step]
properties:
  verdict: {type: string, enum: [allow, deny]}
  step: {type: string, maxLength: 32}
  kind: {type: string, maxLength: 63}
  policy: {type: string, maxLength: 320}
  rule: {type: string, maxLength: 320}
{{- end }}

{{- define "watchword.schema.recordedFlow" -}}
type: object
required: [key, firstSeen, lastSeen, count]
properties:
  key:
    description: What these connections have in common, as one side saw them.
    type: object
    required: [direction, subject, peer, answer, outcome]
    properties:
      direction: {type: string, enum: [ingress, egress]}
      subject:
        description: The workload for which this was decided, which is the client on egress and the server on ingress.
        {{- include "watchword.schema.recordedEnd" . | nindent 8 }}
      peer:
        description: The other end. It is empty if this namespace may not know it, or if there were too many.
        {{- include "watchword.schema.recordedEnd" . | nindent 8 }}
      protocol: {type: string, enum: [TCP, UDP, SCTP]}
      port: {type: integer, minimum: 0, maximum: 65535}
      mtls: {type: boolean}
      answer:
        {{- include "watchword.schema.recordedAnswer" . | nindent 8 }}
      audit:
        description: What enforcing the audited policies would answer, if its verdict differs.
        {{- include "watchword.schema.recordedAnswer" . | nindent 8 }}
      outcome: {type: string, maxLength: 63}
      dialled: {type: string, maxLength: 320, description: "On egress, the Service or address that the client asked for."}
      deniedByDestination: {type: boolean}
      predatesEnrolment: {type: boolean}
  firstSeen: {type: string, format: date-time, maxLength: 40}
  lastSeen: {type: string, format: date-time, maxLength: 40}
  count: {type: integer, format: int64, minimum: 0}
  sampled: {type: boolean, description: "Not every connection was counted, so there were at least `count`."}
  pod: {type: string, maxLength: 253}
{{- end }}

{{- define "watchword.schema.merged" -}}
description: The last batch of each FlowReport that is counted here. It keeps a new leader from counting one twice.
type: object
x-kubernetes-map-type: atomic
maxProperties: 10000
additionalProperties: {type: integer, format: int64}
{{- end }}
