"""Short ways to write manifests in tests."""

import os
from pathlib import Path

import pytest

from policy.cluster import Cluster
from policy.decide import decide_both
from policy.ports import Protocol
from watchword.analysis.ends.resolver import flow_between
from watchword.analysis.placement import manifest_of, place
from watchword.sources.files import objects_of

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
OWN_CASES = sorted(each.parent for each in (ROOT / "tests/cases").glob("*/expect.tsv"))
ACCESS = "net.alpha.kubernetes.io/access-policy"
ANYONE = {"group": "Anyone"}
AMBIENT, NOT_AMBIENT = ({"istio.io/dataplane-mode": mode} for mode in ("ambient", "none"))  # labels


def shared(folder):
    """Other projects' files, which are not part of this repository. CI fails without them, as a skip passes unseen."""
    if not any((SHARED / folder).glob("**/*.yaml")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the upstream {folder} are not in {SHARED / folder}")
    return SHARED / folder


def upstream_cases():
    """The folders of other projects' cases. A copy of one of ours among them is left out."""
    own = {each.name for each in OWN_CASES}
    return sorted(each.parent for each in shared("cases").glob("*/expect.tsv") if each.parent.name not in own)


def document(version, kind, name, labels=None, annotations=None, **rest):
    namespace, _, name = name.rpartition("/")
    metadata = {"name": name, "namespace": namespace, "labels": labels, "annotations": annotations}
    return {"apiVersion": version, "kind": kind, "metadata": {k: v for k, v in metadata.items() if v}, **rest}


def namespace(name, mesh=None, access=None, **labels):
    labels |= {"watchword.dev/mesh": mesh} if mesh else {}
    return document("v1", "Namespace", name, labels, access and {ACCESS: access})


def service_account(name, mesh):
    return document("v1", "ServiceAccount", name, {"watchword.dev/mesh": mesh})


def node(name, addresses=(), networks=(), **labels):
    listed = [{"type": "InternalIP", "address": address} for address in addresses]
    return document("v1", "Node", name, labels, spec={"podCIDRs": list(networks)}, status={"addresses": listed})


def claim(name, *addresses):
    return document("watchword.dev/v1alpha1", "AddressClaim", name, spec={"addresses": list(addresses)})


def pod(name, node=None, *addresses, account=None, ports=(), phase="Running", host=False, **labels):
    """Its ServiceAccount and its `app` label are its own name, unless given."""
    short = name.partition("/")[2]
    declared = [{"name": n, "containerPort": number, "protocol": protocol} for n, number, protocol in ports]
    spec = {"serviceAccountName": account or short, "nodeName": node, "hostNetwork": host}
    spec["containers"] = [{"name": "main", "ports": declared}]
    status = {"phase": phase, "podIPs": [{"ip": address} for address in addresses]}
    return document("v1", "Pod", name, {"app": short, **labels}, spec=spec, status=status)


def annotated(made, annotations=None):
    """With more annotations. By default, the one that Istio gives an ambient pod."""
    added = annotations or {"ambient.istio.io/redirection": "enabled"}
    return made | {"metadata": made["metadata"] | {"annotations": made["metadata"].get("annotations", {}) | added}}


def controller(name, kind="Deployment", replicas=None, **options):
    """Its pods are as `pod` would make them."""
    made = pod(name, **options)
    spec = {
        "replicas": replicas,
        "template": {"metadata": {"labels": made["metadata"]["labels"]}, "spec": made["spec"]},
    }
    version = "batch/v1" if kind.endswith("Job") else "apps/v1"
    return document(version, kind, name, spec={"jobTemplate": {"spec": spec}} if kind == "CronJob" else spec)


def service(name, selector, ports, access=None, **spec):
    return document(
        "v1", "Service", name, None, access and {ACCESS: access}, spec={"selector": selector, "ports": ports, **spec}
    )


def endpoint_slice(name, addresses, port):
    labels = {"kubernetes.io/service-name": name.partition("/")[2]}
    endpoints = [{"addresses": [address]} for address in addresses]
    return document("discovery.k8s.io/v1", "EndpointSlice", name, labels, endpoints=endpoints, ports=[{"port": port}])


def network_policy(name, app=None, **spec):
    return document("networking.k8s.io/v1", "NetworkPolicy", name, spec={"podSelector": apps(app), **spec})


def admin_policy(name, priority=10, **spec):
    spec = {"priority": priority, "subject": {"namespaces": {}}, **spec}
    return document("policy.networking.k8s.io/v1alpha1", "AdminNetworkPolicy", name, spec=spec)


def baseline_policy(**spec):
    spec = {"subject": {"namespaces": {}}, **spec}
    return document("policy.networking.k8s.io/v1alpha1", "BaselineAdminNetworkPolicy", "default", spec=spec)


def cluster_network_policy(name, tier, priority=10, **spec):
    spec = {"tier": tier, "priority": priority, "subject": {"namespaces": {}}, **spec}
    return document("policy.networking.k8s.io/v1alpha2", "ClusterNetworkPolicy", name, spec=spec)


def identity_policy(name, **spec):
    return document("watchword.dev/v1alpha1", "IdentityPolicy", name, spec=spec)


def cluster_identity_policy(name, **spec):
    spec = {"subject": {"allNamespaces": True}, **spec}
    return document("watchword.dev/v1alpha1", "ClusterIdentityPolicy", name, spec=spec)


def trust_domain(name, bundle, *networks):
    return document("watchword.dev/v1alpha1", "TrustDomain", name, spec={"bundle": bundle, "networks": list(networks)})


def apps(app):
    return {"matchLabels": {"app": app}} if app else {}


def account(name):
    namespace, _, name = name.partition("/")
    return {"serviceAccount": {"namespace": namespace, "name": name}}


def ingress(action, *peers, **rest):
    return {"action": action, "from": list(peers), **rest}


def egress(action, *peers, **rest):
    return {"action": action, "to": list(peers), **rest}


def cluster_of(*documents):
    return Cluster(objects_of(place([manifest_of(each) for each in documents])))


def decision(documents, source, destination, port=80, protocol="TCP"):
    cluster = cluster_of(*documents)
    return decide_both(cluster, flow_between(cluster, source, destination, Protocol(protocol), port))
