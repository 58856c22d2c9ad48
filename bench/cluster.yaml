apiVersion: v1
kind: Node
metadata: {name: node-a}
spec: {podCIDRs: [10.244.1.0/24]}
status: {addresses: [{type: InternalIP, address: 172.18.0.2}]}
---
apiVersion: v1
kind: Node
metadata: {name: node-b}
spec: {podCIDRs: [10.244.2.0/24]}
status: {addresses: [{type: InternalIP, address: 172.18.0.3}]}
---
apiVersion: v1
kind: Pod
metadata: {name: client, namespace: bench, labels: {app: client}}
spec: {nodeName: node-a, serviceAccountName: client, containers: [{name: main}]}
status: {phase: Running, podIPs: [{ip: 10.244.1.10}]}
---
apiVersion: v1
kind: Pod
metadata: {name: server, namespace: bench, labels: {app: server}}
spec: {nodeName: node-b, serviceAccountName: server, containers: [{name: main}]}
status: {phase: Running, podIPs: [{ip: 10.244.2.10}]}
---
# Only Watchword gets what follows.
apiVersion: v1
kind: Namespace
metadata: {name: bench, labels: {watchword.dev/mesh: enforce}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: server, namespace: bench}
spec:
  podSelector: {matchLabels: {app: server}}
  ingress:
  - from: [{podSelector: {matchLabels: {app: client}}}]
    ports: [{port: 5201}, {port: 7007}, {port: 8080}, {port: 11111}]
---
apiVersion: watchword.dev/v1alpha1
kind: IdentityPolicy
metadata: {name: server, namespace: bench}
spec:
  subject: {serviceAccounts: [server]}
  isolate: [Ingress]
  ingress:
  - name: client
    action: Allow
    from: [{serviceAccount: {namespace: bench, name: client}}]
