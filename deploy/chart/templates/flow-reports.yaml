{{- /* This CRD goes at an uninstall. Its objects hold only what is on its way to the FlowRecords. */ -}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: flowreports.watchword.dev
  labels: {{ include "watchword.labels" "api" }}
spec:
  group: watchword.dev
  scope: Cluster
  names: {kind: FlowReport, singular: flowreport, plural: flowreports}
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - {name: Reported, type: date, jsonPath: ".spec.batches[-1:].until"}
    - {name: Sequence, type: integer, jsonPath: ".spec.batches[-1:].sequence"}
    - {name: Recorded, type: integer, jsonPath: .status.recorded}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        description: >-
          The flows that one node has seen lately. The node's agent writes this, and names it for the Node. The issuer
          adds the flows to the FlowRecords.
        type: object
        required: [spec]
        properties:
          spec:
            type: object
            x-kubernetes-validations:
            - rule: "!has(self.batches) || self.batches.map(b, has(b.flows) ? size(b.flows) : 0).sum() <= 2000"
              message: a report may hold at most 2000 flows
            properties:
              batches:
                type: array
                maxItems: 64
                items:
                  type: object
                  required: [sequence, since, until]
                  properties:
                    sequence: {type: integer, format: int64, minimum: 1}
                    since: {type: string, format: date-time, maxLength: 40}
                    until: {type: string, format: date-time, maxLength: 40}
                    flows:
                      type: array
                      maxItems: 2000
                      items:
                        {{- include "watchword.schema.recordedFlow" . | nindent 24 }}
                    leftOut:
                      description: By namespace, the connections for which there was no room.
                      type: object
                      maxProperties: 1000
                      additionalProperties: {type: integer, format: int64, minimum: 0}
          status:
            type: object
            properties:
              recorded:
                description: The batches up to this sequence are in the FlowRecords, so the agent may drop them.
                type: integer
                format: int64
              workloads:
                description: Those that the node had lately, so that a new leader accepts the flows of pods that have gone.
                type: array
                maxItems: 512
                items: {type: string, maxLength: 640}
---
# RBAC cannot tie an agent to one FlowReport. Without this, a node could report flows for another's pods.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: watchword-flow-report
  labels: {{ include "watchword.labels" "api" }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [watchword.dev]
      apiVersions: ["*"]
      resources: [flowreports]
      operations: [CREATE, UPDATE]
  matchConditions:
  - name: from-an-agent
    expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:watchword-agent'
  validations:
  - expression: object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
    message: an agent may write only the FlowReport of the node that its token names
---
{{ include "watchword.binding" "watchword-flow-report" }}
