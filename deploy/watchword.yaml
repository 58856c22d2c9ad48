# Made from deploy/chart by scripts/manifest. Do not edit.
apiVersion: v1
kind: Namespace
metadata:
  name: watchword
  labels:
    pod-security.kubernetes.io/enforce: privileged  # for the host's network and folders
---
# Source: watchword/templates/agent-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: watchword-agent
  namespace: "watchword"
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: agent}
---
# Source: watchword/templates/issuer-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: watchword-issuer
  namespace: "watchword"
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: issuer}
---
# Source: watchword/templates/address-claims.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: addressclaims.watchword.dev
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  group: watchword.dev
  scope: Cluster
  names: {kind: AddressClaim, singular: addressclaim, plural: addressclaims, shortNames: [aclaim]}
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - {name: Addresses, type: string, jsonPath: .spec.addresses}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        description: >-
          Addresses that a node has and its Node does not list, such as its tunnel's. The node's agent writes this, and
          names it for the Node.
        type: object
        required: [spec]
        properties:
          spec:
            type: object
            properties:
              addresses:
                description: The group Nodes matches each, if it is in the Node's podCIDRs or in the chart's nodeNetworks.
                type: array
                maxItems: 8
                items: {type: string, maxLength: 45}
---
# Source: watchword/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: identitypolicies.watchword.dev
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
  annotations:
    helm.sh/resource-policy: keep  # deleting a CRD deletes every object of its kind
spec:
  group: watchword.dev
  scope: Namespaced
  names:
    kind: IdentityPolicy
    singular: identitypolicy
    plural: identitypolicies
    shortNames: [idp]
    categories: [watchword]
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - {name: Mode, type: string, jsonPath: .spec.mode}
    - {name: Accepted, type: string, jsonPath: '.status.conditions[?(@.type=="Accepted")].status'}
    - {name: ReferencesResolved, type: string, jsonPath: '.status.conditions[?(@.type=="ReferencesResolved")].status'}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        description: Allows or denies connections of this namespace's pods, by the identity of the peer.
        type: object
        x-kubernetes-preserve-unknown-fields: true
        required: [spec]
        properties:
          apiVersion: {type: string}
          kind: {type: string}
          metadata: {type: object}
          status:
            description: What Watchword made of the object.
            type: object
            properties:
              conditions:
                description: Accepted says whether the policy could be read, ReferencesResolved whether what it names exists.
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [type]
                items:
                  type: object
                  required: [type, status, reason, message, lastTransitionTime]
                  properties:
                    type: {description: What the condition is about., type: string, maxLength: 316}
                    status: {description: Whether it holds., type: string, enum: ["True", "False", Unknown]}
                    reason: {description: The cause in one word., type: string, minLength: 1, maxLength: 1024}
                    message: {description: The cause in full., type: string, maxLength: 32768}
                    lastTransitionTime: {description: When the status last changed., type: string, format: date-time}
                    observedGeneration: {description: The generation that was judged., type: integer, format: int64, minimum: 0}
          spec:
            description: The pods that the policy is for, and its rules.
            type: object
            x-kubernetes-preserve-unknown-fields: true
            properties:
              subject:
                description: The pods that the policy is for. Left out, the whole namespace.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                nullable: true
                properties:
                  serviceAccounts:
                    description: The pods that run as these ServiceAccounts of this namespace.
                    nullable: true
                    type: array
                    minItems: 1
                    maxItems: 1000
                    items:
                      type: string
                      maxLength: 253
                      pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
              isolate:
                description: In these directions, only identity rules admit anyone.
                type: array
                items: {type: string, enum: [Ingress, Egress]}
              mode:
                description: Audit reports what the policy would change, and changes nothing.
                type: string
                enum: [Enforce, Audit]
                default: Enforce
              ingress:
                description: Rules for connections to the subject. Their order does not matter.
                type: array
                maxItems: 100
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  required: [action, from]
                  x-kubernetes-validations:
                  - rule: "!has(self.allowPlaintext) || !self.allowPlaintext || self.action == 'Allow'"
                    message: allowPlaintext goes only with an ingress Allow rule; remove it
                  properties:
                    name:
                      description: Shown in logs, metrics and explanations.
                      type: string
                      maxLength: 100
                    action:
                      description: Adding an Allow never blocks anything, and adding a Deny never opens anything.
                      type: string
                      enum: [Allow, Deny]
                    from:
                      description: The peers, any of which may match. Each has exactly one field.
                      type: array
                      minItems: 1
                      maxItems: 100
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - rule: >-
                            [has(self.serviceAccount), has(self.__namespace__), has(self.spiffeID), has(self.trustDomain),
                            has(self.service), has(self.cidr), has(self.domainName), has(self.group)].exists_one(given, given)
                          message: write exactly one of serviceAccount, namespace, spiffeID, trustDomain, service, cidr, domainName or group
                        - rule: "!has(self.domainName)"
                          message: domainName can only be a peer that an egress rule allows, since a pod can reach an address without looking its name up; deny the rest, and allow the names
                        - rule: "!has(self.service)"
                          message: service is a peer for egress rules only; name the callers by serviceAccount or namespace
                        properties:
                          serviceAccount:
                            description: That identity of the local trust domain.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [namespace, name]
                            properties:
                              namespace:
                                description: The namespace of the ServiceAccount.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              name:
                                description: The name of the ServiceAccount.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          namespace:
                            description: Every local identity in that namespace.
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          spiffeID:
                            description: That identity, such as spiffe://cluster.local/ns/shop/sa/api.
                            type: string
                            maxLength: 2048
                            pattern: ^spiffe://[a-z0-9._-]{1,255}(/(\.{0,2}[A-Za-z0-9_-]|\.{3})[A-Za-z0-9._-]*)+$
                          trustDomain:
                            description: Every identity in that trust domain.
                            type: string
                            pattern: ^[a-z0-9._-]{1,255}$
                          service:
                            description: >-
                              In egress rules only: the Service's endpoints, ready or not, on their target ports. This trusts whoever may
                              edit that Service.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [namespace, name]
                            properties:
                              namespace:
                                description: The namespace of the Service.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              name:
                                description: The name of the Service.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          cidr:
                            description: A peer with no identity at such an address; never a pod.
                            type: string
                            maxLength: 49
                            x-kubernetes-validations:
                            - rule: isCIDR(self)
                              message: write a CIDR, such as 10.0.0.0/8 or fd00::/64
                          domainName:
                            description: >-
                              Only in the `to` of an egress Allow rule: the addresses outside the cluster that the pod has looked up under
                              this name. `*.` at its start stands for one or more whole labels.
                            type: string
                          group:
                            description: >-
                              Nodes is a node's address, and so hostNetwork pods. Anonymous is any peer with no identity. Plaintext is a TCP
                              connection that is not under mesh mTLS. Anyone is every peer.
                            type: string
                            enum: [Nodes, Anonymous, Plaintext, Anyone]
                    exceptFrom:
                      description: Peers that are left out of this rule only.
                      nullable: true
                      type: array
                      minItems: 1
                      maxItems: 100
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - rule: >-
                            [has(self.serviceAccount), has(self.__namespace__), has(self.spiffeID), has(self.trustDomain),
                            has(self.service), has(self.cidr), has(self.domainName), has(self.group)].exists_one(given, given)
                          message: write exactly one of serviceAccount, namespace, spiffeID, trustDomain, service, cidr, domainName or group
                        - rule: "!has(self.domainName)"
                          message: domainName can only be a peer that an egress rule allows, since a pod can reach an address without looking its name up; deny the rest, and allow the names
                        - rule: "!has(self.service)"
                          message: service is a peer for egress rules only; name the callers by serviceAccount or namespace
                        properties:
                          serviceAccount:
                            description: That identity of the local trust domain.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [namespace, name]
                            properties:
                              namespace:
                                description: The namespace of the ServiceAccount.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              name:
                                description: The name of the ServiceAccount.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          namespace:
                            description: Every local identity in that namespace.
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          spiffeID:
                            description: That identity, such as spiffe://cluster.local/ns/shop/sa/api.
                            type: string
                            maxLength: 2048
                            pattern: ^spiffe://[a-z0-9._-]{1,255}(/(\.{0,2}[A-Za-z0-9_-]|\.{3})[A-Za-z0-9._-]*)+$
                          trustDomain:
                            description: Every identity in that trust domain.
                            type: string
                            pattern: ^[a-z0-9._-]{1,255}$
                          service:
                            description: >-
                              In egress rules only: the Service's endpoints, ready or not, on their target ports. This trusts whoever may
                              edit that Service.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [namespace, name]
                            properties:
                              namespace:
                                description: The namespace of the Service.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              name:
                                description: The name of the Service.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          cidr:
                            description: A peer with no identity at such an address; never a pod.
                            type: string
                            maxLength: 49
                            x-kubernetes-validations:
                            - rule: isCIDR(self)
                              message: write a CIDR, such as 10.0.0.0/8 or fd00::/64
                          domainName:
                            description: >-
                              Only in the `to` of an egress Allow rule: the addresses outside the cluster that the pod has looked up under
                              this name. `*.` at its start stands for one or more whole labels.
                            type: string
                          group:
                            description: >-
                              Nodes is a node's address, and so hostNetwork pods. Anonymous is any peer with no identity. Plaintext is a TCP
                              connection that is not under mesh mTLS. Anyone is every peer.
                            type: string
                            enum: [Nodes, Anonymous, Plaintext, Anyone]
                    ports:
                      description: The destination's ports. Left out, every port of every protocol.
                      type: array
                      nullable: true
                      minItems: 1
                      maxItems: 100
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - rule: "!has(self.endPort) || has(self.port) && type(self.port) == int && self.port <= self.endPort"
                          message: endPort needs a numeric port to start from, and cannot be below it
                        - rule: >-
                            !has(self.except) || !has(self.port) || type(self.port) == int && self.except.min() >= self.port &&
                            self.except.max() <= (has(self.endPort) ? self.endPort : self.port)
                          message: except takes only ports from port to endPort, and cannot go with a named port
                        properties:
                          protocol:
                            description: TCP if left out.
                            type: string
                            enum: [TCP, UDP, SCTP]
                          port:
                            description: A number, or the name of a port of the destination pod. Left out, every port of the protocol.
                            x-kubernetes-int-or-string: true
                            nullable: true
                            minimum: 1
                            maximum: 65535
                            maxLength: 63
                            pattern: ^([0-9][0-9_-]*)?[A-Za-z][A-Za-z0-9_-]*$
                          endPort:
                            description: The last port of a range that starts at port.
                            type: integer
                            minimum: 1
                            maximum: 65535
                          except:
                            description: Ports to leave out of the range.
                            type: array
                            nullable: true
                            minItems: 1
                            maxItems: 100
                            items: {type: integer, minimum: 1, maximum: 65535}
                    allowPlaintext:
                      description: >-
                        In ingress Allow rules only. On TCP into an enrolled pod, a peer that is named by identity must show a
                        certificate; with this, its address is proof enough.
                      type: boolean
              egress:
                description: Rules for connections from the subject. Their order does not matter.
                type: array
                maxItems: 100
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  required: [action, to]
                  x-kubernetes-validations:
                  - rule: "!has(self.allowPlaintext) || !self.allowPlaintext"
                    message: allowPlaintext goes only with an ingress Allow rule; remove it
                  - rule: self.action == 'Allow' || self.to.all(peer, !has(peer.domainName))
                    message: domainName can only be a peer that an egress rule allows, since a pod can reach an address without looking its name up; deny the rest, and allow the names
                  properties:
                    name:
                      description: Shown in logs, metrics and explanations.
                      type: string
                      maxLength: 100
                    action:
                      description: Adding an Allow never blocks anything, and adding a Deny never opens anything.
                      type: string
                      enum: [Allow, Deny]
                    to:
                      description: The peers, any of which may match. Each has exactly one field.
                      type: array
                      minItems: 1
                      maxItems: 100
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - rule: >-
                            [has(self.serviceAccount), has(self.__namespace__), has(self.spiffeID), has(self.trustDomain),
                            has(self.service), has(self.cidr), has(self.domainName), has(self.group)].exists_one(given, given)
                          message: write exactly one of serviceAccount, namespace, spiffeID, trustDomain, service, cidr, domainName or group
                        properties:
                          serviceAccount:
                            description: That identity of the local trust domain.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [namespace, name]
                            properties:
                              namespace:
                                description: The namespace of the ServiceAccount.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              name:
                                description: The name of the ServiceAccount.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          namespace:
                            description: Every local identity in that namespace.
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          spiffeID:
                            description: That identity, such as spiffe://cluster.local/ns/shop/sa/api.
                            type: string
                            maxLength: 2048
                            pattern: ^spiffe://[a-z0-9._-]{1,255}(/(\.{0,2}[A-Za-z0-9_-]|\.{3})[A-Za-z0-9._-]*)+$
                          trustDomain:
                            description: Every identity in that trust domain.
                            type: string
                            pattern: ^[a-z0-9._-]{1,255}$
                          service:
                            description: >-
                              In egress rules only: the Service's endpoints, ready or not, on their target ports. This trusts whoever may
                              edit that Service.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [namespace, name]
                            properties:
                              namespace:
                                description: The namespace of the Service.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              name:
                                description: The name of the Service.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          cidr:
                            description: A peer with no identity at such an address; never a pod.
                            type: string
                            maxLength: 49
                            x-kubernetes-validations:
                            - rule: isCIDR(self)
                              message: write a CIDR, such as 10.0.0.0/8 or fd00::/64
                          domainName:
                            description: >-
                              Only in the `to` of an egress Allow rule: the addresses outside the cluster that the pod has looked up under
                              this name. `*.` at its start stands for one or more whole labels.
                            type: string
                            maxLength: 254
                            pattern: ^(\*\.)?([A-Za-z0-9_]([A-Za-z0-9_-]{0,61}[A-Za-z0-9])?\.)+[A-Za-z0-9_]([A-Za-z0-9_-]{0,61}[A-Za-z0-9])?\.?$
                            x-kubernetes-validations:
                            - rule: size(self) <= 253 || self.endsWith('.')
                              message: a domainName has at most 253 characters, besides a final dot
                            - rule: "!self.matches('[.][0-9]+[.]?$')"
                              message: this domainName is an address; write it as a cidr
                          group:
                            description: >-
                              Nodes is a node's address, and so hostNetwork pods. Anonymous is any peer with no identity. Plaintext is a TCP
                              connection that is not under mesh mTLS. Anyone is every peer.
                            type: string
                            enum: [Nodes, Anonymous, Plaintext, Anyone]
                    exceptTo:
                      description: Peers that are left out of this rule only.
                      nullable: true
                      type: array
                      minItems: 1
                      maxItems: 100
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - rule: >-
                            [has(self.serviceAccount), has(self.__namespace__), has(self.spiffeID), has(self.trustDomain),
                            has(self.service), has(self.cidr), has(self.domainName), has(self.group)].exists_one(given, given)
                          message: write exactly one of serviceAccount, namespace, spiffeID, trustDomain, service, cidr, domainName or group
                        - rule: "!has(self.domainName)"
                          message: domainName can only be a peer that an egress rule allows, since a pod can reach an address without looking its name up; deny the rest, and allow the names
                        properties:
                          serviceAccount:
                            description: That identity of the local trust domain.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [namespace, name]
                            properties:
                              namespace:
                                description: The namespace of the ServiceAccount.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              name:
                                description: The name of the ServiceAccount.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          namespace:
                            description: Every local identity in that namespace.
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          spiffeID:
                            description: That identity, such as spiffe://cluster.local/ns/shop/sa/api.
                            type: string
                            maxLength: 2048
                            pattern: ^spiffe://[a-z0-9._-]{1,255}(/(\.{0,2}[A-Za-z0-9_-]|\.{3})[A-Za-z0-9._-]*)+$
                          trustDomain:
                            description: Every identity in that trust domain.
                            type: string
                            pattern: ^[a-z0-9._-]{1,255}$
                          service:
                            description: >-
                              In egress rules only: the Service's endpoints, ready or not, on their target ports. This trusts whoever may
                              edit that Service.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [namespace, name]
                            properties:
                              namespace:
                                description: The namespace of the Service.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              name:
                                description: The name of the Service.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          cidr:
                            description: A peer with no identity at such an address; never a pod.
                            type: string
                            maxLength: 49
                            x-kubernetes-validations:
                            - rule: isCIDR(self)
                              message: write a CIDR, such as 10.0.0.0/8 or fd00::/64
                          domainName:
                            description: >-
                              Only in the `to` of an egress Allow rule: the addresses outside the cluster that the pod has looked up under
                              this name. `*.` at its start stands for one or more whole labels.
                            type: string
                          group:
                            description: >-
                              Nodes is a node's address, and so hostNetwork pods. Anonymous is any peer with no identity. Plaintext is a TCP
                              connection that is not under mesh mTLS. Anyone is every peer.
                            type: string
                            enum: [Nodes, Anonymous, Plaintext, Anyone]
                    ports:
                      description: The destination's ports. Left out, every port of every protocol.
                      type: array
                      nullable: true
                      minItems: 1
                      maxItems: 100
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - rule: "!has(self.endPort) || has(self.port) && type(self.port) == int && self.port <= self.endPort"
                          message: endPort needs a numeric port to start from, and cannot be below it
                        - rule: >-
                            !has(self.except) || !has(self.port) || type(self.port) == int && self.except.min() >= self.port &&
                            self.except.max() <= (has(self.endPort) ? self.endPort : self.port)
                          message: except takes only ports from port to endPort, and cannot go with a named port
                        properties:
                          protocol:
                            description: TCP if left out.
                            type: string
                            enum: [TCP, UDP, SCTP]
                          port:
                            description: A number, or the name of a port of the destination pod. Left out, every port of the protocol.
                            x-kubernetes-int-or-string: true
                            nullable: true
                            minimum: 1
                            maximum: 65535
                            maxLength: 63
                            pattern: ^([0-9][0-9_-]*)?[A-Za-z][A-Za-z0-9_-]*$
                          endPort:
                            description: The last port of a range that starts at port.
                            type: integer
                            minimum: 1
                            maximum: 65535
                          except:
                            description: Ports to leave out of the range.
                            type: array
                            nullable: true
                            minItems: 1
                            maxItems: 100
                            items: {type: integer, minimum: 1, maximum: 65535}
                    allowPlaintext:
                      description: >-
                        In ingress Allow rules only. On TCP into an enrolled pod, a peer that is named by identity must show a
                        certificate; with this, its address is proof enough.
                      type: boolean
---
# Source: watchword/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusteridentitypolicies.watchword.dev
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
  annotations:
    helm.sh/resource-policy: keep  # deleting a CRD deletes every object of its kind
spec:
  group: watchword.dev
  scope: Cluster
  names:
    kind: ClusterIdentityPolicy
    singular: clusteridentitypolicy
    plural: clusteridentitypolicies
    shortNames: [cidp]
    categories: [watchword]
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - {name: Mode, type: string, jsonPath: .spec.mode}
    - {name: Accepted, type: string, jsonPath: '.status.conditions[?(@.type=="Accepted")].status'}
    - {name: ReferencesResolved, type: string, jsonPath: '.status.conditions[?(@.type=="ReferencesResolved")].status'}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        description: Allows or denies connections of pods in any namespace, by the identity of the peer.
        type: object
        x-kubernetes-preserve-unknown-fields: true
        required: [spec]
        properties:
          apiVersion: {type: string}
          kind: {type: string}
          metadata: {type: object}
          status:
            description: What Watchword made of the object.
            type: object
            properties:
              conditions:
                description: Accepted says whether the policy could be read, ReferencesResolved whether what it names exists.
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [type]
                items:
                  type: object
                  required: [type, status, reason, message, lastTransitionTime]
                  properties:
                    type: {description: What the condition is about., type: string, maxLength: 316}
                    status: {description: Whether it holds., type: string, enum: ["True", "False", Unknown]}
                    reason: {description: The cause in one word., type: string, minLength: 1, maxLength: 1024}
                    message: {description: The cause in full., type: string, maxLength: 32768}
                    lastTransitionTime: {description: When the status last changed., type: string, format: date-time}
                    observedGeneration: {description: The generation that was judged., type: integer, format: int64, minimum: 0}
          spec:
            description: The pods that the policy is for, and its rules.
            type: object
            x-kubernetes-preserve-unknown-fields: true
            required: [subject]
            properties:
              subject:
                description: The pods that the policy is for. It has one of namespaces, serviceAccounts and allNamespaces.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: "[has(self.namespaces), has(self.serviceAccounts), has(self.allNamespaces)].exists_one(given, given)"
                  message: write exactly one of namespaces, serviceAccounts or allNamespaces
                - rule: "!has(self.allNamespaces) || self.allNamespaces"
                  message: allNamespaces is false; write true, or name namespaces instead
                - rule: "!has(self.exceptNamespaces) || has(self.allNamespaces)"
                  message: exceptNamespaces goes only with allNamespaces; remove it
                properties:
                  namespaces:
                    description: Every pod of these namespaces.
                    type: array
                    minItems: 1
                    maxItems: 1000
                    items:
                      type: string
                      maxLength: 253
                      pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                  serviceAccounts:
                    description: The pods that run as these ServiceAccounts.
                    type: array
                    minItems: 1
                    maxItems: 1000
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      required: [namespace, name]
                      properties:
                        namespace:
                          description: The namespace of the ServiceAccount.
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                        name:
                          description: The name of the ServiceAccount.
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                  allNamespaces:
                    description: Every pod, but for those of exceptNamespaces. It can only be true.
                    type: boolean
                  exceptNamespaces:
                    description: The namespaces to leave out of allNamespaces.
                    nullable: true
                    type: array
                    minItems: 1
                    maxItems: 1000
                    items:
                      type: string
                      maxLength: 253
                      pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
              defaultDeny:
                description: In these directions, what nothing allows is denied. A namespace cannot switch this off.
                type: array
                items: {type: string, enum: [Ingress, Egress]}
              mode:
                description: Audit reports what the policy would change, and changes nothing.
                type: string
                enum: [Enforce, Audit]
                default: Enforce
              ingress:
                description: Rules for connections to the subject. Their order does not matter.
                type: array
                maxItems: 100
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  required: [action, from]
                  x-kubernetes-validations:
                  - rule: "!has(self.allowPlaintext) || !self.allowPlaintext || self.action == 'Allow'"
                    message: allowPlaintext goes only with an ingress Allow rule; remove it
                  properties:
                    name:
                      description: Shown in logs, metrics and explanations.
                      type: string
                      maxLength: 100
                    action:
                      description: Adding an Allow never blocks anything, and adding a Deny never opens anything.
                      type: string
                      enum: [Allow, Deny]
                    from:
                      description: The peers, any of which may match. Each has exactly one field.
                      type: array
                      minItems: 1
                      maxItems: 100
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - rule: >-
                            [has(self.serviceAccount), has(self.__namespace__), has(self.spiffeID), has(self.trustDomain),
                            has(self.service), has(self.cidr), has(self.domainName), has(self.group)].exists_one(given, given)
                          message: write exactly one of serviceAccount, namespace, spiffeID, trustDomain, service, cidr, domainName or group
                        - rule: "!has(self.domainName)"
                          message: domainName can only be a peer that an egress rule allows, since a pod can reach an address without looking its name up; deny the rest, and allow the names
                        - rule: "!has(self.service)"
                          message: service is a peer for egress rules only; name the callers by serviceAccount or namespace
                        properties:
                          serviceAccount:
                            description: That identity of the local trust domain.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [namespace, name]
                            properties:
                              namespace:
                                description: The namespace of the ServiceAccount.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              name:
                                description: The name of the ServiceAccount.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          namespace:
                            description: Every local identity in that namespace.
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          spiffeID:
                            description: That identity, such as spiffe://cluster.local/ns/shop/sa/api.
                            type: string
                            maxLength: 2048
                            pattern: ^spiffe://[a-z0-9._-]{1,255}(/(\.{0,2}[A-Za-z0-9_-]|\.{3})[A-Za-z0-9._-]*)+$
                          trustDomain:
                            description: Every identity in that trust domain.
                            type: string
                            pattern: ^[a-z0-9._-]{1,255}$
                          service:
                            description: >-
                              In egress rules only: the Service's endpoints, ready or not, on their target ports. This trusts whoever may
                              edit that Service.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [namespace, name]
                            properties:
                              namespace:
                                description: The namespace of the Service.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              name:
                                description: The name of the Service.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          cidr:
                            description: A peer with no identity at such an address; never a pod.
                            type: string
                            maxLength: 49
                            x-kubernetes-validations:
                            - rule: isCIDR(self)
                              message: write a CIDR, such as 10.0.0.0/8 or fd00::/64
                          domainName:
                            description: >-
                              Only in the `to` of an egress Allow rule: the addresses outside the cluster that the pod has looked up under
                              this name. `*.` at its start stands for one or more whole labels.
                            type: string
                          group:
                            description: >-
                              Nodes is a node's address, and so hostNetwork pods. Anonymous is any peer with no identity. Plaintext is a TCP
                              connection that is not under mesh mTLS. Anyone is every peer.
                            type: string
                            enum: [Nodes, Anonymous, Plaintext, Anyone]
                    exceptFrom:
                      description: Peers that are left out of this rule only.
                      nullable: true
                      type: array
                      minItems: 1
                      maxItems: 100
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - rule: >-
                            [has(self.serviceAccount), has(self.__namespace__), has(self.spiffeID), has(self.trustDomain),
                            has(self.service), has(self.cidr), has(self.domainName), has(self.group)].exists_one(given, given)
                          message: write exactly one of serviceAccount, namespace, spiffeID, trustDomain, service, cidr, domainName or group
                        - rule: "!has(self.domainName)"
                          message: domainName can only be a peer that an egress rule allows, since a pod can reach an address without looking its name up; deny the rest, and allow the names
                        - rule: "!has(self.service)"
                          message: service is a peer for egress rules only; name the callers by serviceAccount or namespace
                        properties:
                          serviceAccount:
                            description: That identity of the local trust domain.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [namespace, name]
                            properties:
                              namespace:
                                description: The namespace of the ServiceAccount.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              name:
                                description: The name of the ServiceAccount.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          namespace:
                            description: Every local identity in that namespace.
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          spiffeID:
                            description: That identity, such as spiffe://cluster.local/ns/shop/sa/api.
                            type: string
                            maxLength: 2048
                            pattern: ^spiffe://[a-z0-9._-]{1,255}(/(\.{0,2}[A-Za-z0-9_-]|\.{3})[A-Za-z0-9._-]*)+$
                          trustDomain:
                            description: Every identity in that trust domain.
                            type: string
                            pattern: ^[a-z0-9._-]{1,255}$
                          service:
                            description: >-
                              In egress rules only: the Service's endpoints, ready or not, on their target ports. This trusts whoever may
                              edit that Service.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [namespace, name]
                            properties:
                              namespace:
                                description: The namespace of the Service.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              name:
                                description: The name of the Service.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          cidr:
                            description: A peer with no identity at such an address; never a pod.
                            type: string
                            maxLength: 49
                            x-kubernetes-validations:
                            - rule: isCIDR(self)
                              message: write a CIDR, such as 10.0.0.0/8 or fd00::/64
                          domainName:
                            description: >-
                              Only in the `to` of an egress Allow rule: the addresses outside the cluster that the pod has looked up under
                              this name. `*.` at its start stands for one or more whole labels.
                            type: string
                          group:
                            description: >-
                              Nodes is a node's address, and so hostNetwork pods. Anonymous is any peer with no identity. Plaintext is a TCP
                              connection that is not under mesh mTLS. Anyone is every peer.
                            type: string
                            enum: [Nodes, Anonymous, Plaintext, Anyone]
                    ports:
                      description: The destination's ports. Left out, every port of every protocol.
                      type: array
                      nullable: true
                      minItems: 1
                      maxItems: 100
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - rule: "!has(self.endPort) || has(self.port) && type(self.port) == int && self.port <= self.endPort"
                          message: endPort needs a numeric port to start from, and cannot be below it
                        - rule: >-
                            !has(self.except) || !has(self.port) || type(self.port) == int && self.except.min() >= self.port &&
                            self.except.max() <= (has(self.endPort) ? self.endPort : self.port)
                          message: except takes only ports from port to endPort, and cannot go with a named port
                        properties:
                          protocol:
                            description: TCP if left out.
                            type: string
                            enum: [TCP, UDP, SCTP]
                          port:
                            description: A number, or the name of a port of the destination pod. Left out, every port of the protocol.
                            x-kubernetes-int-or-string: true
                            nullable: true
                            minimum: 1
                            maximum: 65535
                            maxLength: 63
                            pattern: ^([0-9][0-9_-]*)?[A-Za-z][A-Za-z0-9_-]*$
                          endPort:
                            description: The last port of a range that starts at port.
                            type: integer
                            minimum: 1
                            maximum: 65535
                          except:
                            description: Ports to leave out of the range.
                            type: array
                            nullable: true
                            minItems: 1
                            maxItems: 100
                            items: {type: integer, minimum: 1, maximum: 65535}
                    allowPlaintext:
                      description: >-
                        In ingress Allow rules only. On TCP into an enrolled pod, a peer that is named by identity must show a
                        certificate; with this, its address is proof enough.
                      type: boolean
              egress:
                description: Rules for connections from the subject. Their order does not matter.
                type: array
                maxItems: 100
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  required: [action, to]
                  x-kubernetes-validations:
                  - rule: "!has(self.allowPlaintext) || !self.allowPlaintext"
                    message: allowPlaintext goes only with an ingress Allow rule; remove it
                  - rule: self.action == 'Allow' || self.to.all(peer, !has(peer.domainName))
                    message: domainName can only be a peer that an egress rule allows, since a pod can reach an address without looking its name up; deny the rest, and allow the names
                  properties:
                    name:
                      description: Shown in logs, metrics and explanations.
                      type: string
                      maxLength: 100
                    action:
                      description: Adding an Allow never blocks anything, and adding a Deny never opens anything.
                      type: string
                      enum: [Allow, Deny]
                    to:
                      description: The peers, any of which may match. Each has exactly one field.
                      type: array
                      minItems: 1
                      maxItems: 100
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - rule: >-
                            [has(self.serviceAccount), has(self.__namespace__), has(self.spiffeID), has(self.trustDomain),
                            has(self.service), has(self.cidr), has(self.domainName), has(self.group)].exists_one(given, given)
                          message: write exactly one of serviceAccount, namespace, spiffeID, trustDomain, service, cidr, domainName or group
                        properties:
                          serviceAccount:
                            description: That identity of the local trust domain.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [namespace, name]
                            properties:
                              namespace:
                                description: The namespace of the ServiceAccount.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              name:
                                description: The name of the ServiceAccount.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          namespace:
                            description: Every local identity in that namespace.
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          spiffeID:
                            description: That identity, such as spiffe://cluster.local/ns/shop/sa/api.
                            type: string
                            maxLength: 2048
                            pattern: ^spiffe://[a-z0-9._-]{1,255}(/(\.{0,2}[A-Za-z0-9_-]|\.{3})[A-Za-z0-9._-]*)+$
                          trustDomain:
                            description: Every identity in that trust domain.
                            type: string
                            pattern: ^[a-z0-9._-]{1,255}$
                          service:
                            description: >-
                              In egress rules only: the Service's endpoints, ready or not, on their target ports. This trusts whoever may
                              edit that Service.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [namespace, name]
                            properties:
                              namespace:
                                description: The namespace of the Service.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              name:
                                description: The name of the Service.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          cidr:
                            description: A peer with no identity at such an address; never a pod.
                            type: string
                            maxLength: 49
                            x-kubernetes-validations:
                            - rule: isCIDR(self)
                              message: write a CIDR, such as 10.0.0.0/8 or fd00::/64
                          domainName:
                            description: >-
                              Only in the `to` of an egress Allow rule: the addresses outside the cluster that the pod has looked up under
                              this name. `*.` at its start stands for one or more whole labels.
                            type: string
                            maxLength: 254
                            pattern: ^(\*\.)?([A-Za-z0-9_]([A-Za-z0-9_-]{0,61}[A-Za-z0-9])?\.)+[A-Za-z0-9_]([A-Za-z0-9_-]{0,61}[A-Za-z0-9])?\.?$
                            x-kubernetes-validations:
                            - rule: size(self) <= 253 || self.endsWith('.')
                              message: a domainName has at most 253 characters, besides a final dot
                            - rule: "!self.matches('[.][0-9]+[.]?$')"
                              message: this domainName is an address; write it as a cidr
                          group:
                            description: >-
                              Nodes is a node's address, and so hostNetwork pods. Anonymous is any peer with no identity. Plaintext is a TCP
                              connection that is not under mesh mTLS. Anyone is every peer.
                            type: string
                            enum: [Nodes, Anonymous, Plaintext, Anyone]
                    exceptTo:
                      description: Peers that are left out of this rule only.
                      nullable: true
                      type: array
                      minItems: 1
                      maxItems: 100
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - rule: >-
                            [has(self.serviceAccount), has(self.__namespace__), has(self.spiffeID), has(self.trustDomain),
                            has(self.service), has(self.cidr), has(self.domainName), has(self.group)].exists_one(given, given)
                          message: write exactly one of serviceAccount, namespace, spiffeID, trustDomain, service, cidr, domainName or group
                        - rule: "!has(self.domainName)"
                          message: domainName can only be a peer that an egress rule allows, since a pod can reach an address without looking its name up; deny the rest, and allow the names
                        properties:
                          serviceAccount:
                            description: That identity of the local trust domain.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [namespace, name]
                            properties:
                              namespace:
                                description: The namespace of the ServiceAccount.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              name:
                                description: The name of the ServiceAccount.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          namespace:
                            description: Every local identity in that namespace.
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          spiffeID:
                            description: That identity, such as spiffe://cluster.local/ns/shop/sa/api.
                            type: string
                            maxLength: 2048
                            pattern: ^spiffe://[a-z0-9._-]{1,255}(/(\.{0,2}[A-Za-z0-9_-]|\.{3})[A-Za-z0-9._-]*)+$
                          trustDomain:
                            description: Every identity in that trust domain.
                            type: string
                            pattern: ^[a-z0-9._-]{1,255}$
                          service:
                            description: >-
                              In egress rules only: the Service's endpoints, ready or not, on their target ports. This trusts whoever may
                              edit that Service.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [namespace, name]
                            properties:
                              namespace:
                                description: The namespace of the Service.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                              name:
                                description: The name of the Service.
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                          cidr:
                            description: A peer with no identity at such an address; never a pod.
                            type: string
                            maxLength: 49
                            x-kubernetes-validations:
                            - rule: isCIDR(self)
                              message: write a CIDR, such as 10.0.0.0/8 or fd00::/64
                          domainName:
                            description: >-
                              Only in the `to` of an egress Allow rule: the addresses outside the cluster that the pod has looked up under
                              this name. `*.` at its start stands for one or more whole labels.
                            type: string
                          group:
                            description: >-
                              Nodes is a node's address, and so hostNetwork pods. Anonymous is any peer with no identity. Plaintext is a TCP
                              connection that is not under mesh mTLS. Anyone is every peer.
                            type: string
                            enum: [Nodes, Anonymous, Plaintext, Anyone]
                    ports:
                      description: The destination's ports. Left out, every port of every protocol.
                      type: array
                      nullable: true
                      minItems: 1
                      maxItems: 100
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - rule: "!has(self.endPort) || has(self.port) && type(self.port) == int && self.port <= self.endPort"
                          message: endPort needs a numeric port to start from, and cannot be below it
                        - rule: >-
                            !has(self.except) || !has(self.port) || type(self.port) == int && self.except.min() >= self.port &&
                            self.except.max() <= (has(self.endPort) ? self.endPort : self.port)
                          message: except takes only ports from port to endPort, and cannot go with a named port
                        properties:
                          protocol:
                            description: TCP if left out.
                            type: string
                            enum: [TCP, UDP, SCTP]
                          port:
                            description: A number, or the name of a port of the destination pod. Left out, every port of the protocol.
                            x-kubernetes-int-or-string: true
                            nullable: true
                            minimum: 1
                            maximum: 65535
                            maxLength: 63
                            pattern: ^([0-9][0-9_-]*)?[A-Za-z][A-Za-z0-9_-]*$
                          endPort:
                            description: The last port of a range that starts at port.
                            type: integer
                            minimum: 1
                            maximum: 65535
                          except:
                            description: Ports to leave out of the range.
                            type: array
                            nullable: true
                            minItems: 1
                            maxItems: 100
                            items: {type: integer, minimum: 1, maximum: 65535}
                    allowPlaintext:
                      description: >-
                        In ingress Allow rules only. On TCP into an enrolled pod, a peer that is named by identity must show a
                        certificate; with this, its address is proof enough.
                      type: boolean
---
# Source: watchword/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trustdomains.watchword.dev
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
  annotations:
    helm.sh/resource-policy: keep  # deleting a CRD deletes every object of its kind
spec:
  group: watchword.dev
  scope: Cluster
  names:
    kind: TrustDomain
    singular: trustdomain
    plural: trustdomains
    shortNames: [td]
    categories: [watchword]
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - {name: Networks, type: string, jsonPath: .spec.networks}
    - {name: Accepted, type: string, jsonPath: '.status.conditions[?(@.type=="Accepted")].status'}
    - {name: RootsValid, type: string, jsonPath: '.status.conditions[?(@.type=="RootsValid")].status'}
    - {name: BundleFetched, type: string, jsonPath: '.status.conditions[?(@.type=="BundleFetched")].status'}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        description: >-
          Another mesh's roots, and where its workloads live. The object is named for their SPIFFE trust domain. Policies can
          name its identities by spiffeID and trustDomain.
        type: object
        x-kubernetes-preserve-unknown-fields: true
        required: [spec]
        properties:
          apiVersion: {type: string}
          kind: {type: string}
          metadata: {type: object}
          status:
            description: What Watchword made of the object.
            type: object
            properties:
              conditions:
                description: Accepted says whether the domain is in force, RootsValid whether none of its roots has expired, BundleFetched whether the last poll worked, and PodsLabelled whether pods have Istio's tunnel label.
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [type]
                items:
                  type: object
                  required: [type, status, reason, message, lastTransitionTime]
                  properties:
                    type: {description: What the condition is about., type: string, maxLength: 316}
                    status: {description: Whether it holds., type: string, enum: ["True", "False", Unknown]}
                    reason: {description: The cause in one word., type: string, minLength: 1, maxLength: 1024}
                    message: {description: The cause in full., type: string, maxLength: 32768}
                    lastTransitionTime: {description: When the status last changed., type: string, format: date-time}
                    observedGeneration: {description: The generation that was judged., type: integer, format: int64, minimum: 0}
              fetched:
                description: The last good bundle from spec.bundleEndpoint. The agents use it in place of spec.bundle.
                type: object
                required: [source, bundle]
                properties:
                  source:
                    description: A digest of spec.bundle and spec.bundleEndpoint. Once they are edited, this bundle is ignored.
                    type: string
                  bundle: {description: "The roots as PEM, followed by the retired ones.", type: string}
                  sequence: {description: Its spiffe_sequence., type: string, pattern: "^[0-9]{1,20}$"}
                  refreshSeconds: {description: The time between polls., type: integer, minimum: 1}
          spec:
            description: Who vouches for the domain's workloads, and where they live.
            type: object
            x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-validations:
            - rule: has(self.bundle) || has(self.bundleEndpoint)
              message: bundle is required, unless there is a bundleEndpoint; write its roots, as PEM or a SPIFFE bundle
            - rule: has(self.networks) || (has(self.ambient) && self.ambient)
              message: networks is required, unless ambient is true; write the CIDRs where its workloads live
            properties:
              ambient:
                description: >-
                  Whether it covers this cluster's pods in Istio's ambient mesh, which then speak HBONE with enrolled pods. Its
                  name must be the local trust domain's, which needs the chart's value sharedTrustDomain.
                type: boolean
              bundle:
                description: >-
                  Its roots, as PEM or as a SPIFFE bundle in JSON. They vouch for this domain and no other. Removing one cuts
                  the connections that rest on it. In PEM, those below a line "# retired" keep theirs, and admit no new ones.
                  With a bundleEndpoint, they count until the first fetch.
                type: string
              bundleEndpoint:
                description: A SPIFFE bundle endpoint, which the issuer polls for the domain's current roots.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                required: [url, profile]
                x-kubernetes-validations:
                - rule: has(self.spiffeID) == (self.profile == 'https_spiffe')
                  message: the profile https_spiffe and spiffeID go together
                - rule: "!has(self.ca) || self.profile == 'https_web'"
                  message: ca goes only with the profile https_web; remove it
                properties:
                  url:
                    description: An https URL, with no user name.
                    type: string
                    maxLength: 2048
                    pattern: ^https://([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?([/?][!"$-~]*)?$
                  profile:
                    description: Whether its server is authenticated by its host name, or by its SPIFFE ID.
                    type: string
                    enum: [https_web, https_spiffe]
                  spiffeID:
                    description: >-
                      For https_spiffe, the server's ID. If that is in this trust domain, spec.bundle must vouch for it at first.
                      If it is in another, that domain's roots must.
                    type: string
                    maxLength: 2048
                    pattern: ^spiffe://[a-z0-9._-]{1,255}(/(\.{0,2}[A-Za-z0-9_-]|\.{3})[A-Za-z0-9._-]*)+$
                  ca:
                    description: For https_web, the PEM certificates of the CAs to trust in place of the public ones.
                    type: string
              pollsOurBundle:
                description: >-
                  Whether this domain polls our bundle server, at a URL that ends in /?partner= and this object's name. A
                  rotation of our root then waits until it has fetched the new one, and not for watchword ca rotate --continue.
                type: boolean
              networks:
                description: >-
                  The CIDRs where its workloads live. Enrolled pods send TCP there only by HBONE, on port 15008. They must not
                  overlap this cluster's pods, Services or nodes.
                type: array
                minItems: 1
                maxItems: 1000
                items:
                  type: string
                  maxLength: 49
                  x-kubernetes-validations:
                  - rule: isCIDR(self)
                    message: write a CIDR, such as 10.0.0.0/8 or fd00::/64
---
# Source: watchword/templates/flow-records.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: flowrecords.watchword.dev
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
  annotations:
    helm.sh/resource-policy: keep  # so that neither a rollback nor an uninstall erases the record
spec:
  group: watchword.dev
  scope: Namespaced
  names: {kind: FlowRecord, singular: flowrecord, plural: flowrecords}
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - {name: Workload, type: string, jsonPath: .spec.workload}
    - {name: Flows, type: integer, jsonPath: .status.flows}
    - {name: Allowed, type: integer, jsonPath: .status.allowed}
    - {name: Denied, type: integer, jsonPath: .status.denied}
    - {name: Left-Out, type: integer, jsonPath: .status.leftOut}
    - {name: Last-Seen, type: date, jsonPath: .status.lastSeen}
    schema:
      openAPIV3Schema:
        description: Whom one workload has talked to, and who has talked to it. Only Watchword's issuer writes this.
        type: object
        required: [spec]
        properties:
          spec:
            type: object
            required: [namespace, workload]
            properties:
              namespace: {type: string, maxLength: 63}
              workload: {type: string, maxLength: 320}
              flows:
                type: array
                maxItems: 1000
                items:
                  type: object
                  required: [key, firstSeen, lastSeen, count]
                  properties:
                    key:
                      description: What these connections have in common, as one side saw them.
                      type: object
                      required: [direction, subject, peer, answer, outcome]
                      properties:
                        direction: {type: string, enum: [ingress, egress]}
                        subject:
                          description: The workload for which this was decided, which is the client on egress and the server on ingress.
                          type: object
                          properties:
                            namespace: {type: string, maxLength: 63}
                            workload: {type: string, maxLength: 320}
                            serviceAccount: {type: string, maxLength: 253}
                            identity: {type: string, maxLength: 2048}
                            node: {type: string, maxLength: 253}
                            domainName: {type: string, maxLength: 255}
                            address: {type: string, maxLength: 49}
                            ambient: {type: boolean}
                        peer:
                          description: The other end. It is empty if this namespace may not know it, or if there were too many.
                          type: object
                          properties:
                            namespace: {type: string, maxLength: 63}
                            workload: {type: string, maxLength: 320}
                            serviceAccount: {type: string, maxLength: 253}
                            identity: {type: string, maxLength: 2048}
                            node: {type: string, maxLength: 253}
                            domainName: {type: string, maxLength: 255}
                            address: {type: string, maxLength: 49}
                            ambient: {type: boolean}
                        protocol: {type: string, enum: [TCP, UDP, SCTP]}
                        port: {type: integer, minimum: 0, maximum: 65535}
                        mtls: {type: boolean}
                        answer:
                          type: object
                          required: [verdict, step]
                          properties:
                            verdict: {type: string, enum: [allow, deny]}
                            step: {type: string, maxLength: 32}
                            kind: {type: string, maxLength: 63}
                            policy: {type: string, maxLength: 320}
                            rule: {type: string, maxLength: 320}
                        audit:
                          description: What enforcing the audited policies would answer, if its verdict differs.
                          type: object
                          required: [verdict, step]
                          properties:
                            verdict: {type: string, enum: [allow, deny]}
                            step: {type: string, maxLength: 32}
                            kind: {type: string, maxLength: 63}
                            policy: {type: string, maxLength: 320}
                            rule: {type: string, maxLength: 320}
                        outcome: {type: string, maxLength: 63}
                        dialled: {type: string, maxLength: 320, description: "On egress, the Service or address that the client asked for."}
                        deniedByDestination: {type: boolean}
                        predatesEnrolment: {type: boolean}
                    firstSeen: {type: string, format: date-time, maxLength: 40}
                    lastSeen: {type: string, format: date-time, maxLength: 40}
                    count: {type: integer, format: int64, minimum: 0}
                    sampled: {type: boolean, description: "Not every connection was counted, so there were at least `count`."}
                    pod: {type: string, maxLength: 253}
              leftOut: {type: integer, format: int64, description: The connections for which there was no room.}
              lastLeftOut: {type: string, format: date-time}
          status:
            type: object
            properties:
              flows: {type: integer}
              allowed: {type: integer, format: int64, description: The connections that were allowed.}
              denied: {type: integer, format: int64, description: The connections that were denied.}
              leftOut: {type: integer, format: int64}
              lastSeen: {type: string, format: date-time}
              merged:
                description: The last batch of each FlowReport that is counted here. It keeps a new leader from counting one twice.
                type: object
                x-kubernetes-map-type: atomic
                maxProperties: 10000
                additionalProperties: {type: integer, format: int64}
---
# Source: watchword/templates/flow-reports.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: flowreports.watchword.dev
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  group: watchword.dev
  scope: Cluster
  names: {kind: FlowReport, singular: flowreport, plural: flowreports}
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - {name: Reported, type: date, jsonPath: ".spec.batches[-1:].until"}
    - {name: Sequence, type: integer, jsonPath: ".spec.batches[-1:].sequence"}
    - {name: Recorded, type: integer, jsonPath: .status.recorded}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        description: >-
          The flows that one node has seen lately. The node's agent writes this, and names it for the Node. The issuer
          adds the flows to the FlowRecords.
        type: object
        required: [spec]
        properties:
          spec:
            type: object
            x-kubernetes-validations:
            - rule: "!has(self.batches) || self.batches.map(b, has(b.flows) ? size(b.flows) : 0).sum() <= 2000"
              message: a report may hold at most 2000 flows
            properties:
              batches:
                type: array
                maxItems: 64
                items:
                  type: object
                  required: [sequence, since, until]
                  properties:
                    sequence: {type: integer, format: int64, minimum: 1}
                    since: {type: string, format: date-time, maxLength: 40}
                    until: {type: string, format: date-time, maxLength: 40}
                    flows:
                      type: array
                      maxItems: 2000
                      items:
                        type: object
                        required: [key, firstSeen, lastSeen, count]
                        properties:
                          key:
                            description: What these connections have in common, as one side saw them.
                            type: object
                            required: [direction, subject, peer, answer, outcome]
                            properties:
                              direction: {type: string, enum: [ingress, egress]}
                              subject:
                                description: The workload for which this was decided, which is the client on egress and the server on ingress.
                                type: object
                                properties:
                                  namespace: {type: string, maxLength: 63}
                                  workload: {type: string, maxLength: 320}
                                  serviceAccount: {type: string, maxLength: 253}
                                  identity: {type: string, maxLength: 2048}
                                  node: {type: string, maxLength: 253}
                                  domainName: {type: string, maxLength: 255}
                                  address: {type: string, maxLength: 49}
                                  ambient: {type: boolean}
                              peer:
                                description: The other end. It is empty if this namespace may not know it, or if there were too many.
                                type: object
                                properties:
                                  namespace: {type: string, maxLength: 63}
                                  workload: {type: string, maxLength: 320}
                                  serviceAccount: {type: string, maxLength: 253}
                                  identity: {type: string, maxLength: 2048}
                                  node: {type: string, maxLength: 253}
                                  domainName: {type: string, maxLength: 255}
                                  address: {type: string, maxLength: 49}
                                  ambient: {type: boolean}
                              protocol: {type: string, enum: [TCP, UDP, SCTP]}
                              port: {type: integer, minimum: 0, maximum: 65535}
                              mtls: {type: boolean}
                              answer:
                                type: object
                                required: [verdict, step]
                                properties:
                                  verdict: {type: string, enum: [allow, deny]}
                                  step: {type: string, maxLength: 32}
                                  kind: {type: string, maxLength: 63}
                                  policy: {type: string, maxLength: 320}
                                  rule: {type: string, maxLength: 320}
                              audit:
                                description: What enforcing the audited policies would answer, if its verdict differs.
                                type: object
                                required: [verdict, step]
                                properties:
                                  verdict: {type: string, enum: [allow, deny]}
                                  step: {type: string, maxLength: 32}
                                  kind: {type: string, maxLength: 63}
                                  policy: {type: string, maxLength: 320}
                                  rule: {type: string, maxLength: 320}
                              outcome: {type: string, maxLength: 63}
                              dialled: {type: string, maxLength: 320, description: "On egress, the Service or address that the client asked for."}
                              deniedByDestination: {type: boolean}
                              predatesEnrolment: {type: boolean}
                          firstSeen: {type: string, format: date-time, maxLength: 40}
                          lastSeen: {type: string, format: date-time, maxLength: 40}
                          count: {type: integer, format: int64, minimum: 0}
                          sampled: {type: boolean, description: "Not every connection was counted, so there were at least `count`."}
                          pod: {type: string, maxLength: 253}
                    leftOut:
                      description: By namespace, the connections for which there was no room.
                      type: object
                      maxProperties: 1000
                      additionalProperties: {type: integer, format: int64, minimum: 0}
          status:
            type: object
            properties:
              recorded:
                description: The batches up to this sequence are in the FlowRecords, so the agent may drop them.
                type: integer
                format: int64
              workloads:
                description: Those that the node had lately, so that a new leader accepts the flows of pods that have gone.
                type: array
                maxItems: 512
                items: {type: string, maxLength: 640}
---
# Source: watchword/templates/namespace-reports.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: namespacereports.watchword.dev
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  group: watchword.dev
  scope: Namespaced
  names: {kind: NamespaceReport, singular: namespacereport, plural: namespacereports}
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - {name: Recording-For, type: date, jsonPath: .spec.coverage.since}
    - {name: Retention-Days, type: integer, jsonPath: .spec.coverage.retentionDays}
    - {name: Left-Out, type: integer, jsonPath: .spec.coverage.leftOut}
    schema:
      openAPIV3Schema:
        description: What Watchword tells those who may read only this namespace. Only its issuer writes this.
        type: object
        properties:
          spec:
            type: object
            properties:
              excerpt:
                description: >-
                  The settings, cluster-wide policies and health of nodes that bear on this namespace's pods, with
                  nothing about other namespaces. The watchword command reads it.
                type: object
                x-kubernetes-map-type: atomic
                x-kubernetes-preserve-unknown-fields: true
              coverage:
                description: The period for which this namespace's FlowRecords speak. It is absent while nothing is recorded.
                type: object
                required: [since, retentionDays]
                properties:
                  since: {type: string, format: date-time}
                  retentionDays: {type: integer}
                  leftOut: {type: integer, format: int64, description: The connections that are in no record.}
                  refused: {type: integer, format: int64, description: Those of leftOut whose report the issuer did not believe.}
                  lastLeftOut: {type: string, format: date-time}
          status:
            type: object
            properties:
              merged:
                description: The last batch of each FlowReport that is counted here. It keeps a new leader from counting one twice.
                type: object
                x-kubernetes-map-type: atomic
                maxProperties: 10000
                additionalProperties: {type: integer, format: int64}
---
# Source: watchword/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: watchword-agent
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: agent}
rules:
- apiGroups: [""]
  resources: [namespaces, serviceaccounts, nodes, pods, services]
  verbs: [list, watch]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies, servicecidrs]
  verbs: [list, watch]
- apiGroups: [policy.networking.k8s.io]
  resources: [adminnetworkpolicies, baselineadminnetworkpolicies, clusternetworkpolicies]
  verbs: [list, watch]
- apiGroups: [watchword.dev]
  resources: [identitypolicies, clusteridentitypolicies, trustdomains]
  verbs: [list, watch]
# An admission policy lets it write only its own node's.
- apiGroups: [watchword.dev]
  resources: [addressclaims]
  verbs: [list, watch, create, patch]
# Another does the same for these.
- apiGroups: [watchword.dev]
  resources: [flowreports]
  verbs: [get, create, update]
- apiGroups: [crd.projectcalico.org]
  resources: [ippools]
  verbs: [list, watch]
- apiGroups: [cilium.io]
  resources: [ciliumnodes]
  verbs: [list, watch]
- apiGroups: [config.openshift.io]
  resources: [networks]
  verbs: [list, watch]
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [ippools.crd.projectcalico.org, ciliumnodes.cilium.io, networks.config.openshift.io]
  verbs: [list, watch]
# To learn at once when one of these is installed.
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames:
  - adminnetworkpolicies.policy.networking.k8s.io
  - baselineadminnetworkpolicies.policy.networking.k8s.io
  - clusternetworkpolicies.policy.networking.k8s.io
  - clusteridentitypolicies.watchword.dev
  - identitypolicies.watchword.dev
  - trustdomains.watchword.dev
  - addressclaims.watchword.dev
  - flowreports.watchword.dev
  - namespacereports.watchword.dev
  verbs: [list, watch]
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests]
  verbs: [create, get]
- apiGroups: [authentication.k8s.io]
  resources: [tokenreviews]
  verbs: [create]
- apiGroups: [authorization.k8s.io]
  resources: [subjectaccessreviews]
  verbs: [create]
---
# Source: watchword/templates/issuer-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: watchword-issuer
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: issuer}
rules:
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests]
  verbs: [get, list, watch]
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests/approval, certificatesigningrequests/status]
  verbs: [update]
- apiGroups: [certificates.k8s.io]
  resources: [signers]
  resourceNames: [watchword.dev/workload]
  verbs: [approve, sign]
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [nodes, serviceaccounts]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [services]
  verbs: [list, watch]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
- apiGroups: [networking.k8s.io]
  resources: [servicecidrs]
  verbs: [list, watch]
- apiGroups: [policy.networking.k8s.io]
  resources: [adminnetworkpolicies, baselineadminnetworkpolicies, clusternetworkpolicies]
  verbs: [list, watch]
- apiGroups: [policy.networking.k8s.io]
  resources: [adminnetworkpolicies/status, baselineadminnetworkpolicies/status, clusternetworkpolicies/status]
  verbs: [patch]
- apiGroups: [watchword.dev]
  resources: [identitypolicies, clusteridentitypolicies, trustdomains]
  verbs: [list, watch]
- apiGroups: [watchword.dev]
  resources: [trustdomains]
  verbs: [get]
- apiGroups: [watchword.dev]
  resources: [identitypolicies/status, clusteridentitypolicies/status, trustdomains/status]
  verbs: [patch]
- apiGroups: [watchword.dev]
  resources: [flowreports]
  verbs: [list, watch]
- apiGroups: [watchword.dev]
  resources: [flowreports/status]
  verbs: [patch]
- apiGroups: [watchword.dev]
  resources: [flowrecords]
  verbs: [get, list, create, update, delete]
- apiGroups: [watchword.dev]
  resources: [namespacereports]
  verbs: [get, list, watch, create, patch]
- apiGroups: [""]
  resources: [events]
  verbs: [create, patch]
- apiGroups: [crd.projectcalico.org]
  resources: [ippools]
  verbs: [list, watch]
- apiGroups: [cilium.io]
  resources: [ciliumnodes]
  verbs: [list, watch]
- apiGroups: [config.openshift.io]
  resources: [networks]
  verbs: [list, watch]
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [ippools.crd.projectcalico.org, ciliumnodes.cilium.io, networks.config.openshift.io]
  verbs: [list, watch]
# To learn at once when one of these is installed.
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames:
  - adminnetworkpolicies.policy.networking.k8s.io
  - baselineadminnetworkpolicies.policy.networking.k8s.io
  - clusternetworkpolicies.policy.networking.k8s.io
  - clusteridentitypolicies.watchword.dev
  - identitypolicies.watchword.dev
  - trustdomains.watchword.dev
  - addressclaims.watchword.dev
  - flowreports.watchword.dev
  - namespacereports.watchword.dev
  verbs: [list, watch]
---
# Source: watchword/templates/metrics.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: watchword-metrics
  labels: {"app.kubernetes.io/component":"metrics","app.kubernetes.io/name":"watchword"}
rules:
# No such resource is served. An agent asks the API server whether its caller may get it.
- apiGroups: [watchword.dev]
  resources: [agents/metrics]
  verbs: [get]
---
# Source: watchword/templates/user-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: watchword-edit
  labels:
    app.kubernetes.io/name: watchword
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
- apiGroups: [watchword.dev]
  resources: [identitypolicies]
  verbs: [create, update, patch, delete, deletecollection]
---
# Source: watchword/templates/user-rbac.yaml
# Kubernetes gives admin and edit all that view has.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: watchword-view
  labels:
    app.kubernetes.io/name: watchword
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
- apiGroups: [watchword.dev]
  resources: [identitypolicies, clusteridentitypolicies, trustdomains, addressclaims, flowrecords, namespacereports]
  verbs: [get, list, watch]
---
# Source: watchword/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: watchword-agent
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: watchword-agent}
subjects:
- {kind: ServiceAccount, name: watchword-agent, namespace: "watchword"}
---
# Source: watchword/templates/issuer-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: watchword-issuer
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: issuer}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: watchword-issuer}
subjects:
- {kind: ServiceAccount, name: watchword-issuer, namespace: "watchword"}
---
# Source: watchword/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: watchword-agent
  namespace: "watchword"
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: agent}
rules:
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [watchword-trust-bundle]
  verbs: [list, watch]
- apiGroups: [apps]
  resources: [daemonsets]
  resourceNames: [watchword-agent]
  verbs: [get]
# Its report to the issuer. An admission policy keeps it to its own node's.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create, patch]
---
# Source: watchword/templates/excerpt-rbac.yaml
# Every tenant may read one Lease, which says whether the NamespaceReports are up to date. It holds only a time and UIDs.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: watchword-excerpt-heartbeat
  namespace: "watchword"
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: issuer}
rules:
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [watchword-namespace-reports]
  verbs: [get]
---
# Source: watchword/templates/issuer-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: watchword-issuer
  namespace: "watchword"
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: issuer}
rules:
# RBAC cannot limit create to a name.
- apiGroups: [""]
  resources: [configmaps, secrets]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create, list, watch]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [watchword-namespace-reports]
  verbs: [patch]
- apiGroups: [apps]
  resources: [daemonsets]
  resourceNames: [watchword-agent]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [watchword-ca-rotation, watchword-ca]
  verbs: [get, update]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [watchword-trust-bundle, watchword-ca-status]
  verbs: [get, update]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [watchword-issuer]
  verbs: [get, update]
---
# Source: watchword/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: watchword-agent
  namespace: "watchword"
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: watchword-agent}
subjects:
- {kind: ServiceAccount, name: watchword-agent, namespace: "watchword"}
---
# Source: watchword/templates/excerpt-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: watchword-excerpt-heartbeat
  namespace: "watchword"
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: issuer}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: watchword-excerpt-heartbeat}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
---
# Source: watchword/templates/issuer-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: watchword-issuer
  namespace: "watchword"
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: issuer}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: watchword-issuer}
subjects:
- {kind: ServiceAccount, name: watchword-issuer, namespace: "watchword"}
---
# Source: watchword/templates/agent.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: watchword-agent
  namespace: "watchword"
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: agent}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: agent}
  updateStrategy:
    type: RollingUpdate
    # The new agent starts beside the old one, and takes over its connections.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: agent}
      annotations: {kubectl.kubernetes.io/default-container: agent}
    spec:
      hostNetwork: true
      enableServiceLinks: false
      nodeSelector: {kubernetes.io/os: linux}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
              - {key: type, operator: NotIn, values: [virtual-kubelet]}
      serviceAccountName: watchword-agent
      priorityClassName: system-node-critical
      tolerations:
      - operator: Exists
      terminationGracePeriodSeconds: 60
      containers:
      - name: agent
        image: "localhost/watchword:dev"
        imagePullPolicy: IfNotPresent
        terminationMessagePolicy: FallbackToLogsOnError
        args:
        - agent
        - --node=$(NODE_NAME)
        - --system-namespace=watchword
        - --trust-domain=cluster.local
        - --node-table=enforce
        - --pod-tables=auto
        - --node-traffic=all
        - "--netns-dir=/var/run/netns"
        - --cni-bin-dir=/host/cni/bin
        - --cni-conf-dir=/host/cni/conf
        - --max-held-syns=1024
        - --max-handshakes=64
        - --max-connections=16384
        - --keepalive-seconds=60
        - --peer-timeout=30s
        - "--dns-service=kube-system/kube-dns"
        - "--dns-resolver=169.254.20.10"
        - "--dns-ttl-floor=1m"
        - "--dns-grace=1m"
        - --log-rate=500
        - --flow-report-interval=1m
        - --metrics-address=[$(NODE_IP)]:9755
        - --relay-name=$(POD_UID)
        - --take-over
        - --health-dir=/health
        - --drain-timeout=30s
        env:
        - name: NODE_NAME
          valueFrom:
            fieldRef: {fieldPath: spec.nodeName}
        - name: NODE_IP
          valueFrom:
            fieldRef: {fieldPath: status.hostIP}
        - name: POD_UID
          valueFrom:
            fieldRef: {fieldPath: metadata.uid}
        securityContext:
          capabilities: {drop: [ALL], add: [DAC_OVERRIDE, NET_ADMIN, NET_RAW, SYS_ADMIN]}
          runAsUser: 0
          runAsGroup: 0
          privileged: false
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          seccompProfile: {type: RuntimeDefault}
        resources: {"requests":{"cpu":"100m","memory":"192Mi"}}
        startupProbe:
          exec:
            command:
            - sh
            - -c
            - rm -f /health/alive /health/ready; sleep 1; test -e /health/alive
          failureThreshold: 300
          periodSeconds: 2
          timeoutSeconds: 10
        readinessProbe:
          exec:
            command:
            - sh
            - -c
            - test -e /health/ready
          failureThreshold: 3
          periodSeconds: 2
          timeoutSeconds: 10
        livenessProbe:
          exec:
            command:
            - sh
            - -c
            - test -n "$(find /health/alive -mmin -1)"
          failureThreshold: 3
          periodSeconds: 10
          timeoutSeconds: 10
        volumeMounts:
        - {name: run, mountPath: /run/watchword}
        # At its own path, which is what the runtime tells the CNI plugin. Propagation brings in later pods.
        - {name: netns, mountPath: "/var/run/netns", readOnly: true, mountPropagation: HostToContainer}
        - {name: cni-bin, mountPath: /host/cni/bin}
        - {name: cni-conf, mountPath: /host/cni/conf}
        - {name: health, mountPath: /health}
      # It carries the connections, so that they outlive the agent's container. It has no probe, since a restart would
      # reset them all. The agent is unready while the relay does not answer.
      - name: relay
        image: "localhost/watchword:dev"
        imagePullPolicy: IfNotPresent
        terminationMessagePolicy: FallbackToLogsOnError
        # During a hand-over a node has two relays, so each is named for its pod.
        args: [relay, --name=$(POD_UID)]
        env:
        - name: POD_UID
          valueFrom:
            fieldRef: {fieldPath: metadata.uid}
        securityContext:
          capabilities: {drop: [ALL], add: [NET_ADMIN, NET_BIND_SERVICE, NET_RAW, SYS_ADMIN]}
          runAsUser: 0
          runAsGroup: 0
          privileged: false
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          seccompProfile: {type: RuntimeDefault}
        resources: {"requests":{"cpu":"100m","memory":"64Mi"}}
        volumeMounts:
        - {name: run, mountPath: /run/watchword}
      volumes:
      - name: run
        hostPath: {path: /run/watchword, type: DirectoryOrCreate}
      - name: netns
        hostPath: {path: "/var/run/netns", type: DirectoryOrCreate}
      # These two must exist: a plugin put where the runtime does not look would leave new pods unguarded.
      - name: cni-bin
        hostPath: {path: "/opt/cni/bin", type: Directory}
      - name: cni-conf
        hostPath: {path: "/etc/cni/net.d", type: Directory}
      - name: health
        emptyDir: {medium: Memory, sizeLimit: 1Mi}
---
# Source: watchword/templates/issuer.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: watchword-issuer
  namespace: "watchword"
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: issuer}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: issuer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: issuer}
    spec:
      hostNetwork: true
      enableServiceLinks: false
      nodeSelector: {"kubernetes.io/os":"linux"}
      serviceAccountName: watchword-issuer
      priorityClassName: system-cluster-critical
      tolerations:
      - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoSchedule}
      - {key: node.kubernetes.io/network-unavailable, operator: Exists, effect: NoSchedule}
      - {key: CriticalAddonsOnly, operator: Exists}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
              - {key: type, operator: NotIn, values: [virtual-kubelet]}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: issuer}
      containers:
      - name: issuer
        image: "localhost/watchword:dev"
        imagePullPolicy: IfNotPresent
        terminationMessagePolicy: FallbackToLogsOnError
        args:
        - issuer
        - --system-namespace=watchword
        - --trust-domain=cluster.local
        - --certificate-lifetime=24h
        - --health-dir=/health
        - --flow-retention-days=30
        - --flow-record-mebibytes=64
        - --flow-record-interval=10s
        securityContext:
          runAsNonRoot: true
          runAsUser: 65532
          runAsGroup: 65532
          capabilities: {drop: [ALL]}
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          seccompProfile: {type: RuntimeDefault}
        resources: {"requests":{"cpu":"20m","memory":"128Mi"}}
        startupProbe:
          exec:
            command:
            - sh
            - -c
            - rm -f /health/alive /health/ready; sleep 1; test -e /health/alive
          failureThreshold: 300
          periodSeconds: 2
          timeoutSeconds: 10
        readinessProbe:
          exec:
            command:
            - sh
            - -c
            - test -e /health/ready
          failureThreshold: 3
          periodSeconds: 5
          timeoutSeconds: 10
        livenessProbe:
          exec:
            command:
            - sh
            - -c
            - test -n "$(find /health/alive -mmin -1)"
          failureThreshold: 3
          periodSeconds: 10
          timeoutSeconds: 10
        volumeMounts:
        - {name: health, mountPath: /health}
      volumes:
      - name: health
        emptyDir: {medium: Memory, sizeLimit: 1Mi}
---
# Source: watchword/templates/address-claims.yaml
# RBAC cannot tie an agent to one AddressClaim. Without this, a node could claim addresses in another's podCIDR.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: watchword-address-claim
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [watchword.dev]
      apiVersions: ["*"]
      resources: [addressclaims]
      operations: [CREATE, UPDATE]
  matchConditions:
  - name: from-an-agent
    expression: request.userInfo.username == 'system:serviceaccount:watchword:watchword-agent'
  validations:
  - expression: object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
    message: an agent may write only the AddressClaim of the node that its token names
---
# Source: watchword/templates/fetched-bundle-admission.yaml
# The agents trust the roots in a TrustDomain's status. A role that may write every kind's status must not reach them.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: watchword-fetched-bundle
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [watchword.dev], apiVersions: [v1alpha1], resources: [trustdomains/status], operations: [UPDATE]}
  matchConditions:
  - name: not-from-the-issuer
    expression: request.userInfo.username != 'system:serviceaccount:watchword:watchword-issuer'
  validations:
  - expression: dyn(object).?status.?fetched == dyn(oldObject).?status.?fetched
    message: only the issuer writes status.fetched; to replace it, edit spec.bundle
---
# Source: watchword/templates/flow-reports.yaml
# RBAC cannot tie an agent to one FlowReport. Without this, a node could report flows for another's pods.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: watchword-flow-report
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [watchword.dev]
      apiVersions: ["*"]
      resources: [flowreports]
      operations: [CREATE, UPDATE]
  matchConditions:
  - name: from-an-agent
    expression: request.userInfo.username == 'system:serviceaccount:watchword:watchword-agent'
  validations:
  - expression: object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
    message: an agent may write only the FlowReport of the node that its token names
---
# Source: watchword/templates/label-admission.yaml
# The agent takes a value that it does not know to mean enforce, so a slip would cut a namespace off.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: watchword-mesh-label
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  failurePolicy: Fail
  matchConstraints:
    objectSelector:
      matchExpressions:
      - {key: watchword.dev/mesh, operator: Exists}
    resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      resources: [namespaces, namespaces/status, namespaces/finalize, serviceaccounts]
      operations: [CREATE, UPDATE]
  variables:
  - name: mesh
    expression: object.metadata.?labels[?'watchword.dev/mesh'].orValue('disabled')
  # An old bad value may stay, or its namespace could never finish being deleted.
  - name: unchanged
    expression: >-
      oldObject != null && oldObject.metadata.?labels[?'watchword.dev/mesh'].orValue('disabled') == variables.mesh
  validations:
  - expression: variables.mesh in ['disabled', 'audit', 'enforce'] || variables.unchanged
    message: the label watchword.dev/mesh has an unknown value; write disabled, audit or enforce
---
# Source: watchword/templates/policy-admission.yaml
# What the CRD's own rules cannot see, or cannot afford.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: watchword-identitypolicies
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [watchword.dev], apiVersions: [v1alpha1], resources: [identitypolicies], operations: [CREATE, UPDATE]}
  matchConditions:
  # A bad policy that is already stored must still be able to lose a finalizer.
  - name: more-than-metadata-changes
    expression: oldObject == null || object.metadata.generation != oldObject.metadata.generation
  variables:
  - {name: policy, expression: dyn(object)}
  - name: applied
    expression: variables.policy.metadata.?annotations[?'kubectl.kubernetes.io/last-applied-configuration'].orValue('')
  - name: appliedBefore
    expression: >-
      oldObject == null ? '' :
      dyn(oldObject).metadata.?annotations[?'kubectl.kubernetes.io/last-applied-configuration'].orValue('')
  validations:
  - expression: "variables.policy.all(key, key in ['apiVersion', 'kind', 'metadata', 'spec', 'status'])"
    message: "unknown field in the object; write one of apiVersion, kind, metadata, spec, status"
    messageExpression: "'unknown field' + variables.policy.map(key, !(key in ['apiVersion', 'kind', 'metadata', 'spec', 'status']), ' ' + key).join('') + ' in the object; write one of apiVersion, kind, metadata, spec, status'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || variables.policy.spec.all(key, key in ['egress', 'ingress', 'isolate', 'mode', 'subject'])"
    message: "unknown field in spec; write one of egress, ingress, isolate, mode, subject"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : variables.policy.spec.map(key, !(key in ['egress', 'ingress', 'isolate', 'mode', 'subject']), ' ' + key).join('')) + ' in spec; write one of egress, ingress, isolate, mode, subject'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, item1.all(key, key in ['action', 'allowPlaintext', 'exceptTo', 'name', 'ports', 'to']))"
    message: "unknown field in spec.egress[]; write one of action, allowPlaintext, exceptTo, name, ports, to"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.egress) || variables.policy.spec.egress == null ? '' : variables.policy.spec.egress.map(item1, item1.map(key, !(key in ['action', 'allowPlaintext', 'exceptTo', 'name', 'ports', 'to']), ' ' + key).join('')).join(''))) + ' in spec.egress[]; write one of action, allowPlaintext, exceptTo, name, ports, to'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.exceptTo) || item1.exceptTo != null)"
    message: "spec.egress[].exceptTo has no value; fill it in or leave it out"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.exceptTo) || item1.exceptTo == null || item1.exceptTo.all(item2, item2.all(key, key in ['cidr', 'domainName', 'group', 'namespace', 'service', 'serviceAccount', 'spiffeID', 'trustDomain'])))"
    message: "unknown field in spec.egress[].exceptTo[]; write one of cidr, domainName, group, namespace, service, serviceAccount, spiffeID, trustDomain"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.egress) || variables.policy.spec.egress == null ? '' : variables.policy.spec.egress.map(item1, (!has(item1.exceptTo) || item1.exceptTo == null ? '' : item1.exceptTo.map(item2, item2.map(key, !(key in ['cidr', 'domainName', 'group', 'namespace', 'service', 'serviceAccount', 'spiffeID', 'trustDomain']), ' ' + key).join('')).join(''))).join(''))) + ' in spec.egress[].exceptTo[]; write one of cidr, domainName, group, namespace, service, serviceAccount, spiffeID, trustDomain'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.exceptTo) || item1.exceptTo == null || item1.exceptTo.all(item2, !has(item2.service) || item2.service == null || item2.service.all(key, key in ['name', 'namespace'])))"
    message: "unknown field in spec.egress[].exceptTo[].service; write one of name, namespace"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.egress) || variables.policy.spec.egress == null ? '' : variables.policy.spec.egress.map(item1, (!has(item1.exceptTo) || item1.exceptTo == null ? '' : item1.exceptTo.map(item2, (!has(item2.service) || item2.service == null ? '' : item2.service.map(key, !(key in ['name', 'namespace']), ' ' + key).join(''))).join(''))).join(''))) + ' in spec.egress[].exceptTo[].service; write one of name, namespace'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.exceptTo) || item1.exceptTo == null || item1.exceptTo.all(item2, !has(item2.serviceAccount) || item2.serviceAccount == null || item2.serviceAccount.all(key, key in ['name', 'namespace'])))"
    message: "unknown field in spec.egress[].exceptTo[].serviceAccount; write one of name, namespace"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.egress) || variables.policy.spec.egress == null ? '' : variables.policy.spec.egress.map(item1, (!has(item1.exceptTo) || item1.exceptTo == null ? '' : item1.exceptTo.map(item2, (!has(item2.serviceAccount) || item2.serviceAccount == null ? '' : item2.serviceAccount.map(key, !(key in ['name', 'namespace']), ' ' + key).join(''))).join(''))).join(''))) + ' in spec.egress[].exceptTo[].serviceAccount; write one of name, namespace'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.ports) || item1.ports != null)"
    message: "spec.egress[].ports has no value; fill it in or leave it out"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.ports) || item1.ports == null || item1.ports.all(item2, item2.all(key, key in ['endPort', 'except', 'port', 'protocol'])))"
    message: "unknown field in spec.egress[].ports[]; write one of endPort, except, port, protocol"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.egress) || variables.policy.spec.egress == null ? '' : variables.policy.spec.egress.map(item1, (!has(item1.ports) || item1.ports == null ? '' : item1.ports.map(item2, item2.map(key, !(key in ['endPort', 'except', 'port', 'protocol']), ' ' + key).join('')).join(''))).join(''))) + ' in spec.egress[].ports[]; write one of endPort, except, port, protocol'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.ports) || item1.ports == null || item1.ports.all(item2, !has(item2.except) || item2.except != null))"
    message: "spec.egress[].ports[].except has no value; fill it in or leave it out"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.ports) || item1.ports == null || item1.ports.all(item2, !has(item2.port) || item2.port != null))"
    message: "spec.egress[].ports[].port has no value; fill it in or leave it out"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.to) || item1.to == null || item1.to.all(item2, item2.all(key, key in ['cidr', 'domainName', 'group', 'namespace', 'service', 'serviceAccount', 'spiffeID', 'trustDomain'])))"
    message: "unknown field in spec.egress[].to[]; write one of cidr, domainName, group, namespace, service, serviceAccount, spiffeID, trustDomain"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.egress) || variables.policy.spec.egress == null ? '' : variables.policy.spec.egress.map(item1, (!has(item1.to) || item1.to == null ? '' : item1.to.map(item2, item2.map(key, !(key in ['cidr', 'domainName', 'group', 'namespace', 'service', 'serviceAccount', 'spiffeID', 'trustDomain']), ' ' + key).join('')).join(''))).join(''))) + ' in spec.egress[].to[]; write one of cidr, domainName, group, namespace, service, serviceAccount, spiffeID, trustDomain'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.to) || item1.to == null || item1.to.all(item2, !has(item2.service) || item2.service == null || item2.service.all(key, key in ['name', 'namespace'])))"
    message: "unknown field in spec.egress[].to[].service; write one of name, namespace"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.egress) || variables.policy.spec.egress == null ? '' : variables.policy.spec.egress.map(item1, (!has(item1.to) || item1.to == null ? '' : item1.to.map(item2, (!has(item2.service) || item2.service == null ? '' : item2.service.map(key, !(key in ['name', 'namespace']), ' ' + key).join(''))).join(''))).join(''))) + ' in spec.egress[].to[].service; write one of name, namespace'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.to) || item1.to == null || item1.to.all(item2, !has(item2.serviceAccount) || item2.serviceAccount == null || item2.serviceAccount.all(key, key in ['name', 'namespace'])))"
    message: "unknown field in spec.egress[].to[].serviceAccount; write one of name, namespace"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.egress) || variables.policy.spec.egress == null ? '' : variables.policy.spec.egress.map(item1, (!has(item1.to) || item1.to == null ? '' : item1.to.map(item2, (!has(item2.serviceAccount) || item2.serviceAccount == null ? '' : item2.serviceAccount.map(key, !(key in ['name', 'namespace']), ' ' + key).join(''))).join(''))).join(''))) + ' in spec.egress[].to[].serviceAccount; write one of name, namespace'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, item1.all(key, key in ['action', 'allowPlaintext', 'exceptFrom', 'from', 'name', 'ports']))"
    message: "unknown field in spec.ingress[]; write one of action, allowPlaintext, exceptFrom, from, name, ports"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null ? '' : variables.policy.spec.ingress.map(item1, item1.map(key, !(key in ['action', 'allowPlaintext', 'exceptFrom', 'from', 'name', 'ports']), ' ' + key).join('')).join(''))) + ' in spec.ingress[]; write one of action, allowPlaintext, exceptFrom, from, name, ports'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.exceptFrom) || item1.exceptFrom != null)"
    message: "spec.ingress[].exceptFrom has no value; fill it in or leave it out"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.exceptFrom) || item1.exceptFrom == null || item1.exceptFrom.all(item2, item2.all(key, key in ['cidr', 'domainName', 'group', 'namespace', 'service', 'serviceAccount', 'spiffeID', 'trustDomain'])))"
    message: "unknown field in spec.ingress[].exceptFrom[]; write one of cidr, domainName, group, namespace, service, serviceAccount, spiffeID, trustDomain"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null ? '' : variables.policy.spec.ingress.map(item1, (!has(item1.exceptFrom) || item1.exceptFrom == null ? '' : item1.exceptFrom.map(item2, item2.map(key, !(key in ['cidr', 'domainName', 'group', 'namespace', 'service', 'serviceAccount', 'spiffeID', 'trustDomain']), ' ' + key).join('')).join(''))).join(''))) + ' in spec.ingress[].exceptFrom[]; write one of cidr, domainName, group, namespace, service, serviceAccount, spiffeID, trustDomain'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.exceptFrom) || item1.exceptFrom == null || item1.exceptFrom.all(item2, !has(item2.service) || item2.service == null || item2.service.all(key, key in ['name', 'namespace'])))"
    message: "unknown field in spec.ingress[].exceptFrom[].service; write one of name, namespace"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null ? '' : variables.policy.spec.ingress.map(item1, (!has(item1.exceptFrom) || item1.exceptFrom == null ? '' : item1.exceptFrom.map(item2, (!has(item2.service) || item2.service == null ? '' : item2.service.map(key, !(key in ['name', 'namespace']), ' ' + key).join(''))).join(''))).join(''))) + ' in spec.ingress[].exceptFrom[].service; write one of name, namespace'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.exceptFrom) || item1.exceptFrom == null || item1.exceptFrom.all(item2, !has(item2.serviceAccount) || item2.serviceAccount == null || item2.serviceAccount.all(key, key in ['name', 'namespace'])))"
    message: "unknown field in spec.ingress[].exceptFrom[].serviceAccount; write one of name, namespace"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null ? '' : variables.policy.spec.ingress.map(item1, (!has(item1.exceptFrom) || item1.exceptFrom == null ? '' : item1.exceptFrom.map(item2, (!has(item2.serviceAccount) || item2.serviceAccount == null ? '' : item2.serviceAccount.map(key, !(key in ['name', 'namespace']), ' ' + key).join(''))).join(''))).join(''))) + ' in spec.ingress[].exceptFrom[].serviceAccount; write one of name, namespace'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.from) || item1.from == null || item1.from.all(item2, item2.all(key, key in ['cidr', 'domainName', 'group', 'namespace', 'service', 'serviceAccount', 'spiffeID', 'trustDomain'])))"
    message: "unknown field in spec.ingress[].from[]; write one of cidr, domainName, group, namespace, service, serviceAccount, spiffeID, trustDomain"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null ? '' : variables.policy.spec.ingress.map(item1, (!has(item1.from) || item1.from == null ? '' : item1.from.map(item2, item2.map(key, !(key in ['cidr', 'domainName', 'group', 'namespace', 'service', 'serviceAccount', 'spiffeID', 'trustDomain']), ' ' + key).join('')).join(''))).join(''))) + ' in spec.ingress[].from[]; write one of cidr, domainName, group, namespace, service, serviceAccount, spiffeID, trustDomain'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.from) || item1.from == null || item1.from.all(item2, !has(item2.service) || item2.service == null || item2.service.all(key, key in ['name', 'namespace'])))"
    message: "unknown field in spec.ingress[].from[].service; write one of name, namespace"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null ? '' : variables.policy.spec.ingress.map(item1, (!has(item1.from) || item1.from == null ? '' : item1.from.map(item2, (!has(item2.service) || item2.service == null ? '' : item2.service.map(key, !(key in ['name', 'namespace']), ' ' + key).join(''))).join(''))).join(''))) + ' in spec.ingress[].from[].service; write one of name, namespace'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.from) || item1.from == null || item1.from.all(item2, !has(item2.serviceAccount) || item2.serviceAccount == null || item2.serviceAccount.all(key, key in ['name', 'namespace'])))"
    message: "unknown field in spec.ingress[].from[].serviceAccount; write one of name, namespace"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null ? '' : variables.policy.spec.ingress.map(item1, (!has(item1.from) || item1.from == null ? '' : item1.from.map(item2, (!has(item2.serviceAccount) || item2.serviceAccount == null ? '' : item2.serviceAccount.map(key, !(key in ['name', 'namespace']), ' ' + key).join(''))).join(''))).join(''))) + ' in spec.ingress[].from[].serviceAccount; write one of name, namespace'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.ports) || item1.ports != null)"
    message: "spec.ingress[].ports has no value; fill it in or leave it out"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.ports) || item1.ports == null || item1.ports.all(item2, item2.all(key, key in ['endPort', 'except', 'port', 'protocol'])))"
    message: "unknown field in spec.ingress[].ports[]; write one of endPort, except, port, protocol"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null ? '' : variables.policy.spec.ingress.map(item1, (!has(item1.ports) || item1.ports == null ? '' : item1.ports.map(item2, item2.map(key, !(key in ['endPort', 'except', 'port', 'protocol']), ' ' + key).join('')).join(''))).join(''))) + ' in spec.ingress[].ports[]; write one of endPort, except, port, protocol'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.ports) || item1.ports == null || item1.ports.all(item2, !has(item2.except) || item2.except != null))"
    message: "spec.ingress[].ports[].except has no value; fill it in or leave it out"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.ports) || item1.ports == null || item1.ports.all(item2, !has(item2.port) || item2.port != null))"
    message: "spec.ingress[].ports[].port has no value; fill it in or leave it out"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.subject) || variables.policy.spec.subject != null"
    message: "spec.subject has no value; fill it in or leave it out"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.subject) || variables.policy.spec.subject == null || variables.policy.spec.subject.all(key, key in ['serviceAccounts'])"
    message: "unknown field in spec.subject; write one of serviceAccounts"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.subject) || variables.policy.spec.subject == null ? '' : variables.policy.spec.subject.map(key, !(key in ['serviceAccounts']), ' ' + key).join(''))) + ' in spec.subject; write one of serviceAccounts'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.subject) || variables.policy.spec.subject == null || !has(variables.policy.spec.subject.serviceAccounts) || variables.policy.spec.subject.serviceAccounts != null"
    message: "spec.subject.serviceAccounts has no value; fill it in or leave it out"
  # kubectl apply removes a field with no value before it sends the policy, but shows it in an annotation.
  - expression: >-
      variables.applied == variables.appliedBefore ||
      !variables.applied.matches('"(except|exceptFrom|exceptTo|port|ports|serviceAccounts|subject)":null')
    message: one of except, exceptFrom, exceptTo, port, ports, serviceAccounts, subject has no value; fill it in or leave it out
  # A port is left if the range is longer than the list, or starts with one, or has one just after an exception.
  - expression: >-
      variables.policy.spec.?ingress.orValue([]).all(rule, !has(rule.ports) || rule.ports == null ||
      rule.ports.all(entry, !has(entry.except) || entry.except == null || !has(entry.port) || entry.port == null ||
      entry.?endPort.orValue(entry.port) - entry.port >= size(entry.except) || !(entry.port in entry.except) ||
      entry.except.exists(port, port < entry.?endPort.orValue(entry.port) && !(port + 1 in entry.except))))
    message: spec.ingress[].ports[].except leaves no port; remove the whole entry
  # A port is left if the range is longer than the list, or starts with one, or has one just after an exception.
  - expression: >-
      variables.policy.spec.?egress.orValue([]).all(rule, !has(rule.ports) || rule.ports == null ||
      rule.ports.all(entry, !has(entry.except) || entry.except == null || !has(entry.port) || entry.port == null ||
      entry.?endPort.orValue(entry.port) - entry.port >= size(entry.except) || !(entry.port in entry.except) ||
      entry.except.exists(port, port < entry.?endPort.orValue(entry.port) && !(port + 1 in entry.except))))
    message: spec.egress[].ports[].except leaves no port; remove the whole entry
---
# Source: watchword/templates/policy-admission.yaml
# What the CRD's own rules cannot see, or cannot afford.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: watchword-clusteridentitypolicies
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [watchword.dev], apiVersions: [v1alpha1], resources: [clusteridentitypolicies], operations: [CREATE, UPDATE]}
  matchConditions:
  # A bad policy that is already stored must still be able to lose a finalizer.
  - name: more-than-metadata-changes
    expression: oldObject == null || object.metadata.generation != oldObject.metadata.generation
  variables:
  - {name: policy, expression: dyn(object)}
  - name: applied
    expression: variables.policy.metadata.?annotations[?'kubectl.kubernetes.io/last-applied-configuration'].orValue('')
  - name: appliedBefore
    expression: >-
      oldObject == null ? '' :
      dyn(oldObject).metadata.?annotations[?'kubectl.kubernetes.io/last-applied-configuration'].orValue('')
  validations:
  - expression: "variables.policy.all(key, key in ['apiVersion', 'kind', 'metadata', 'spec', 'status'])"
    message: "unknown field in the object; write one of apiVersion, kind, metadata, spec, status"
    messageExpression: "'unknown field' + variables.policy.map(key, !(key in ['apiVersion', 'kind', 'metadata', 'spec', 'status']), ' ' + key).join('') + ' in the object; write one of apiVersion, kind, metadata, spec, status'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || variables.policy.spec.all(key, key in ['defaultDeny', 'egress', 'ingress', 'mode', 'subject'])"
    message: "unknown field in spec; write one of defaultDeny, egress, ingress, mode, subject"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : variables.policy.spec.map(key, !(key in ['defaultDeny', 'egress', 'ingress', 'mode', 'subject']), ' ' + key).join('')) + ' in spec; write one of defaultDeny, egress, ingress, mode, subject'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, item1.all(key, key in ['action', 'allowPlaintext', 'exceptTo', 'name', 'ports', 'to']))"
    message: "unknown field in spec.egress[]; write one of action, allowPlaintext, exceptTo, name, ports, to"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.egress) || variables.policy.spec.egress == null ? '' : variables.policy.spec.egress.map(item1, item1.map(key, !(key in ['action', 'allowPlaintext', 'exceptTo', 'name', 'ports', 'to']), ' ' + key).join('')).join(''))) + ' in spec.egress[]; write one of action, allowPlaintext, exceptTo, name, ports, to'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.exceptTo) || item1.exceptTo != null)"
    message: "spec.egress[].exceptTo has no value; fill it in or leave it out"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.exceptTo) || item1.exceptTo == null || item1.exceptTo.all(item2, item2.all(key, key in ['cidr', 'domainName', 'group', 'namespace', 'service', 'serviceAccount', 'spiffeID', 'trustDomain'])))"
    message: "unknown field in spec.egress[].exceptTo[]; write one of cidr, domainName, group, namespace, service, serviceAccount, spiffeID, trustDomain"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.egress) || variables.policy.spec.egress == null ? '' : variables.policy.spec.egress.map(item1, (!has(item1.exceptTo) || item1.exceptTo == null ? '' : item1.exceptTo.map(item2, item2.map(key, !(key in ['cidr', 'domainName', 'group', 'namespace', 'service', 'serviceAccount', 'spiffeID', 'trustDomain']), ' ' + key).join('')).join(''))).join(''))) + ' in spec.egress[].exceptTo[]; write one of cidr, domainName, group, namespace, service, serviceAccount, spiffeID, trustDomain'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.exceptTo) || item1.exceptTo == null || item1.exceptTo.all(item2, !has(item2.service) || item2.service == null || item2.service.all(key, key in ['name', 'namespace'])))"
    message: "unknown field in spec.egress[].exceptTo[].service; write one of name, namespace"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.egress) || variables.policy.spec.egress == null ? '' : variables.policy.spec.egress.map(item1, (!has(item1.exceptTo) || item1.exceptTo == null ? '' : item1.exceptTo.map(item2, (!has(item2.service) || item2.service == null ? '' : item2.service.map(key, !(key in ['name', 'namespace']), ' ' + key).join(''))).join(''))).join(''))) + ' in spec.egress[].exceptTo[].service; write one of name, namespace'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.exceptTo) || item1.exceptTo == null || item1.exceptTo.all(item2, !has(item2.serviceAccount) || item2.serviceAccount == null || item2.serviceAccount.all(key, key in ['name', 'namespace'])))"
    message: "unknown field in spec.egress[].exceptTo[].serviceAccount; write one of name, namespace"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.egress) || variables.policy.spec.egress == null ? '' : variables.policy.spec.egress.map(item1, (!has(item1.exceptTo) || item1.exceptTo == null ? '' : item1.exceptTo.map(item2, (!has(item2.serviceAccount) || item2.serviceAccount == null ? '' : item2.serviceAccount.map(key, !(key in ['name', 'namespace']), ' ' + key).join(''))).join(''))).join(''))) + ' in spec.egress[].exceptTo[].serviceAccount; write one of name, namespace'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.ports) || item1.ports != null)"
    message: "spec.egress[].ports has no value; fill it in or leave it out"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.ports) || item1.ports == null || item1.ports.all(item2, item2.all(key, key in ['endPort', 'except', 'port', 'protocol'])))"
    message: "unknown field in spec.egress[].ports[]; write one of endPort, except, port, protocol"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.egress) || variables.policy.spec.egress == null ? '' : variables.policy.spec.egress.map(item1, (!has(item1.ports) || item1.ports == null ? '' : item1.ports.map(item2, item2.map(key, !(key in ['endPort', 'except', 'port', 'protocol']), ' ' + key).join('')).join(''))).join(''))) + ' in spec.egress[].ports[]; write one of endPort, except, port, protocol'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.ports) || item1.ports == null || item1.ports.all(item2, !has(item2.except) || item2.except != null))"
    message: "spec.egress[].ports[].except has no value; fill it in or leave it out"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.ports) || item1.ports == null || item1.ports.all(item2, !has(item2.port) || item2.port != null))"
    message: "spec.egress[].ports[].port has no value; fill it in or leave it out"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.to) || item1.to == null || item1.to.all(item2, item2.all(key, key in ['cidr', 'domainName', 'group', 'namespace', 'service', 'serviceAccount', 'spiffeID', 'trustDomain'])))"
    message: "unknown field in spec.egress[].to[]; write one of cidr, domainName, group, namespace, service, serviceAccount, spiffeID, trustDomain"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.egress) || variables.policy.spec.egress == null ? '' : variables.policy.spec.egress.map(item1, (!has(item1.to) || item1.to == null ? '' : item1.to.map(item2, item2.map(key, !(key in ['cidr', 'domainName', 'group', 'namespace', 'service', 'serviceAccount', 'spiffeID', 'trustDomain']), ' ' + key).join('')).join(''))).join(''))) + ' in spec.egress[].to[]; write one of cidr, domainName, group, namespace, service, serviceAccount, spiffeID, trustDomain'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.to) || item1.to == null || item1.to.all(item2, !has(item2.service) || item2.service == null || item2.service.all(key, key in ['name', 'namespace'])))"
    message: "unknown field in spec.egress[].to[].service; write one of name, namespace"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.egress) || variables.policy.spec.egress == null ? '' : variables.policy.spec.egress.map(item1, (!has(item1.to) || item1.to == null ? '' : item1.to.map(item2, (!has(item2.service) || item2.service == null ? '' : item2.service.map(key, !(key in ['name', 'namespace']), ' ' + key).join(''))).join(''))).join(''))) + ' in spec.egress[].to[].service; write one of name, namespace'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.egress) || variables.policy.spec.egress == null || variables.policy.spec.egress.all(item1, !has(item1.to) || item1.to == null || item1.to.all(item2, !has(item2.serviceAccount) || item2.serviceAccount == null || item2.serviceAccount.all(key, key in ['name', 'namespace'])))"
    message: "unknown field in spec.egress[].to[].serviceAccount; write one of name, namespace"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.egress) || variables.policy.spec.egress == null ? '' : variables.policy.spec.egress.map(item1, (!has(item1.to) || item1.to == null ? '' : item1.to.map(item2, (!has(item2.serviceAccount) || item2.serviceAccount == null ? '' : item2.serviceAccount.map(key, !(key in ['name', 'namespace']), ' ' + key).join(''))).join(''))).join(''))) + ' in spec.egress[].to[].serviceAccount; write one of name, namespace'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, item1.all(key, key in ['action', 'allowPlaintext', 'exceptFrom', 'from', 'name', 'ports']))"
    message: "unknown field in spec.ingress[]; write one of action, allowPlaintext, exceptFrom, from, name, ports"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null ? '' : variables.policy.spec.ingress.map(item1, item1.map(key, !(key in ['action', 'allowPlaintext', 'exceptFrom', 'from', 'name', 'ports']), ' ' + key).join('')).join(''))) + ' in spec.ingress[]; write one of action, allowPlaintext, exceptFrom, from, name, ports'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.exceptFrom) || item1.exceptFrom != null)"
    message: "spec.ingress[].exceptFrom has no value; fill it in or leave it out"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.exceptFrom) || item1.exceptFrom == null || item1.exceptFrom.all(item2, item2.all(key, key in ['cidr', 'domainName', 'group', 'namespace', 'service', 'serviceAccount', 'spiffeID', 'trustDomain'])))"
    message: "unknown field in spec.ingress[].exceptFrom[]; write one of cidr, domainName, group, namespace, service, serviceAccount, spiffeID, trustDomain"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null ? '' : variables.policy.spec.ingress.map(item1, (!has(item1.exceptFrom) || item1.exceptFrom == null ? '' : item1.exceptFrom.map(item2, item2.map(key, !(key in ['cidr', 'domainName', 'group', 'namespace', 'service', 'serviceAccount', 'spiffeID', 'trustDomain']), ' ' + key).join('')).join(''))).join(''))) + ' in spec.ingress[].exceptFrom[]; write one of cidr, domainName, group, namespace, service, serviceAccount, spiffeID, trustDomain'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.exceptFrom) || item1.exceptFrom == null || item1.exceptFrom.all(item2, !has(item2.service) || item2.service == null || item2.service.all(key, key in ['name', 'namespace'])))"
    message: "unknown field in spec.ingress[].exceptFrom[].service; write one of name, namespace"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null ? '' : variables.policy.spec.ingress.map(item1, (!has(item1.exceptFrom) || item1.exceptFrom == null ? '' : item1.exceptFrom.map(item2, (!has(item2.service) || item2.service == null ? '' : item2.service.map(key, !(key in ['name', 'namespace']), ' ' + key).join(''))).join(''))).join(''))) + ' in spec.ingress[].exceptFrom[].service; write one of name, namespace'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.exceptFrom) || item1.exceptFrom == null || item1.exceptFrom.all(item2, !has(item2.serviceAccount) || item2.serviceAccount == null || item2.serviceAccount.all(key, key in ['name', 'namespace'])))"
    message: "unknown field in spec.ingress[].exceptFrom[].serviceAccount; write one of name, namespace"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null ? '' : variables.policy.spec.ingress.map(item1, (!has(item1.exceptFrom) || item1.exceptFrom == null ? '' : item1.exceptFrom.map(item2, (!has(item2.serviceAccount) || item2.serviceAccount == null ? '' : item2.serviceAccount.map(key, !(key in ['name', 'namespace']), ' ' + key).join(''))).join(''))).join(''))) + ' in spec.ingress[].exceptFrom[].serviceAccount; write one of name, namespace'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.from) || item1.from == null || item1.from.all(item2, item2.all(key, key in ['cidr', 'domainName', 'group', 'namespace', 'service', 'serviceAccount', 'spiffeID', 'trustDomain'])))"
    message: "unknown field in spec.ingress[].from[]; write one of cidr, domainName, group, namespace, service, serviceAccount, spiffeID, trustDomain"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null ? '' : variables.policy.spec.ingress.map(item1, (!has(item1.from) || item1.from == null ? '' : item1.from.map(item2, item2.map(key, !(key in ['cidr', 'domainName', 'group', 'namespace', 'service', 'serviceAccount', 'spiffeID', 'trustDomain']), ' ' + key).join('')).join(''))).join(''))) + ' in spec.ingress[].from[]; write one of cidr, domainName, group, namespace, service, serviceAccount, spiffeID, trustDomain'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.from) || item1.from == null || item1.from.all(item2, !has(item2.service) || item2.service == null || item2.service.all(key, key in ['name', 'namespace'])))"
    message: "unknown field in spec.ingress[].from[].service; write one of name, namespace"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null ? '' : variables.policy.spec.ingress.map(item1, (!has(item1.from) || item1.from == null ? '' : item1.from.map(item2, (!has(item2.service) || item2.service == null ? '' : item2.service.map(key, !(key in ['name', 'namespace']), ' ' + key).join(''))).join(''))).join(''))) + ' in spec.ingress[].from[].service; write one of name, namespace'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.from) || item1.from == null || item1.from.all(item2, !has(item2.serviceAccount) || item2.serviceAccount == null || item2.serviceAccount.all(key, key in ['name', 'namespace'])))"
    message: "unknown field in spec.ingress[].from[].serviceAccount; write one of name, namespace"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null ? '' : variables.policy.spec.ingress.map(item1, (!has(item1.from) || item1.from == null ? '' : item1.from.map(item2, (!has(item2.serviceAccount) || item2.serviceAccount == null ? '' : item2.serviceAccount.map(key, !(key in ['name', 'namespace']), ' ' + key).join(''))).join(''))).join(''))) + ' in spec.ingress[].from[].serviceAccount; write one of name, namespace'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.ports) || item1.ports != null)"
    message: "spec.ingress[].ports has no value; fill it in or leave it out"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.ports) || item1.ports == null || item1.ports.all(item2, item2.all(key, key in ['endPort', 'except', 'port', 'protocol'])))"
    message: "unknown field in spec.ingress[].ports[]; write one of endPort, except, port, protocol"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null ? '' : variables.policy.spec.ingress.map(item1, (!has(item1.ports) || item1.ports == null ? '' : item1.ports.map(item2, item2.map(key, !(key in ['endPort', 'except', 'port', 'protocol']), ' ' + key).join('')).join(''))).join(''))) + ' in spec.ingress[].ports[]; write one of endPort, except, port, protocol'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.ports) || item1.ports == null || item1.ports.all(item2, !has(item2.except) || item2.except != null))"
    message: "spec.ingress[].ports[].except has no value; fill it in or leave it out"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.ingress) || variables.policy.spec.ingress == null || variables.policy.spec.ingress.all(item1, !has(item1.ports) || item1.ports == null || item1.ports.all(item2, !has(item2.port) || item2.port != null))"
    message: "spec.ingress[].ports[].port has no value; fill it in or leave it out"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.subject) || variables.policy.spec.subject == null || variables.policy.spec.subject.all(key, key in ['allNamespaces', 'exceptNamespaces', 'namespaces', 'serviceAccounts'])"
    message: "unknown field in spec.subject; write one of allNamespaces, exceptNamespaces, namespaces, serviceAccounts"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.subject) || variables.policy.spec.subject == null ? '' : variables.policy.spec.subject.map(key, !(key in ['allNamespaces', 'exceptNamespaces', 'namespaces', 'serviceAccounts']), ' ' + key).join(''))) + ' in spec.subject; write one of allNamespaces, exceptNamespaces, namespaces, serviceAccounts'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.subject) || variables.policy.spec.subject == null || !has(variables.policy.spec.subject.exceptNamespaces) || variables.policy.spec.subject.exceptNamespaces != null"
    message: "spec.subject.exceptNamespaces has no value; fill it in or leave it out"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.subject) || variables.policy.spec.subject == null || !has(variables.policy.spec.subject.serviceAccounts) || variables.policy.spec.subject.serviceAccounts == null || variables.policy.spec.subject.serviceAccounts.all(item1, item1.all(key, key in ['name', 'namespace']))"
    message: "unknown field in spec.subject.serviceAccounts[]; write one of name, namespace"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.subject) || variables.policy.spec.subject == null ? '' : (!has(variables.policy.spec.subject.serviceAccounts) || variables.policy.spec.subject.serviceAccounts == null ? '' : variables.policy.spec.subject.serviceAccounts.map(item1, item1.map(key, !(key in ['name', 'namespace']), ' ' + key).join('')).join('')))) + ' in spec.subject.serviceAccounts[]; write one of name, namespace'"
  # kubectl apply removes a field with no value before it sends the policy, but shows it in an annotation.
  - expression: >-
      variables.applied == variables.appliedBefore ||
      !variables.applied.matches('"(except|exceptFrom|exceptNamespaces|exceptTo|port|ports)":null')
    message: one of except, exceptFrom, exceptNamespaces, exceptTo, port, ports has no value; fill it in or leave it out
  # A port is left if the range is longer than the list, or starts with one, or has one just after an exception.
  - expression: >-
      variables.policy.spec.?ingress.orValue([]).all(rule, !has(rule.ports) || rule.ports == null ||
      rule.ports.all(entry, !has(entry.except) || entry.except == null || !has(entry.port) || entry.port == null ||
      entry.?endPort.orValue(entry.port) - entry.port >= size(entry.except) || !(entry.port in entry.except) ||
      entry.except.exists(port, port < entry.?endPort.orValue(entry.port) && !(port + 1 in entry.except))))
    message: spec.ingress[].ports[].except leaves no port; remove the whole entry
  # A port is left if the range is longer than the list, or starts with one, or has one just after an exception.
  - expression: >-
      variables.policy.spec.?egress.orValue([]).all(rule, !has(rule.ports) || rule.ports == null ||
      rule.ports.all(entry, !has(entry.except) || entry.except == null || !has(entry.port) || entry.port == null ||
      entry.?endPort.orValue(entry.port) - entry.port >= size(entry.except) || !(entry.port in entry.except) ||
      entry.except.exists(port, port < entry.?endPort.orValue(entry.port) && !(port + 1 in entry.except))))
    message: spec.egress[].ports[].except leaves no port; remove the whole entry
---
# Source: watchword/templates/policy-admission.yaml
# What the CRD's own rules cannot see, or cannot afford.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: watchword-trustdomains
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [watchword.dev], apiVersions: [v1alpha1], resources: [trustdomains], operations: [CREATE, UPDATE]}
  matchConditions:
  # A bad policy that is already stored must still be able to lose a finalizer.
  - name: more-than-metadata-changes
    expression: oldObject == null || object.metadata.generation != oldObject.metadata.generation
  variables:
  - {name: policy, expression: dyn(object)}
  - {name: bundle, expression: "variables.policy.spec.?bundle.orValue('{}')"}
  - {name: ca, expression: "variables.policy.spec.?bundleEndpoint.?ca.orValue('-----BEGIN CERTIFICATE-----')"}
  validations:
  - expression: "variables.policy.all(key, key in ['apiVersion', 'kind', 'metadata', 'spec', 'status'])"
    message: "unknown field in the object; write one of apiVersion, kind, metadata, spec, status"
    messageExpression: "'unknown field' + variables.policy.map(key, !(key in ['apiVersion', 'kind', 'metadata', 'spec', 'status']), ' ' + key).join('') + ' in the object; write one of apiVersion, kind, metadata, spec, status'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || variables.policy.spec.all(key, key in ['ambient', 'bundle', 'bundleEndpoint', 'networks', 'pollsOurBundle'])"
    message: "unknown field in spec; write one of ambient, bundle, bundleEndpoint, networks, pollsOurBundle"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : variables.policy.spec.map(key, !(key in ['ambient', 'bundle', 'bundleEndpoint', 'networks', 'pollsOurBundle']), ' ' + key).join('')) + ' in spec; write one of ambient, bundle, bundleEndpoint, networks, pollsOurBundle'"
  - expression: "!has(variables.policy.spec) || variables.policy.spec == null || !has(variables.policy.spec.bundleEndpoint) || variables.policy.spec.bundleEndpoint == null || variables.policy.spec.bundleEndpoint.all(key, key in ['ca', 'profile', 'spiffeID', 'url'])"
    message: "unknown field in spec.bundleEndpoint; write one of ca, profile, spiffeID, url"
    messageExpression: "'unknown field' + (!has(variables.policy.spec) || variables.policy.spec == null ? '' : (!has(variables.policy.spec.bundleEndpoint) || variables.policy.spec.bundleEndpoint == null ? '' : variables.policy.spec.bundleEndpoint.map(key, !(key in ['ca', 'profile', 'spiffeID', 'url']), ' ' + key).join(''))) + ' in spec.bundleEndpoint; write one of ca, profile, spiffeID, url'"
  - expression: object.metadata.name != 'cluster.local'
    message: >-
      metadata.name is the local trust domain's, for which no foreign root may vouch; to share it, set
      sharedTrustDomain in the chart
  - expression: object.metadata.name == 'cluster.local' || !variables.policy.spec.?ambient.orValue(false)
    message: spec.ambient is only for the local trust domain; write cluster.local as metadata.name
  # A CRD's own rule would quote the text in its refusal.
  - expression: "!variables.bundle.contains('PRIVATE KEY')"
    message: spec.bundle holds a private key, which must now count as disclosed
  - expression: variables.bundle.contains('-----BEGIN') || variables.bundle.contains('{')
    message: spec.bundle is neither PEM certificates nor a JSON Web Key Set
  - expression: >-
      size(variables.bundle.split('-----BEGIN')) == size(variables.bundle.split('-----END'))
    message: spec.bundle ends in the middle of a PEM block
  - expression: >-
      has(variables.policy.spec.bundle) ||
      !variables.policy.spec.?bundleEndpoint.?spiffeID.orValue('').startsWith('spiffe://' + object.metadata.name + '/')
    message: spec.bundle is required; write its present roots, by which the endpoint's first reply is authenticated
  - expression: "!variables.ca.contains('PRIVATE KEY')"
    message: spec.bundleEndpoint.ca holds a private key, which must now count as disclosed
  - expression: variables.ca.contains('-----BEGIN CERTIFICATE-----')
    message: spec.bundleEndpoint.ca holds no PEM certificate; leave it out to trust the public CAs
---
# Source: watchword/templates/report-admission.yaml
# RBAC cannot tie an agent to one Lease. Without this, a node could report for another, or take the issuer's turn.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: watchword-agent-report
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [coordination.k8s.io]
      apiVersions: ["*"]
      resources: [leases]
      operations: [CREATE, UPDATE]
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: "watchword"}
  matchConditions:
  - name: from-an-agent
    expression: request.userInfo.username == 'system:serviceaccount:watchword:watchword-agent'
  validations:
  - expression: >-
      request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      .exists(node, object.metadata.name == 'watchword-agent-' + node)
    message: an agent may write only the Lease of the node that its token names
---
# Source: watchword/templates/address-claims.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: watchword-address-claim
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  policyName: watchword-address-claim
  validationActions: [Deny]
---
# Source: watchword/templates/fetched-bundle-admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: watchword-fetched-bundle
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  policyName: watchword-fetched-bundle
  validationActions: [Deny]
---
# Source: watchword/templates/flow-reports.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: watchword-flow-report
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  policyName: watchword-flow-report
  validationActions: [Deny]
---
# Source: watchword/templates/label-admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: watchword-mesh-label
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  policyName: watchword-mesh-label
  validationActions: [Deny]
---
# Source: watchword/templates/policy-admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: watchword-identitypolicies
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  policyName: watchword-identitypolicies
  validationActions: [Deny]
---
# Source: watchword/templates/policy-admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: watchword-clusteridentitypolicies
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  policyName: watchword-clusteridentitypolicies
  validationActions: [Deny]
---
# Source: watchword/templates/policy-admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: watchword-trustdomains
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  policyName: watchword-trustdomains
  validationActions: [Deny]
---
# Source: watchword/templates/report-admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: watchword-agent-report
  labels: {app.kubernetes.io/name: watchword, app.kubernetes.io/component: api}
spec:
  policyName: watchword-agent-report
  validationActions: [Deny]
