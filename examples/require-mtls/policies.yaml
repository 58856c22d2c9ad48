# No tenant's Allow can open this. The exception admits no one by itself: it only leaves the choice to the tenant.
apiVersion: watchword.dev/v1alpha1
kind: ClusterIdentityPolicy
metadata: {name: require-mtls}
spec:
  subject: {namespaces: [shop]}
  ingress:
  - name: plaintext
    action: Deny
    from: [{group: Plaintext}]
    exceptFrom: [{serviceAccount: {namespace: edge, name: ingress}}]
---
apiVersion: watchword.dev/v1alpha1
kind: IdentityPolicy
metadata: {name: web, namespace: shop}
spec:
  subject: {serviceAccounts: [web]}
  ingress:
  - name: everyone
    action: Allow
    from: [{group: Anyone}]
    ports: [{port: http}]
