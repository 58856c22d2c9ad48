{{- /* Templates, because Helm never upgrades what is in a chart's crds folder. */ -}}
{{- range include "watchword.kinds" . | fromYamlArray }}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ .plural }}.watchword.dev
  labels: {{ include "watchword.labels" "api" }}
  annotations:
    helm.sh/resource-policy: keep  # deleting a CRD deletes every object of its kind
spec:
  group: watchword.dev
  scope: {{ .scope }}
  names:
    kind: {{ .kind }}
    singular: {{ lower .kind }}
    plural: {{ .plural }}
    shortNames: [{{ .short }}]
    categories: [watchword]
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    {{- if .policy }}
    - {name: Mode, type: string, jsonPath: .spec.mode}
    {{- else }}
    - {name: Networks, type: string, jsonPath: .spec.networks}
    {{- end }}
    {{- range list "Accepted" (ternary "ReferencesResolved" "RootsValid" .policy) }}
    - {name: {{ . }}, type: string, jsonPath: '.status.conditions[?(@.type=="{{ . }}")].status'}
    {{- end }}
    {{- if not .policy }}
    - {name: BundleFetched, type: string, jsonPath: '.status.conditions[?(@.type=="BundleFetched")].status'}
    {{- end }}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        {{- include (print "watchword.schema." .kind) . | nindent 8 }}
{{- end }}
