# Istio policies for the workloads in this folder. `watchword import -f examples/import` translates them.
apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata: {name: default, namespace: shop}
spec:
  mtls: {mode: STRICT}
---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: db, namespace: shop}
spec:
  selector: {matchLabels: {app: db}}
  rules:
  - from: [{source: {principals: [cluster.local/ns/shop/sa/api]}}]
    to: [{operation: {ports: ["5432"]}}]
  - from: [{source: {namespaces: [monitoring]}}]
    to: [{operation: {ports: ["9187"], paths: [/metrics]}}]
