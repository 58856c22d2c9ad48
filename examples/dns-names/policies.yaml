# No pod of the shop may connect out, except to DNS. A rule with a name does not allow the look-up itself.
apiVersion: watchword.dev/v1alpha1
kind: IdentityPolicy
metadata: {name: egress, namespace: shop}
spec:
  isolate: [Egress]
  egress:
  - name: dns
    action: Allow
    to: [{service: {namespace: kube-system, name: kube-dns}}]
    ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 53}]
---
# The wildcard matches img.cdn.example.com and eu.img.cdn.example.com, but not cdn.example.com.
apiVersion: watchword.dev/v1alpha1
kind: IdentityPolicy
metadata: {name: web, namespace: shop}
spec:
  subject: {serviceAccounts: [web]}
  egress:
  - name: api
    action: Allow
    to: [{service: {namespace: shop, name: api}}]
  - name: images
    action: Allow
    to: [{domainName: "*.cdn.example.com"}]
    ports: [{port: 443}]
---
# Only api may call the payment provider, at whatever addresses it is given for that name.
apiVersion: watchword.dev/v1alpha1
kind: IdentityPolicy
metadata: {name: api, namespace: shop}
spec:
  subject: {serviceAccounts: [api]}
  ingress:
  - action: Allow
    from: [{serviceAccount: {namespace: shop, name: web}}]
    ports: [{port: http}]
  egress:
  - name: payments
    action: Allow
    to: [{domainName: api.example.com}]
    ports: [{port: 443}]
