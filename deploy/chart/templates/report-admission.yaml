# RBAC cannot tie an agent to one Lease. Without this, a node could report for another, or take the issuer's turn.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: watchword-agent-report
  labels: {{ include "watchword.labels" "api" }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [coordination.k8s.io]
      apiVersions: ["*"]
      resources: [leases]
      operations: [CREATE, UPDATE]
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
  matchConditions:
  - name: from-an-agent
    expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:watchword-agent'
  validations:
  - expression: >-
      request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      .exists(node, object.metadata.name == 'watchword-agent-' + node)
    message: an agent may write only the Lease of the node that its token names
---
{{ include "watchword.binding" "watchword-agent-report" }}
