apiVersion: v1
kind: ServiceAccount
metadata: {name: client, namespace: media}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: client, namespace: media}
spec:
  selector: {matchLabels: {app: client}}
  template:
    metadata: {labels: {app: client}}
    spec:
      serviceAccountName: client
      containers: [{name: client, image: client}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: store, namespace: media}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: store, namespace: media}
spec:
  serviceName: store
  selector: {matchLabels: {app: store}}
  template:
    metadata: {labels: {app: store}}
    spec:
      serviceAccountName: store
      containers:
      - name: store
        image: store
        ports: [{name: data, containerPort: 6000}, {name: redis, containerPort: 6379}]
---
apiVersion: v1
kind: Service
metadata: {name: store, namespace: media}
spec:
  selector: {app: store}
  ports: [{name: data, port: 6000}, {name: redis, port: 6379}]
