{{- /* The account is a hook too, so the right to delete the agents exists only during an uninstall. */ -}}
{{- $hook := dict "helm.sh/hook" "pre-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" -}}
{{ include "watchword.account" (dict "component" "cleanup" "namespace" .Release.Namespace "roles" (list "Role") "annotations" $hook) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: watchword-cleanup
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "watchword.labels" "cleanup" }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "-1") $hook | toJson }}
rules:
- apiGroups: [apps]
  resources: [daemonsets]
  resourceNames: [watchword-agent]
  verbs: [get, delete]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: watchword-cleanup
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "watchword.labels" "cleanup" }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{ include "watchword.labels" "cleanup" }}
    spec:
      {{- include "watchword.pod" . | nindent 6 }}
      nodeSelector: {kubernetes.io/os: linux}
      serviceAccountName: watchword-cleanup
      restartPolicy: Never
      tolerations:
      {{- include "watchword.tolerations" . | nindent 6 }}
      containers:
      - name: cleanup
        {{- include "watchword.container" . | nindent 8 }}
        args: [cleanup, --every-node, --system-namespace={{ .Release.Namespace }}]
        securityContext:
          {{- include "watchword.unprivileged" . | nindent 10 }}
        resources: {{ .Values.issuer.resources | default dict | toJson }}
