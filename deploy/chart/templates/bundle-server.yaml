{{- $server := include "watchword.bundleServer" . | fromJson }}
{{- if $server.enabled }}
{{- $isWeb := eq $server.profile "https_web" }}
{{- if ne $isWeb (not (empty $server.tlsSecret)) }}
{{- fail "bundleServer.profile https_web and bundleServer.tlsSecret go together" }}
{{- end }}
{{- if and $isWeb (has $server.tlsSecret (list "watchword-ca" "watchword-ca-rotation" .Values.caSecret)) }}
{{- fail "bundleServer.tlsSecret holds the CA's key, which the bundle server must not have" }}
{{- end }}
{{- $hint := include "watchword.seconds" $server.refreshHint | int }}
{{- if or (lt $hint 1) (gt $hint 3600) }}
{{- fail "bundleServer.refreshHint must be from 1s to 1h" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: watchword-bundle-server
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "watchword.labels" "bundle-server" }}
spec:
  replicas: 2
  selector:
    matchLabels: {{ include "watchword.labels" "bundle-server" }}
  template:
    metadata:
      labels: {{ include "watchword.labels" "bundle-server" }}
    spec:
      # It takes connections from outside, so unlike Watchword's other pods it stays off the host's network.
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") ($server.nodeSelector | default dict) | toJson }}
      serviceAccountName: watchword-bundle-server
      tolerations: {{ $server.tolerations | default list | toJson }}
      affinity:
        {{- include "watchword.realNodes" . | nindent 8 }}
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {{ include "watchword.labels" "bundle-server" }}
      containers:
      - name: bundle-server
        {{- include "watchword.container" . | nindent 8 }}
        args:
        - bundle-server
        - --system-namespace={{ .Release.Namespace }}
        - --trust-domain={{ .Values.trustDomain }}
        - --profile={{ $server.profile }}
        - --refresh-hint={{ $server.refreshHint }}
        - --port=8443
        - --health-dir=/health
        {{- if $isWeb }}
        - --tls-dir=/tls
        {{- end }}
        ports:
        - {name: https, containerPort: 8443}
        securityContext:
          {{- include "watchword.unprivileged" . | nindent 10 }}
        resources: {{ toJson $server.resources }}
        {{- include "watchword.probes" (dict "given" $server.probes "readinessPeriod" 5) | trim | nindent 8 }}
        volumeMounts:
        - {name: health, mountPath: /health}
        {{- if $isWeb }}
        - {name: tls, mountPath: /tls, readOnly: true}
        {{- end }}
      volumes:
      - name: health
        emptyDir: {medium: Memory, sizeLimit: 1Mi}
      {{- if $isWeb }}
      - name: tls
        secret: {secretName: {{ quote $server.tlsSecret }}}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: watchword-bundle-server
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "watchword.labels" "bundle-server" }}
  {{- with $server.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ $server.service.type }}
  selector: {{ include "watchword.labels" "bundle-server" }}
  ports:
  - {name: https, port: {{ int $server.service.port }}, targetPort: https}
---
# This opens a default deny, for partners and for the API server, whose addresses and port the chart does not know.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: watchword-bundle-server
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "watchword.labels" "bundle-server" }}
spec:
  podSelector:
    matchLabels: {{ include "watchword.labels" "bundle-server" }}
  policyTypes: [Ingress, Egress]
  ingress:
  - ports: [{protocol: TCP, port: 8443}]
  egress:
  - ports: [{protocol: TCP}]
---
# The server records here which roots each partner has fetched. RBAC cannot limit create to a name, so the chart makes it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: watchword-bundle-fetches
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "watchword.labels" "bundle-server" }}
---
{{ include "watchword.account" (dict "component" "bundle-server" "namespace" .Release.Namespace "roles" (list "ClusterRole" "Role")) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: watchword-bundle-server
  labels: {{ include "watchword.labels" "bundle-server" }}
rules:
- apiGroups: [watchword.dev]
  resources: [trustdomains]
  verbs: [list, watch]
{{- if not $isWeb }}
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests]
  verbs: [create, get]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: watchword-bundle-server
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "watchword.labels" "bundle-server" }}
rules:
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [watchword-trust-bundle]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [watchword-bundle-fetches]
  verbs: [patch]
{{- end }}
