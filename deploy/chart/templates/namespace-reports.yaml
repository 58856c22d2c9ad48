{{- /* This CRD goes at an uninstall or a rollback, since its objects would go on saying what is no longer true. */ -}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: namespacereports.watchword.dev
  labels: {{ include "watchword.labels" "api" }}
spec:
  group: watchword.dev
  scope: Namespaced
  names: {kind: NamespaceReport, singular: namespacereport, plural: namespacereports}
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - {name: Recording-For, type: date, jsonPath: .spec.coverage.since}
    - {name: Retention-Days, type: integer, jsonPath: .spec.coverage.retentionDays}
    - {name: Left-Out, type: integer, jsonPath: .spec.coverage.leftOut}
    schema:
      openAPIV3Schema:
        description: What Watchword tells those who may read only this namespace. Only its issuer writes this.
        type: object
        properties:
          spec:
            type: object
            properties:
              excerpt:
                description: >-
                  The settings, cluster-wide policies and health of nodes that bear on this namespace's pods, with
                  nothing about other namespaces. The watchword command reads it.
                type: object
                x-kubernetes-map-type: atomic
                x-kubernetes-preserve-unknown-fields: true
              coverage:
                description: The period for which this namespace's FlowRecords speak. It is absent while nothing is recorded.
                type: object
                required: [since, retentionDays]
                properties:
                  since: {type: string, format: date-time}
                  retentionDays: {type: integer}
                  leftOut: {type: integer, format: int64, description: The connections that are in no record.}
                  refused: {type: integer, format: int64, description: Those of leftOut whose report the issuer did not believe.}
                  lastLeftOut: {type: string, format: date-time}
          status:
            type: object
            properties:
              merged:
                {{- include "watchword.schema.merged" . | nindent 16 }}
