apiVersion: v1
kind: Namespace
metadata:
  name: media
  labels: {watchword.dev/mesh: enforce}
