"""The Kubernetes kinds that Watchword reads or writes, and their paths on the API server."""

from typing import NamedTuple

from watchword.kube import shapes

_UPSTREAM = "policy.networking.k8s.io"


class Resource(NamedTuple):
    """One kind, in the API version that Watchword uses."""

    api_version: str
    kind: str
    plural: str
    shape: type[shapes.MetadataShape | shapes.PodShape] = shapes.FullShape  # the fields that a watch decodes
    optional: bool = False  # the server may not have the kind, and may gain or lose it at any time
    numerous: bool = False  # a large cluster has so many that listing them again is worth avoiding
    dispensable: bool = False  # a reader that may not list it goes on without it, as under an older chart's roles

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def path(self, namespace: str = "", name: str = "") -> str:
        root = f"/apis/{self.api_version}" if "/" in self.api_version else f"/api/{self.api_version}"
        return "/".join(part for part in (root, namespace and f"namespaces/{namespace}", self.plural, name) if part)


NAMESPACES = Resource("v1", "Namespace", "namespaces", shapes.MetadataShape)
SERVICE_ACCOUNTS = Resource("v1", "ServiceAccount", "serviceaccounts", shapes.MetadataShape, numerous=True)
PODS = Resource("v1", "Pod", "pods", shapes.PodShape, numerous=True)
NODES = Resource("v1", "Node", "nodes", shapes.NodeShape, numerous=True)
SERVICES = Resource("v1", "Service", "services", numerous=True)
SERVICE_CIDRS = Resource("networking.k8s.io/v1", "ServiceCIDR", "servicecidrs", optional=True)
CONFIG_MAPS = Resource("v1", "ConfigMap", "configmaps")
SECRETS = Resource("v1", "Secret", "secrets")
LEASES = Resource("coordination.k8s.io/v1", "Lease", "leases")
SIGNING_REQUESTS = Resource("certificates.k8s.io/v1", "CertificateSigningRequest", "certificatesigningrequests")
SELF_REVIEWS = Resource("authentication.k8s.io/v1", "SelfSubjectReview", "selfsubjectreviews")
TOKEN_REVIEWS = Resource("authentication.k8s.io/v1", "TokenReview", "tokenreviews")
ACCESS_REVIEWS = Resource("authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews")
DEFINITIONS = Resource(
    "apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions", shapes.MetadataShape
)
DAEMON_SETS = Resource("apps/v1", "DaemonSet", "daemonsets")
JOBS = Resource("batch/v1", "Job", "jobs")
EVENTS = Resource("v1", "Event", "events")
RUNTIME_CLASSES = Resource("node.k8s.io/v1", "RuntimeClass", "runtimeclasses")
NETWORK_POLICIES = Resource("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
CONTROLLERS = (
    Resource("apps/v1", "Deployment", "deployments"),
    Resource("apps/v1", "ReplicaSet", "replicasets"),
    Resource("apps/v1", "StatefulSet", "statefulsets"),
    DAEMON_SETS,
    JOBS,
    Resource("batch/v1", "CronJob", "cronjobs"),
    Resource("v1", "ReplicationController", "replicationcontrollers", dispensable=True),
)
CLUSTER_IDENTITY_POLICIES = Resource(
    "watchword.dev/v1alpha1", "ClusterIdentityPolicy", "clusteridentitypolicies", optional=True
)
TRUST_DOMAINS = Resource("watchword.dev/v1alpha1", "TrustDomain", "trustdomains", optional=True)
ADDRESS_CLAIMS = Resource(
    "watchword.dev/v1alpha1", "AddressClaim", "addressclaims", optional=True, numerous=True, dispensable=True
)
FLOW_REPORTS = Resource("watchword.dev/v1alpha1", "FlowReport", "flowreports", optional=True, numerous=True)
FLOW_RECORDS = Resource("watchword.dev/v1alpha1", "FlowRecord", "flowrecords", optional=True, numerous=True)
NAMESPACE_REPORTS = Resource("watchword.dev/v1alpha1", "NamespaceReport", "namespacereports", optional=True)
# Where some CNIs say that pods live. These are read only if no pod network is configured.
POD_POOLS = (
    Resource("crd.projectcalico.org/v1", "IPPool", "ippools", optional=True, dispensable=True),
    Resource(
        "cilium.io/v2",
        "CiliumNode",
        "ciliumnodes",
        shapes.CiliumNodeShape,
        optional=True,
        numerous=True,
        dispensable=True,
    ),
    Resource("config.openshift.io/v1", "Network", "networks", optional=True, dispensable=True),
)

# The issuer writes conditions to these kinds. NetworkPolicy has no status.
POLICIES_WITH_STATUS = (
    Resource(f"{_UPSTREAM}/v1alpha1", "AdminNetworkPolicy", "adminnetworkpolicies", optional=True),
    Resource(f"{_UPSTREAM}/v1alpha1", "BaselineAdminNetworkPolicy", "baselineadminnetworkpolicies", optional=True),
    Resource(f"{_UPSTREAM}/v1alpha2", "ClusterNetworkPolicy", "clusternetworkpolicies", optional=True),
    Resource("watchword.dev/v1alpha1", "IdentityPolicy", "identitypolicies", optional=True),
    CLUSTER_IDENTITY_POLICIES,
)
# Every kind that can affect a decision. Each agent watches all of them.
CLUSTER_VIEW = (
    NAMESPACES,
    SERVICE_ACCOUNTS,
    PODS,
    SERVICES,
    NODES,
    Resource("discovery.k8s.io/v1", "EndpointSlice", "endpointslices", shapes.EndpointSliceShape, numerous=True),
    SERVICE_CIDRS,
    NETWORK_POLICIES,
    *POLICIES_WITH_STATUS,
    TRUST_DOMAINS,
    ADDRESS_CLAIMS,
)
