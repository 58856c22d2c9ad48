apiVersion: apps/v1
kind: Deployment
metadata:
  name: watchword-issuer
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "watchword.labels" "issuer" }}
spec:
  replicas: 2
  selector:
    matchLabels: {{ include "watchword.labels" "issuer" }}
  template:
    metadata:
      labels: {{ include "watchword.labels" "issuer" }}
    spec:
      {{- include "watchword.pod" . | nindent 6 }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") (.Values.issuer.nodeSelector | default dict) | toJson }}
      serviceAccountName: watchword-issuer
      priorityClassName: system-cluster-critical
      tolerations:
      {{- include "watchword.tolerations" . | nindent 6 }}
      {{- range .Values.issuer.tolerations }}
      - {{ toJson . }}
      {{- end }}
      affinity:
        {{- include "watchword.realNodes" . | nindent 8 }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{ include "watchword.labels" "issuer" }}
      containers:
      - name: issuer
        {{- include "watchword.container" . | nindent 8 }}
        args:
        - issuer
        - --system-namespace={{ .Release.Namespace }}
        - --trust-domain={{ .Values.trustDomain }}
        {{- if .Values.sharedTrustDomain }}
        - --shared-trust-domain
        {{- end }}
        - --certificate-lifetime={{ .Values.certificateLifetime }}
        - --health-dir=/health
        {{- range .Values.podNetworks }}
        - {{ print "--pod-network=" . | quote }}
        {{- end }}
        {{- range .Values.serviceNetworks }}
        - {{ print "--service-network=" . | quote }}
        {{- end }}
        {{- range .Values.nodeNetworks }}
        - {{ print "--node-network=" . | quote }}
        {{- end }}
        {{- range .Values.unenrolledRuntimeClasses }}
        - --unenrolled-runtime-class={{ . }}
        {{- end }}
        {{- with .Values.caSecret }}
        - --ca-secret={{ . }}
        {{- end }}
        {{- with include "watchword.bundleServer" . | fromJson }}
        {{- if .enabled }}
        - --bundle-server={{ .profile }}
        - --bundle-refresh-hint={{ .refreshHint }}
        {{- end }}
        {{- end }}
        {{- with include "watchword.flowRecord" . | fromJson }}
        - --flow-retention-days={{ int .retentionDays }}
        - --flow-record-mebibytes={{ int .maxMebibytes }}
        - --flow-record-interval={{ include "watchword.seconds" .reportInterval | atoi | min 10 }}s
        {{- if not .enabled }}
        - --no-flow-record
        {{- end }}
        {{- if not .events }}
        - --no-denial-events
        {{- end }}
        {{- end }}
        securityContext:
          {{- include "watchword.unprivileged" . | nindent 10 }}
        resources: {{ .Values.issuer.resources | default dict | toJson }}
        {{- include "watchword.probes" (dict "given" .Values.issuer.probes "readinessPeriod" 5) | trim | nindent 8 }}
        volumeMounts:
        - {name: health, mountPath: /health}
      volumes:
      - name: health
        emptyDir: {medium: Memory, sizeLimit: 1Mi}
