apiVersion: watchword.dev/v1alpha1
kind: IdentityPolicy
metadata: {name: ledger, namespace: billing}
spec:
  subject: {serviceAccounts: [ledger]}
  ingress:
  - name: shop
    action: Allow
    from: [{namespace: shop}]
    ports: [{port: http}]
  - name: monitoring
    action: Allow
    from: [{namespace: monitoring}]
    ports: [{port: metrics}]
    allowPlaintext: true  # monitoring is not enrolled, so it has no certificate to show
