"""The labs that a testbed can stand on. Each has the client pod on one node, and the server pod on the other."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Any

import yaml

from identity.authority import CertificateAuthority
from identity.bundle_text import to_pem
from watchword.lab.client import Lab
from watchword.lab.protocol import LabOptions

NODES = CLIENT_NODE, SERVER_NODE = "node-a", "node-b"
TRUST_DOMAIN, NAMESPACE = "cluster.local", "bench"
CLIENT, CLIENT_ADDRESS = "bench/client", "10.244.1.10"
SERVER, SERVER_ADDRESS = "bench/server", "10.244.2.10"
SERVICE, SERVICE_ADDRESS, SERVICE_PODS = "server", "10.96.0.10", 20

_CERTIFICATE_SECONDS = 24 * 3600


class Port(IntEnum):
    IPERF = 5201
    ECHO = 7007
    HTTP = 8080
    SOCKPERF = 11111


Document = dict[str, Any]
Labs = dict[str, Lab]  # by node
Layout = Callable[[bool], AbstractContextManager[Labs]]  # the argument says whether to add the Service


def server_pods(with_service: bool) -> dict[str, str]:
    """The address of each pod on the server's node. With the Service, the server has replicas."""
    numbers = range(1, SERVICE_PODS if with_service else 1)
    return {SERVER: SERVER_ADDRESS} | {f"{SERVER}-{number}": f"10.244.2.{100 + number}" for number in numbers}


@contextmanager
def unmeshed(with_service: bool) -> Iterator[Labs]:
    with _lab(TRUST_DOMAIN) as lab:
        lab.apply([*_documents("cluster.yaml", "Node", "Pod"), *_replicas(with_service), *_service(with_service)])
        yield dict.fromkeys(NODES, lab)


@contextmanager
def meshed(with_service: bool) -> Iterator[Labs]:
    with _lab(TRUST_DOMAIN) as lab:
        lab.apply([*_documents("cluster.yaml"), *_replicas(with_service), *_service(with_service)])
        yield dict.fromkeys(NODES, lab)


@contextmanager
def federated(with_service: bool) -> Iterator[Labs]:
    """Each node is a cluster, and a trust domain, of its own."""
    nodes, pods = (dict(zip(NODES, _documents("cluster.yaml", kind), strict=True)) for kind in ("Node", "Pod"))
    common = [*_documents("cluster.yaml", "Namespace"), *_documents("federated.yaml")]
    extras = {CLIENT_NODE: _imported_service(with_service), SERVER_NODE: _replicas(with_service)}
    with _lab(f"{CLIENT_NODE}.example") as clients, _lab(f"{SERVER_NODE}.example") as servers:
        labs = {CLIENT_NODE: clients, SERVER_NODE: servers}
        for own, other in (NODES, NODES[::-1]):
            labs[own].apply([nodes[own], pods[own], _trust_domain(labs[other], nodes[other]), *common, *extras[own]])
        clients.link(servers)
        yield labs


def _replicas(with_service: bool) -> list[Document]:
    _, server = _documents("cluster.yaml", "Pod")
    return [
        server
        | {"metadata": server["metadata"] | {"name": pod.partition("/")[2]}}
        | {"status": server["status"] | {"podIPs": [{"ip": address}]}}
        for pod, address in server_pods(with_service).items()
        if pod != SERVER
    ]


def _service(with_service: bool, selector: Mapping[str, str] = {"app": "server"}) -> list[Document]:
    spec = {"clusterIP": SERVICE_ADDRESS, "selector": selector, "ports": [{"port": Port.HTTP.value}]}
    metadata = {"namespace": NAMESPACE, "name": SERVICE}
    return [{"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}] if with_service else []


def _imported_service(with_service: bool) -> list[Document]:
    """The Service as another cluster has it. No selector can find the pods from there, so they are listed."""
    endpoints = {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"namespace": NAMESPACE, "name": SERVICE, "labels": {"kubernetes.io/service-name": SERVICE}},
        "addressType": "IPv4",
        "ports": [{"port": Port.HTTP.value}],
        "endpoints": [{"addresses": [address]} for address in server_pods(with_service).values()],
    }
    return [*_service(with_service, selector={}), endpoints] if with_service else []


def _lab(trust_domain: str) -> AbstractContextManager[Lab]:
    return Lab.temporary(LabOptions(trust_domain, _CERTIFICATE_SECONDS))


def _documents(name: str, *kinds: str) -> list[Document]:
    documents = yaml.safe_load_all(Path(__file__).with_name(name).read_text())
    return [each for each in documents if each["kind"] in kinds or not kinds]


def _trust_domain(lab: Lab, node: Document) -> Document:
    bundle = CertificateAuthority.from_pem(Path(lab.describe().authority).read_bytes()).bundle
    return {
        "apiVersion": "watchword.dev/v1alpha1",
        "kind": "TrustDomain",
        "metadata": {"name": bundle.trust_domain},
        "spec": {"bundle": to_pem(bundle.roots), "networks": node["spec"]["podCIDRs"]},
    }
