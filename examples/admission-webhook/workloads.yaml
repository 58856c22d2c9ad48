apiVersion: v1
kind: ServiceAccount
metadata: {name: webhook, namespace: gate}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: webhook, namespace: gate}
spec:
  selector: {matchLabels: {app: webhook}}
  template:
    metadata: {labels: {app: webhook}}
    spec:
      serviceAccountName: webhook
      containers:
      - name: webhook
        image: webhook
        ports: [{name: https, containerPort: 9443}, {name: metrics, containerPort: 8080}]
---
apiVersion: v1
kind: Service
metadata: {name: webhook, namespace: gate}
spec:
  selector: {app: webhook}
  ports: [{name: https, port: 443, targetPort: https}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: neighbour, namespace: gate}
spec:
  selector: {matchLabels: {app: neighbour}}
  template:
    metadata: {labels: {app: neighbour}}
    spec:
      containers: [{name: neighbour, image: neighbour}]
