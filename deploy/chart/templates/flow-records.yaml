apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: flowrecords.watchword.dev
  labels: {{ include "watchword.labels" "api" }}
  annotations:
    helm.sh/resource-policy: keep  # so that neither a rollback nor an uninstall erases the record
spec:
  group: watchword.dev
  scope: Namespaced
  names: {kind: FlowRecord, singular: flowrecord, plural: flowrecords}
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - {name: Workload, type: string, jsonPath: .spec.workload}
    - {name: Flows, type: integer, jsonPath: .status.flows}
    - {name: Allowed, type: integer, jsonPath: .status.allowed}
    - {name: Denied, type: integer, jsonPath: .status.denied}
    - {name: Left-Out, type: integer, jsonPath: .status.leftOut}
    - {name: Last-Seen, type: date, jsonPath: .status.lastSeen}
    schema:
      openAPIV3Schema:
        description: Whom one workload has talked to, and who has talked to it. Only Watchword's issuer writes this.
        type: object
        required: [spec]
        properties:
          spec:
            type: object
            required: [namespace, workload]
            properties:
              namespace: {type: string, maxLength: 63}
              workload: {type: string, maxLength: 320}
              flows:
                type: array
                maxItems: 1000
                items:
                  {{- include "watchword.schema.recordedFlow" . | nindent 18 }}
              leftOut: {type: integer, format: int64, description: The connections for which there was no room.}
              lastLeftOut: {type: string, format: date-time}
          {{- /* This is no subresource, because `merged` must be written together with the flows. */}}
          status:
            type: object
            properties:
              flows: {type: integer}
              allowed: {type: integer, format: int64, description: The connections that were allowed.}
              denied: {type: integer, format: int64, description: The connections that were denied.}
              leftOut: {type: integer, format: int64}
              lastSeen: {type: string, format: date-time}
              merged:
                {{- include "watchword.schema.merged" . | nindent 16 }}
