{{/*
The schemas of Watchword's kinds. They follow identity_policy.py and trust_domain.py in policy/readers.

The API server drops an unknown field, or one with no value, before anything can refuse it, and what is left often
allows more than was meant. So every object keeps its unknown fields, and a field whose absence means "all" is
nullable. A CRD's rules can see neither case: policy-admission.yaml refuses both.

Lists have a maxItems because the API server bounds the cost of the rules in advance.
*/}}

{{- define "watchword.schema.object" -}}
type: object
x-kubernetes-preserve-unknown-fields: true
{{- end }}

{{- define "watchword.schema.name" -}}
type: string
maxLength: 253
pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
{{- end }}

{{- define "watchword.schema.names" -}}
type: array
minItems: 1
maxItems: 1000
items:
  {{- include "watchword.schema.name" . | nindent 2 }}
{{- end }}

{{- define "watchword.schema.reference" -}}
{{ include "watchword.schema.object" . }}
required: [namespace, name]
properties:
  namespace:
    description: The namespace of the {{ . }}.
    {{- include "watchword.schema.name" . | nindent 4 }}
  name:
    description: The name of the {{ . }}.
    {{- include "watchword.schema.name" . | nindent 4 }}
{{- end }}

{{- define "watchword.schema.cidr" -}}
type: string
maxLength: 49
x-kubernetes-validations:
- rule: isCIDR(self)
  message: write a CIDR, such as 10.0.0.0/8 or fd00::/64
{{- end }}

{{- define "watchword.schema.spiffeID" -}}
type: string
maxLength: 2048
pattern: ^spiffe://[a-z0-9._-]{1,255}(/(\.{0,2}[A-Za-z0-9_-]|\.{3})[A-Za-z0-9._-]*)+$
{{- end }}

{{- define "watchword.schema.directions" -}}
type: array
items: {type: string, enum: [Ingress, Egress]}
{{- end }}

{{- define "watchword.schema.domainName" -}}
{{- $label := "[A-Za-z0-9_]([A-Za-z0-9_-]{0,61}[A-Za-z0-9])?" -}}
type: string
maxLength: 254
pattern: ^(\*\.)?({{ $label }}\.)+{{ $label }}\.?$
x-kubernetes-validations:
- rule: size(self) <= 253 || self.endsWith('.')
  message: a domainName has at most 253 characters, besides a final dot
- rule: "!self.matches('[.][0-9]+[.]?$')"
  message: this domainName is an address; write it as a cidr
{{- end }}

{{- define "watchword.schema.onlyForEgressAllow" -}}
domainName can only be a peer that an egress rule allows, since a pod can reach an address without looking its name up; deny the rest, and allow the names
{{- end }}

{{/* Given the list's key: "from", "to", "exceptFrom" or "exceptTo". */}}
{{- define "watchword.schema.peers" -}}
type: array
minItems: 1
maxItems: 100
items:
  {{- include "watchword.schema.object" . | nindent 2 }}
  x-kubernetes-validations:
  - rule: >-
      [has(self.serviceAccount), has(self.__namespace__), has(self.spiffeID), has(self.trustDomain),
      has(self.service), has(self.cidr), has(self.domainName), has(self.group)].exists_one(given, given)
    message: write exactly one of serviceAccount, namespace, spiffeID, trustDomain, service, cidr, domainName or group
  {{- if ne . "to" }}
  - rule: "!has(self.domainName)"
    message: {{ include "watchword.schema.onlyForEgressAllow" . }}
  {{- end }}
  {{- if has . (list "from" "exceptFrom") }}
  - rule: "!has(self.service)"
    message: service is a peer for egress rules only; name the callers by serviceAccount or namespace
  {{- end }}
  properties:
    serviceAccount:
      description: That identity of the local trust domain.
      {{- include "watchword.schema.reference" "ServiceAccount" | nindent 6 }}
    namespace:
      description: Every local identity in that namespace.
      {{- include "watchword.schema.name" . | nindent 6 }}
    spiffeID:
      description: That identity, such as spiffe://cluster.local/ns/shop/sa/api.
      {{- include "watchword.schema.spiffeID" . | nindent 6 }}
    trustDomain:
      description: Every identity in that trust domain.
      type: string
      pattern: ^[a-z0-9._-]{1,255}$
    service:
      description: >-
        In egress rules only: the Service's endpoints, ready or not, on their target ports. This trusts whoever may
        edit that Service.
      {{- include "watchword.schema.reference" "Service" | nindent 6 }}
    cidr:
      description: A peer with no identity at such an address; never a pod.
      {{- include "watchword.schema.cidr" . | nindent 6 }}
    domainName:
      description: >-
        Only in the `to` of an egress Allow rule: the addresses outside the cluster that the pod has looked up under
        this name. `*.` at its start stands for one or more whole labels.
      {{- if eq . "to" }}
      {{- include "watchword.schema.domainName" . | nindent 6 }}
      {{- else }}
      type: string
      {{- end }}
    group:
      description: >-
        Nodes is a node's address, and so hostNetwork pods. Anonymous is any peer with no identity. Plaintext is a TCP
        connection that is not under mesh mTLS. Anyone is every peer.
      type: string
      enum: [Nodes, Anonymous, Plaintext, Anyone]
{{- end }}

{{- define "watchword.schema.port" -}}
{{ include "watchword.schema.object" . }}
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
{{- end }}

{{/* Given "ingress" or "egress". */}}
{{- define "watchword.schema.rules" -}}
{{- $peers := eq . "ingress" | ternary "from" "to" -}}
type: array
maxItems: 100
items:
  {{- include "watchword.schema.object" . | nindent 2 }}
  required: [action, {{ $peers }}]
  x-kubernetes-validations:
  - rule: "!has(self.allowPlaintext) || !self.allowPlaintext{{ if eq . "ingress" }} || self.action == 'Allow'{{ end }}"
    message: allowPlaintext goes only with an ingress Allow rule; remove it
  {{- if eq . "egress" }}
  - rule: self.action == 'Allow' || self.to.all(peer, !has(peer.domainName))
    message: {{ include "watchword.schema.onlyForEgressAllow" . }}
  {{- end }}
  properties:
    name:
      description: Shown in logs, metrics and explanations.
      type: string
      maxLength: 100
    action:
      description: Adding an Allow never blocks anything, and adding a Deny never opens anything.
      type: string
      enum: [Allow, Deny]
    {{ $peers }}:
      description: The peers, any of which may match. Each has exactly one field.
      {{- include "watchword.schema.peers" $peers | nindent 6 }}
    except{{ title $peers }}:
      description: Peers that are left out of this rule only.
      nullable: true
      {{- include "watchword.schema.peers" (print "except" (title $peers)) | nindent 6 }}
    ports:
      description: The destination's ports. Left out, every port of every protocol.
      type: array
      nullable: true
      minItems: 1
      maxItems: 100
      items:
        {{- include "watchword.schema.port" . | nindent 8 }}
    allowPlaintext:
      description: >-
        In ingress Allow rules only. On TCP into an enrolled pod, a peer that is named by identity must show a
        certificate; with this, its address is proof enough.
      type: boolean
{{- end }}

{{- define "watchword.schema.sharedSpec" -}}
mode:
  description: Audit reports what the policy would change, and changes nothing.
  type: string
  enum: [Enforce, Audit]
  default: Enforce
ingress:
  description: Rules for connections to the subject. Their order does not matter.
  {{- include "watchword.schema.rules" "ingress" | nindent 2 }}
egress:
  description: Rules for connections from the subject. Their order does not matter.
  {{- include "watchword.schema.rules" "egress" | nindent 2 }}
{{- end }}

{{/* Given what its conditions say. */}}
{{- define "watchword.schema.besideSpec" -}}
apiVersion: {type: string}
kind: {type: string}
metadata: {type: object}
status:
  description: What Watchword made of the object.
  type: object
  properties:
    conditions:
      description: {{ . }}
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
{{- end }}

{{- define "watchword.schema.besidePolicySpec" -}}
{{ include "watchword.schema.besideSpec" "Accepted says whether the policy could be read, ReferencesResolved whether what it names exists." }}
{{- end }}

{{- define "watchword.schema.IdentityPolicy" -}}
description: Allows or denies connections of this namespace's pods, by the identity of the peer.
{{ include "watchword.schema.object" . }}
required: [spec]
properties:
  {{- include "watchword.schema.besidePolicySpec" . | nindent 2 }}
  spec:
    description: The pods that the policy is for, and its rules.
    {{- include "watchword.schema.object" . | nindent 4 }}
    properties:
      subject:
        description: The pods that the policy is for. Left out, the whole namespace.
        {{- include "watchword.schema.object" . | nindent 8 }}
        nullable: true
        properties:
          serviceAccounts:
            description: The pods that run as these ServiceAccounts of this namespace.
            nullable: true
            {{- include "watchword.schema.names" . | nindent 12 }}
      isolate:
        description: In these directions, only identity rules admit anyone.
        {{- include "watchword.schema.directions" . | nindent 8 }}
      {{- include "watchword.schema.sharedSpec" . | nindent 6 }}
{{- end }}

{{- define "watchword.schema.ClusterIdentityPolicy" -}}
description: Allows or denies connections of pods in any namespace, by the identity of the peer.
{{ include "watchword.schema.object" . }}
required: [spec]
properties:
  {{- include "watchword.schema.besidePolicySpec" . | nindent 2 }}
  spec:
    description: The pods that the policy is for, and its rules.
    {{- include "watchword.schema.object" . | nindent 4 }}
    required: [subject]
    properties:
      subject:
        description: The pods that the policy is for. It has one of namespaces, serviceAccounts and allNamespaces.
        {{- include "watchword.schema.object" . | nindent 8 }}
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
            {{- include "watchword.schema.names" . | nindent 12 }}
          serviceAccounts:
            description: The pods that run as these ServiceAccounts.
            type: array
            minItems: 1
            maxItems: 1000
            items:
              {{- include "watchword.schema.reference" "ServiceAccount" | nindent 14 }}
          allNamespaces:
            description: Every pod, but for those of exceptNamespaces. It can only be true.
            type: boolean
          exceptNamespaces:
            description: The namespaces to leave out of allNamespaces.
            nullable: true
            {{- include "watchword.schema.names" . | nindent 12 }}
      defaultDeny:
        description: In these directions, what nothing allows is denied. A namespace cannot switch this off.
        {{- include "watchword.schema.directions" . | nindent 8 }}
      {{- include "watchword.schema.sharedSpec" . | nindent 6 }}
{{- end }}

{{- define "watchword.schema.TrustDomain" -}}
description: >-
  Another mesh's roots, and where its workloads live. The object is named for their SPIFFE trust domain. Policies can
  name its identities by spiffeID and trustDomain.
{{ include "watchword.schema.object" . }}
required: [spec]
properties:
  {{- include "watchword.schema.besideSpec" "Accepted says whether the domain is in force, RootsValid whether none of its roots has expired, BundleFetched whether the last poll worked, and PodsLabelled whether pods have Istio's tunnel label." | nindent 2 }}
      {{- /* This goes on from the properties of status. */}}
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
    {{- include "watchword.schema.object" . | nindent 4 }}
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
        {{- include "watchword.schema.object" . | nindent 8 }}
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
            {{- include "watchword.schema.spiffeID" . | nindent 12 }}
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
          {{- include "watchword.schema.cidr" . | nindent 10 }}
{{- end }}

{{- define "watchword.kinds" -}}
- {kind: IdentityPolicy, plural: identitypolicies, short: idp, scope: Namespaced, policy: true}
- {kind: ClusterIdentityPolicy, plural: clusteridentitypolicies, short: cidp, scope: Cluster, policy: true}
- {kind: TrustDomain, plural: trustdomains, short: td, scope: Cluster, policy: false}
{{- end }}
