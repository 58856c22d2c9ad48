# Every tenant may read one Lease, which says whether the NamespaceReports are up to date. It holds only a time and UIDs.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: watchword-excerpt-heartbeat
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "watchword.labels" "issuer" }}
rules:
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [watchword-namespace-reports]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: watchword-excerpt-heartbeat
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "watchword.labels" "issuer" }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: watchword-excerpt-heartbeat}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
