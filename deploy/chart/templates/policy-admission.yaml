{{- range include "watchword.kinds" . | fromYamlArray }}
{{- $schema := include (print "watchword.schema." .kind) . | fromYaml }}
{{- $nullable := dict }}
---
# What the CRD's own rules cannot see, or cannot afford.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: watchword-{{ .plural }}
  labels: {{ include "watchword.labels" "api" }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [watchword.dev], apiVersions: [v1alpha1], resources: [{{ .plural }}], operations: [CREATE, UPDATE]}
  matchConditions:
  # A bad policy that is already stored must still be able to lose a finalizer.
  - name: more-than-metadata-changes
    expression: oldObject == null || object.metadata.generation != oldObject.metadata.generation
  variables:
  - {name: policy, expression: dyn(object)}
  {{- if .policy }}
  - name: applied
    expression: variables.policy.metadata.?annotations[?'kubectl.kubernetes.io/last-applied-configuration'].orValue('')
  - name: appliedBefore
    expression: >-
      oldObject == null ? '' :
      dyn(oldObject).metadata.?annotations[?'kubectl.kubernetes.io/last-applied-configuration'].orValue('')
  {{- else }}
  - {name: bundle, expression: "variables.policy.spec.?bundle.orValue('{}')"}
  - {name: ca, expression: "variables.policy.spec.?bundleEndpoint.?ca.orValue('-----BEGIN CERTIFICATE-----')"}
  {{- end }}
  validations:
  {{- include "watchword.strictness" (dict "schema" $schema "path" "" "value" "variables.policy" "every" "@" "gather" "@" "nullable" $nullable) | trim | nindent 2 }}
  {{- if .policy }}
  # kubectl apply removes a field with no value before it sends the policy, but shows it in an annotation.
  - expression: >-
      variables.applied == variables.appliedBefore ||
      !variables.applied.matches('"({{ keys $nullable | sortAlpha | join "|" }})":null')
    message: one of {{ keys $nullable | sortAlpha | join ", " }} has no value; fill it in or leave it out
  {{- range list "ingress" "egress" }}
  # A port is left if the range is longer than the list, or starts with one, or has one just after an exception.
  - expression: >-
      variables.policy.spec.?{{ . }}.orValue([]).all(rule, !has(rule.ports) || rule.ports == null ||
      rule.ports.all(entry, !has(entry.except) || entry.except == null || !has(entry.port) || entry.port == null ||
      entry.?endPort.orValue(entry.port) - entry.port >= size(entry.except) || !(entry.port in entry.except) ||
      entry.except.exists(port, port < entry.?endPort.orValue(entry.port) && !(port + 1 in entry.except))))
    message: spec.{{ . }}[].ports[].except leaves no port; remove the whole entry
  {{- end }}
  {{- else }}
  {{- if not $.Values.sharedTrustDomain }}
  - expression: object.metadata.name != {{ squote $.Values.trustDomain }}
    message: >-
      metadata.name is the local trust domain's, for which no foreign root may vouch; to share it, set
      sharedTrustDomain in the chart
  {{- end }}
  - expression: object.metadata.name == {{ squote $.Values.trustDomain }} || !variables.policy.spec.?ambient.orValue(false)
    message: spec.ambient is only for the local trust domain; write {{ $.Values.trustDomain }} as metadata.name
  # A CRD's own rule would quote the text in its refusal.
  - expression: "!variables.bundle.contains('PRIVATE KEY')"
    message: spec.bundle holds a private key, which must now count as disclosed
  - expression: variables.bundle.contains('-----BEGIN') || variables.bundle.contains('{')
    message: spec.bundle is neither PEM certificates nor a JSON Web Key Set
  - expression: >-
      size(variables.bundle.split('-----BEGIN')) == size(variables.bundle.split('-----END'))
    message: spec.bundle ends in the middle of a PEM block
  - expression: >-
      has(variables.policy.spec.bundle) ||
      !variables.policy.spec.?bundleEndpoint.?spiffeID.orValue('').startsWith('spiffe://' + object.metadata.name + '/')
    message: spec.bundle is required; write its present roots, by which the endpoint's first reply is authenticated
  - expression: "!variables.ca.contains('PRIVATE KEY')"
    message: spec.bundleEndpoint.ca holds a private key, which must now count as disclosed
  - expression: variables.ca.contains('-----BEGIN CERTIFICATE-----')
    message: spec.bundleEndpoint.ca holds no PEM certificate; leave it out to trust the public CAs
  {{- end }}
---
{{ include "watchword.binding" (print "watchword-" .plural) }}
{{- end }}
