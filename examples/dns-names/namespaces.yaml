apiVersion: v1
kind: Namespace
metadata:
  name: shop
  labels: {watchword.dev/mesh: enforce}
