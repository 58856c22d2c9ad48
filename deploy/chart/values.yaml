image: localhost/watchword:dev
imagePullPolicy: IfNotPresent
imagePullSecrets: []  # such as [{name: registry}]

# generic, aks, eks, gke, k3s, microk8s, openshift, rke2 or talos. It chooses the defaults of the values that are
# commented out in this file. files/platforms.yaml lists them.
platform: generic
# criticalPodQuota: false  # a ResourceQuota for the critical priority classes, which GKE demands
# securityContextConstraints: false  # for OpenShift

# Pods are named spiffe://TRUST_DOMAIN/ns/NAMESPACE/sa/SERVICE_ACCOUNT.
trustDomain: cluster.local
# Accept a TrustDomain of that same name, for Istio or another cluster. Whoever may write one can then vouch for any
# local identity. The issuer also gets the right to put Istio's tunnel label on pods.
sharedTrustDomain: false
# How long a workload's certificate lasts, such as 30s, 10m or 1h30m.
certificateLifetime: 24h
# A Secret of the release's namespace with your own CA, as cert-manager writes it. Empty: the issuer makes a CA.
caSecret: ""

# The CIDRs of pods and of Services, where the cluster's own objects do not give them.
podNetworks: []
serviceNetworks: []
# The CIDRs in which any node may claim addresses, such as its tunnel's. Each may always claim within its podCIDRs.
nodeNetworks: []

# RuntimeClasses, such as Kata's or gVisor's, whose pods are never enrolled. Their traffic goes round a pod's capture.
# Such pods get no certificate and are policed by address, and their namespace's default deny still holds.
unenrolledRuntimeClasses: []

# enforce, or observe to log what the node table would drop and let it pass.
nodeTable: enforce
# Which pods also get the rules in their own network namespace: auto, on or off. With auto, those whose traffic is not
# proven to pass the node's rules, as under a CNI that redirects packets with eBPF.
podTables: auto
# Which of a node's traffic may always reach that node's pods: all, or only the kubelet's.
nodeTraffic: all
# How long proxied connections get to finish at uninstall, or at an upgrade if they cannot be handed over.
drainTimeout: 30s

# For each pod and direction: connects that wait for an answer, TLS handshakes at once, and proxied connections.
limits: {heldSyns: 1024, handshakes: 64, connections: 16384}
# Between the TCP keepalives of a silent tunnel. Keep it below the time after which your network forgets a flow.
keepaliveSeconds: 60
# The connections with a peer that has gone dark are reset within this long. At least 5s.
peerTimeout: 30s
# Lines a second, for each event, source and verdict. 0 is no limit.
logRate: 500

# The lasting record of who has talked to whom, which `watchword flows` and `watchword suggest` read.
flowRecord:
  enabled: true
  retentionDays: 30  # a flow is forgotten once it has not been seen for this long
  maxMebibytes: 64  # of all records together, in etcd. One namespace may use a quarter
  reportInterval: 1m  # the least time between two reports of one node
  events: true  # a Kubernetes Event for each denial, merged and limited

# For rules that allow egress by DNS name. Only the answers of these Services and addresses open anything.
dns:
  # services: [kube-system/kube-dns]  # by default, the Service that defaultDeny.dns names
  # resolvers: [169.254.20.10]  # such as a cache on each node
  # A pod may dial an address for its TTL, or for ttlFloor if that is longer, and then for grace.
  ttlFloor: 1m
  grace: 1m

# Deny every pod, in both directions, what no policy allows, but for DNS. Try mode Audit first.
defaultDeny:
  enabled: false
  mode: Enforce
  exceptNamespaces: [kube-system]  # that of DNS is always left out
  dns:
    # namespace: kube-system
    # service: kube-dns
    # port: 53  # the pods' own
    networks: []  # of a cache on each node, such as [169.254.20.10/32]
    # For the Admin tier's Allow, which is made where the cluster has ClusterNetworkPolicy or AdminNetworkPolicy.
    # podLabels: {k8s-app: kube-dns}
    priority: 10

# Prometheus metrics, on each node's address. A caller needs a token with the audience watchword-metrics.
metrics:
  enabled: true
  port: 9755
  readers: []  # the ServiceAccounts that may read them, such as [{namespace: monitoring, name: prometheus}]
  # The token comes from a scrape class of your Prometheus, or from the key `token` of a Secret in this namespace.
  podMonitor: {enabled: false, scrapeClass: "", tokenSecret: ""}
  prometheusRule: {enabled: false}
  operatorLabels: {}  # by which your Prometheus selects those two
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

# Where the container runtime keeps these on each node.
cni: {}
  # binDir: /opt/cni/bin
  # confDir: /etc/cni/net.d
# netnsDir: /var/run/netns

# No limits: while an agent is throttled or restarts, new connections and changes of policy wait.
agent:
  resources:
    requests: {cpu: 100m, memory: 192Mi}
  # startup, readiness and liveness each take initialDelaySeconds, periodSeconds, timeoutSeconds and failureThreshold.
  probes: {}  # such as {startup: {failureThreshold: 600}}
  # seLinuxType: ""  # spc_t where SELinux is enforced; the relay gets it too
# No limits: a throttled relay slows every meshed connection of its node, and a killed one resets them.
relay:
  resources:
    requests: {cpu: 100m, memory: 64Mi}
issuer:
  # Its nodes can read the CA's key. Keep it to those that you trust most.
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 20m, memory: 128Mi}
  probes: {}  # as for the agent

# A SPIFFE bundle endpoint, from which partners fetch this cluster's roots. It has no access to the CA's key.
bundleServer:
  enabled: false
  profile: https_spiffe  # or https_web, which needs tlsSecret
  tlsSecret: ""  # a Secret of the release's namespace with tls.crt and tls.key
  refreshHint: 5m  # how often partners are asked to poll, from 1s to 1h
  service: {type: ClusterIP, port: 443, annotations: {}}
  # Its nodes can hand partners any roots. Keep it to those that you trust most.
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 10m, memory: 128Mi}
  probes: {}  # as for the agent
