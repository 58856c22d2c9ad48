# The agent takes a value that it does not know to mean enforce, so a slip would cut a namespace off.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: watchword-mesh-label
  labels: {{ include "watchword.labels" "api" }}
spec:
  failurePolicy: Fail
  matchConstraints:
    objectSelector:
      matchExpressions:
      - {key: watchword.dev/mesh, operator: Exists}
    resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      resources: [namespaces, namespaces/status, namespaces/finalize, serviceaccounts]
      operations: [CREATE, UPDATE]
  variables:
  - name: mesh
    expression: object.metadata.?labels[?'watchword.dev/mesh'].orValue('disabled')
  # An old bad value may stay, or its namespace could never finish being deleted.
  - name: unchanged
    expression: >-
      oldObject != null && oldObject.metadata.?labels[?'watchword.dev/mesh'].orValue('disabled') == variables.mesh
  validations:
  - expression: variables.mesh in ['disabled', 'audit', 'enforce'] || variables.unchanged
    message: the label watchword.dev/mesh has an unknown value; write disabled, audit or enforce
---
{{ include "watchword.binding" "watchword-mesh-label" }}
