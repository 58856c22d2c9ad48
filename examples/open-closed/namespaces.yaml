# Closed admits only the namespace's own pods.
apiVersion: v1
kind: Namespace
metadata:
  name: billing
  annotations: {net.alpha.kubernetes.io/access-policy: Closed}
---
# Open admits every pod. Outside addresses are left to the default, which enforce makes deny.
apiVersion: v1
kind: Namespace
metadata:
  name: catalogue
  labels: {watchword.dev/mesh: enforce}
  annotations: {net.alpha.kubernetes.io/access-policy: Open}
