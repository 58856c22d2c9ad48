# The agents trust the roots in a TrustDomain's status. A role that may write every kind's status must not reach them.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: watchword-fetched-bundle
  labels: {{ include "watchword.labels" "api" }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [watchword.dev], apiVersions: [v1alpha1], resources: [trustdomains/status], operations: [UPDATE]}
  matchConditions:
  - name: not-from-the-issuer
    expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:watchword-issuer'
  validations:
  - expression: dyn(object).?status.?fetched == dyn(oldObject).?status.?fetched
    message: only the issuer writes status.fetched; to replace it, edit spec.bundle
---
{{ include "watchword.binding" "watchword-fetched-bundle" }}
