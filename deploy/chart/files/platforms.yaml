# What the value `platform` sets. Each key is the path of a chart value, which wins if it is given.
# The defaults are here and not in values.yaml, where a template could not tell them from what a user has set.
generic:
  cni.binDir: /opt/cni/bin
  cni.confDir: /etc/cni/net.d
  netnsDir: /var/run/netns
  agent.seLinuxType: ""
  criticalPodQuota: false
  securityContextConstraints: false
  dns.resolvers: [169.254.20.10]
  defaultDeny.dns.namespace: kube-system
  defaultDeny.dns.service: kube-dns
  defaultDeny.dns.port: 53
  defaultDeny.dns.podLabels: {k8s-app: kube-dns}
aks: {}
eks: {}
gke:
  cni.binDir: /home/kubernetes/bin
  criticalPodQuota: true
k3s:
  cni.binDir: /var/lib/rancher/k3s/data/cni
  cni.confDir: /var/lib/rancher/k3s/agent/etc/cni/net.d
  agent.seLinuxType: spc_t
microk8s:
  cni.binDir: /var/snap/microk8s/current/opt/cni/bin
  cni.confDir: /var/snap/microk8s/current/args/cni-network
openshift:
  cni.binDir: /var/lib/cni/bin
  cni.confDir: /etc/kubernetes/cni/net.d
  agent.seLinuxType: spc_t
  securityContextConstraints: true
  defaultDeny.dns.namespace: openshift-dns
  defaultDeny.dns.service: dns-default
  defaultDeny.dns.port: 5353
  defaultDeny.dns.podLabels: {dns.operator.openshift.io/daemonset-dns: default}
rke2:
  agent.seLinuxType: spc_t
  defaultDeny.dns.service: rke2-coredns-rke2-coredns
talos: {}
