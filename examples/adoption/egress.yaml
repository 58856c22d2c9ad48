# Logs every connection of the store's pods that an egress default deny would stop. With mode Enforce, it stops them.
apiVersion: watchword.dev/v1alpha1
kind: IdentityPolicy
metadata: {name: egress, namespace: store}
spec: {mode: Audit, isolate: [Egress]}
