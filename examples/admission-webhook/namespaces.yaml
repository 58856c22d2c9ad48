apiVersion: v1
kind: Namespace
metadata:
  name: gate
  labels: {watchword.dev/mesh: enforce}
