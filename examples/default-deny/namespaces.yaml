apiVersion: v1
kind: Namespace
metadata:
  name: shop
  labels: {watchword.dev/mesh: enforce}
---
apiVersion: v1
kind: Namespace
metadata: {name: vault}
