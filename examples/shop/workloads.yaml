# A small shop on two nodes. The lab would make up the nodes and addresses; they are written out so that the docs can
# name them.
apiVersion: v1
kind: Namespace
metadata:
  name: shop
  labels: {watchword.dev/mesh: enforce}
---
apiVersion: v1
kind: Node
metadata: {name: node-a}
spec: {podCIDR: 10.244.1.0/24}
---
apiVersion: v1
kind: Node
metadata: {name: node-b}
spec: {podCIDR: 10.244.2.0/24}
---
apiVersion: v1
kind: Pod
metadata: {name: web, namespace: shop, labels: {app: web}}
spec:
  serviceAccountName: web
  nodeName: node-a
  containers: [{name: web, image: web, ports: [{name: http, containerPort: 8080}]}]
status: {podIP: 10.244.1.10}
---
apiVersion: v1
kind: Pod
metadata: {name: api, namespace: shop, labels: {app: api}}
spec:
  serviceAccountName: api
  nodeName: node-b
  containers: [{name: api, image: api, ports: [{name: http, containerPort: 8080}]}]
status: {podIP: 10.244.2.10}
---
apiVersion: v1
kind: Pod
metadata: {name: db, namespace: shop, labels: {app: db}}
spec:
  serviceAccountName: db
  nodeName: node-a
  containers: [{name: db, image: db, ports: [{name: sql, containerPort: 5432}, {name: admin, containerPort: 9090}]}]
status: {podIP: 10.244.1.11}
---
# Anyone who may create a pod can give it the API's label. They cannot give it the API's certificate.
apiVersion: v1
kind: Pod
metadata: {name: impostor, namespace: shop, labels: {app: api}}
spec:
  nodeName: node-b
  containers: [{name: shell, image: shell}]
status: {podIP: 10.244.2.11}
