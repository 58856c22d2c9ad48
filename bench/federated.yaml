# For HBONE, in place of the policies in cluster.yaml. The client is in another cluster, where no label can be seen.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: server, namespace: bench}
spec:
  podSelector: {matchLabels: {app: server}}
  ingress:
  - from: [{ipBlock: {cidr: 10.244.1.0/24}}]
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
    from: [{spiffeID: "spiffe://node-a.example/ns/bench/sa/client"}]
