image: localhost/watchword:dev
imagePullPolicy: IfNotPresent
imagePullSecrets: []  # such as [{name: registry}]

# Pods are named spiffe://TRUST_DOMAIN/ns/NAMESPACE/sa/SERVICE_ACCOUNT.
trustDomain: cluster.local
# How long a workload's certificate lasts, such as 30s, 10m or 1h30m.
certificateLifetime: 24h
# A Secret of the release's namespace with your own CA, as cert-manager writes it. Empty: the issuer makes a CA.
caSecret: ""

# The CIDRs from which pods and Services get their addresses.
podNetworks: []
serviceNetworks: []

# enforce or observe.
nodeTable: enforce
# How long a stopping agent lets open connections finish.
drainTimeout: 30s

# Where the container runtime keeps these on each node.
cni:
  binDir: /opt/cni/bin
  confDir: /etc/cni/net.d
netnsDir: /var/run/netns

# No limits: a throttled or killed agent would stall every meshed connection of its node.
agent:
  resources:
    requests: {cpu: 100m, memory: 192Mi}
issuer:
  resources:
    requests: {cpu: 20m, memory: 128Mi}
