{{- $findsKubelet := eq .Values.nodeTraffic "kubelet" -}}
{{- $platform := include "watchword.platform" . | fromJson -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: watchword-agent
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "watchword.labels" "agent" }}
spec:
  selector:
    matchLabels: {{ include "watchword.labels" "agent" }}
  updateStrategy:
    type: RollingUpdate
    # The new agent starts beside the old one, and takes over its connections.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {{ include "watchword.labels" "agent" }}
      annotations: {kubectl.kubernetes.io/default-container: agent}
    spec:
      {{- include "watchword.pod" . | nindent 6 }}
      {{- if $findsKubelet }}
      hostPID: true
      {{- end }}
      nodeSelector: {kubernetes.io/os: linux}
      affinity:
        {{- include "watchword.realNodes" . | nindent 8 }}
      serviceAccountName: watchword-agent
      priorityClassName: system-node-critical
      tolerations:
      - operator: Exists
      terminationGracePeriodSeconds: {{ include "watchword.seconds" .Values.drainTimeout | add 30 }}
      containers:
      - name: agent
        {{- include "watchword.container" . | nindent 8 }}
        args:
        - agent
        - --node=$(NODE_NAME)
        - --system-namespace={{ .Release.Namespace }}
        - --trust-domain={{ .Values.trustDomain }}
        {{- if .Values.sharedTrustDomain }}
        - --shared-trust-domain
        {{- end }}
        {{- range .Values.podNetworks }}
        - --pod-network={{ . }}
        {{- end }}
        {{- range .Values.serviceNetworks }}
        - --service-network={{ . }}
        {{- end }}
        {{- range .Values.nodeNetworks }}
        - {{ print "--node-network=" . | quote }}
        {{- end }}
        {{- range .Values.unenrolledRuntimeClasses }}
        - --unenrolled-runtime-class={{ . }}
        {{- end }}
        - --node-table={{ .Values.nodeTable }}
        {{- /* YAML reads a bare on or off as a boolean. After an upgrade with --reuse-values the value is absent. */}}
        - --pod-tables={{ kindIs "bool" .Values.podTables | ternary (ternary "on" "off" (eq (toString .Values.podTables) "true")) (.Values.podTables | default "auto") }}
        - --node-traffic={{ .Values.nodeTraffic }}
        - {{ print "--netns-dir=" $platform.netnsDir | quote }}
        - --cni-bin-dir=/host/cni/bin
        - --cni-conf-dir=/host/cni/conf
        - --max-held-syns={{ int .Values.limits.heldSyns }}
        - --max-handshakes={{ int .Values.limits.handshakes }}
        - --max-connections={{ int .Values.limits.connections }}
        - --keepalive-seconds={{ int .Values.keepaliveSeconds }}
        - --peer-timeout={{ .Values.peerTimeout | default "30s" }}
        {{- range include "watchword.dnsFlags" . | fromJsonArray }}
        - {{ quote . }}
        {{- end }}
        - --log-rate={{ int .Values.logRate }}
        {{- with include "watchword.flowRecord" . | fromJson }}
        - --flow-report-interval={{ .reportInterval }}
        {{- if not .enabled }}
        - --no-flow-record
        {{- end }}
        {{- end }}
        {{- if .Values.metrics.enabled }}
        - --metrics-address=[$(NODE_IP)]:{{ int .Values.metrics.port }}
        {{- end }}
        - --relay-name=$(POD_UID)
        - --take-over
        - --health-dir=/health
        - --drain-timeout={{ .Values.drainTimeout }}
        env:
        - name: NODE_NAME
          valueFrom:
            fieldRef: {fieldPath: spec.nodeName}
        - name: NODE_IP
          valueFrom:
            fieldRef: {fieldPath: status.hostIP}
        - name: POD_UID
          valueFrom:
            fieldRef: {fieldPath: metadata.uid}
        securityContext:
          capabilities: {drop: [ALL], add: {{ include "watchword.capabilities" . }}}
          {{- include "watchword.onNode" . | nindent 10 }}
        resources: {{ .Values.agent.resources | default dict | toJson }}
        {{- include "watchword.probes" (dict "given" .Values.agent.probes "readinessPeriod" 2) | trim | nindent 8 }}
        volumeMounts:
        - {name: run, mountPath: /run/watchword}
        # At its own path, which is what the runtime tells the CNI plugin. Propagation brings in later pods.
        - {name: netns, mountPath: {{ quote $platform.netnsDir }}, readOnly: true, mountPropagation: HostToContainer}
        - {name: cni-bin, mountPath: /host/cni/bin}
        - {name: cni-conf, mountPath: /host/cni/conf}
        - {name: health, mountPath: /health}
      # It carries the connections, so that they outlive the agent's container. It has no probe, since a restart would
      # reset them all. The agent is unready while the relay does not answer.
      - name: relay
        {{- include "watchword.container" . | nindent 8 }}
        # During a hand-over a node has two relays, so each is named for its pod.
        args: [relay, --name=$(POD_UID)]
        env:
        - name: POD_UID
          valueFrom:
            fieldRef: {fieldPath: metadata.uid}
        securityContext:
          capabilities: {drop: [ALL], add: {{ include "watchword.relayCapabilities" . }}}
          {{- include "watchword.onNode" . | nindent 10 }}
        {{- /* After an upgrade with --reuse-values the value is absent. */}}
        resources: {{ (.Values.relay | default dict).resources | default (dict "requests" (dict "cpu" "100m" "memory" "64Mi")) | toJson }}
        volumeMounts:
        - {name: run, mountPath: /run/watchword}
      volumes:
      - name: run
        hostPath: {path: /run/watchword, type: DirectoryOrCreate}
      - name: netns
        hostPath: {path: {{ quote $platform.netnsDir }}, type: DirectoryOrCreate}
      # These two must exist: a plugin put where the runtime does not look would leave new pods unguarded.
      - name: cni-bin
        hostPath: {path: {{ get $platform "cni.binDir" | quote }}, type: Directory}
      - name: cni-conf
        hostPath: {path: {{ get $platform "cni.confDir" | quote }}, type: Directory}
      - name: health
        emptyDir: {medium: Memory, sizeLimit: 1Mi}
