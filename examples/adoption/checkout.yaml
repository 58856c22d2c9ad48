# The store's one caller of the outside. example.com stands for a payment provider, whose addresses change.
apiVersion: v1
kind: ServiceAccount
metadata: {name: checkout, namespace: store}
---
# It waits until the provider first answers, and then logs ok or FAILED for each request.
apiVersion: apps/v1
kind: Deployment
metadata: {name: checkout, namespace: store}
spec:
  selector: {matchLabels: {app: checkout}}
  template:
    metadata: {labels: {app: checkout}}
    spec:
      serviceAccountName: checkout
      terminationGracePeriodSeconds: 1
      containers:
      - name: main
        image: busybox:1.37
        command: [sh, -c]
        args:
        - |
          pay() { timeout 30 wget -qO /dev/null http://example.com/; }
          until pay 2>/dev/null; do sleep 1; done
          while sleep 1; do pay && echo ok || echo FAILED; done
