"""The testbed as ztunnel's local configuration file, which it reads in place of istiod's xDS."""

from typing import Any, NamedTuple

import yaml

from bench import layouts
from bench.layouts import NAMESPACE, SERVICE, TRUST_DOMAIN, Port

_SERVICE_HOST = f"{SERVICE}.{NAMESPACE}.svc.{TRUST_DOMAIN}"
_SERVICE_PORTS = {Port.HTTP.value: Port.HTTP.value}
_POLICY = "server"


class Workload(NamedTuple):
    uid: str  # NAMESPACE/NAME, as the lab knows the pod
    service_account: str
    address: str
    node: str

    @property
    def namespace(self) -> str:
        return self.uid.partition("/")[0]

    @property
    def name(self) -> str:
        return self.uid.partition("/")[2]


def workloads(with_service: bool) -> list[Workload]:
    """The client, and then the servers."""
    servers = layouts.server_pods(with_service)
    return [
        Workload(layouts.CLIENT, "client", layouts.CLIENT_ADDRESS, layouts.CLIENT_NODE),
        *(Workload(pod, "server", address, layouts.SERVER_NODE) for pod, address in servers.items()),
    ]


def configuration(with_service: bool) -> str:
    """As with Watchword, the servers admit only the client's identity."""
    client, *servers = workloads(with_service)
    server_settings = {
        "authorizationPolicies": [f"{NAMESPACE}/{_POLICY}"],
        "services": {f"{NAMESPACE}/{_SERVICE_HOST}": _SERVICE_PORTS} if with_service else {},
    }
    document = {
        "workloads": [entry(client), *(entry(server) | server_settings for server in servers)],
        "policies": [_policy_that_allows(client)],
        "services": [_service()] if with_service else [],
    }
    return yaml.dump(document, Dumper=_Dumper)


class _Exact(str):
    """A string to be matched whole. ztunnel reads the kind of a match from a YAML tag."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


_Dumper.add_representer(_Exact, lambda dumper, text: dumper.represent_scalar("!Exact", str(text)))


def entry(workload: Workload) -> dict[str, Any]:
    return {
        "uid": workload.uid,
        "namespace": workload.namespace,
        "name": workload.name,
        "trustDomain": TRUST_DOMAIN,
        "serviceAccount": workload.service_account,
        "node": workload.node,
        "workloadIps": [workload.address],
        "protocol": "HBONE",
        "services": {},
    }


def _policy_that_allows(client: Workload) -> dict[str, Any]:
    principal = _Exact(f"{TRUST_DOMAIN}/ns/{client.namespace}/sa/{client.service_account}")
    return {
        "namespace": NAMESPACE,
        "name": _POLICY,
        "scope": "WorkloadSelector",
        "action": "Allow",
        "dryRun": False,
        "rules": [[[{"principals": [principal]}]]],  # any rule, all of its clauses, and any match in each
    }


def _service() -> dict[str, Any]:
    return {
        "namespace": NAMESPACE,
        "name": SERVICE,
        "hostname": _SERVICE_HOST,
        "vips": [f"/{layouts.SERVICE_ADDRESS}"],  # the name of the network, which is empty, comes first
        "ports": _SERVICE_PORTS,
    }
