apiVersion: v1
kind: Namespace
metadata:
  name: billing
  labels: {watchword.dev/mesh: enforce}
---
apiVersion: v1
kind: Namespace
metadata:
  name: shop
  labels: {watchword.dev/mesh: enforce}
---
apiVersion: v1
kind: Namespace
metadata: {name: monitoring}
---
# Whoever owns a namespace may give it any label. They cannot give it another's name.
apiVersion: v1
kind: Namespace
metadata:
  name: sandbox
  labels: {name: shop, watchword.dev/mesh: enforce}
