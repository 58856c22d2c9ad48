apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: watchword-edit
  labels:
    app.kubernetes.io/name: watchword
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
- apiGroups: [watchword.dev]
  resources: [identitypolicies]
  verbs: [create, update, patch, delete, deletecollection]
---
# Kubernetes gives admin and edit all that view has.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: watchword-view
  labels:
    app.kubernetes.io/name: watchword
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
- apiGroups: [watchword.dev]
  resources: [identitypolicies, clusteridentitypolicies, trustdomains, addressclaims, flowrecords, namespacereports]
  verbs: [get, list, watch]
