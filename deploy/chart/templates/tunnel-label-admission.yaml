{{- if .Values.sharedTrustDomain }}
# RBAC cannot limit a patch to one label. Without this, the issuer could change the image of any pod.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: watchword-tunnel-label
  labels: {{ include "watchword.labels" "api" }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
  matchConditions:
  - name: from-the-issuer
    expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:watchword-issuer'
  variables:
  - {name: allowed, expression: "{'networking.istio.io/tunnel': 'http', 'watchword.dev/tunnel-label': 'set'}"}
  - {name: before, expression: "oldObject.metadata.?labels.orValue({})"}
  - {name: after, expression: "object.metadata.?labels.orValue({})"}
  validations:
  - expression: >-
      object.spec == oldObject.spec
      {{- range list "annotations" "finalizers" "ownerReferences" "generateName" }}
      && object.metadata.?{{ . }} == oldObject.metadata.?{{ . }}
      {{- end }}
    message: the issuer may change nothing of a pod but Istio's tunnel label and its marker
  # A label may appear or go only if it is one of those two, with that value. None may change its value.
  - expression: >-
      variables.after.all(key, key in variables.before ? variables.after[key] == variables.before[key] :
      key in variables.allowed && variables.after[key] == variables.allowed[key])
      && variables.before.all(key, key in variables.after ||
      key in variables.allowed && variables.before[key] == variables.allowed[key])
    message: the issuer may change nothing of a pod but Istio's tunnel label and its marker
  # The issuer's view of a pod can be behind. Without this, it could mark someone else's label, and later remove it.
  - expression: >-
      !('networking.istio.io/tunnel' in variables.before) || 'watchword.dev/tunnel-label' in variables.before ||
      variables.after == variables.before
    message: someone else has set this pod's tunnel label, so the issuer must leave it alone
---
{{ include "watchword.binding" "watchword-tunnel-label" }}
{{- end }}
