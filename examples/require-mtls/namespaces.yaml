apiVersion: v1
kind: Namespace
metadata:
  name: shop
  labels: {watchword.dev/mesh: enforce}
---
# Not enrolled.
apiVersion: v1
kind: Namespace
metadata: {name: edge}
