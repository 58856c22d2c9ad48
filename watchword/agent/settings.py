"""How an agent is set up."""

from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from policy.addresses import Address, Network
from policy.resolvers import DnsSettings
from proxy.fairness import Quotas
from proxy.limits import KEEPALIVE_IDLE, PEER_TIMEOUT
from proxy.pod_tables.node import PodTableMode
from watchword.agent.recording.schedule import INTERVAL
from watchword.cni.installer import CniInstaller
from watchword.observability.json_log import LINES_PER_SECOND


class FromFiles(NamedTuple):
    """The agent reads manifests, and signs its own certificates with the CA in the file `authority`."""

    paths: tuple[str, ...]
    default_namespace: str
    authority: Path
    certificate_lifetime: timedelta


class FromKubernetes(NamedTuple):
    """The agent watches the API server, and gets its certificates from the issuer."""

    kubeconfig: str | None
    system_namespace: str
    trust_domain: str


class AgentSettings(NamedTuple):
    """The flags of `watchword agent`. Its help describes each."""

    node: str
    origin: FromFiles | FromKubernetes
    pod_networks: tuple[Network, ...]
    service_networks: tuple[Network, ...]
    observing: bool  # the node table logs what it would deny, and lets it pass
    drain_timeout: timedelta
    run_directory: Path  # for the node lock, the sockets and the file of attachments
    netns_directory: Path | None  # where the runtime keeps network namespaces, for discovery
    health_directory: Path | None  # for the files that the kubelet's probes read
    installer: CniInstaller | None
    relay: str = "auto"
    take_over: bool = False
    quotas: Quotas = Quotas()
    keepalive: int = KEEPALIVE_IDLE
    log_rate: int = LINES_PER_SECOND
    metrics_address: tuple[Address, int] | None = None
    kubelet_only: bool = False  # of the node's traffic to its pods, only the kubelet's is exempt from policy
    unenrolled_runtime_classes: tuple[str, ...] = ()
    node_networks: tuple[Network, ...] = ()
    pod_tables: PodTableMode = PodTableMode.AUTO
    relay_name: str | None = None  # of a relay process that another container runs. With None, the agent starts one
    peer_timeout: timedelta = timedelta(seconds=PEER_TIMEOUT)
    shared_trust_domain: bool = False  # a TrustDomain may have the local domain's name
    dns: DnsSettings = DnsSettings()
    flow_report_interval: timedelta | None = INTERVAL  # None: no flows are recorded
