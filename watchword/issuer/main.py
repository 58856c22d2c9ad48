"""Runs one replica of the issuer. The replicas elect a leader, which alone signs and writes."""

import secrets
import signal
import socket
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

import trio

from identity.bundle_endpoint import DEFAULT_REFRESH_HINT, Profile
from watchword.issuer.bundle_poller import BundlePoller
from watchword.issuer.ca_controller import CaController
from watchword.issuer.excerpt_writer import write_excerpts
from watchword.issuer.pending_partners import PendingPartners
from watchword.issuer.policy_status import StatusWriter
from watchword.issuer.recording.service import RecordingService
from watchword.issuer.recording.settings import RecordSettings
from watchword.issuer.signing import SigningController
from watchword.issuer.staleness import Staleness
from watchword.issuer.store import CaStore
from watchword.issuer.tunnel_labels import TunnelLabeller
from watchword.kube import names
from watchword.kube.api import Api
from watchword.kube.lease import Lease
from watchword.observability.json_log import log_as_json
from watchword.observability.probes import report_health
from watchword.sources.installation import Installation
from watchword.system.core_dumps import forbid_core_dumps


class IssuerSettings(NamedTuple):
    """The options of `watchword issuer`."""

    kubeconfig: str | None
    system_namespace: str
    installation: Installation
    certificate_lifetime: timedelta
    ca_secret: str | None  # the Secret with the user's own CA, or None to have the issuer make one
    health_directory: Path | None
    bundle_server: Profile | None = None  # that of the cluster's bundle server, or None if it has none
    bundle_refresh_hint: timedelta = timedelta(seconds=DEFAULT_REFRESH_HINT)
    flow_record: RecordSettings = RecordSettings()


def run_issuer(settings: IssuerSettings) -> None:
    forbid_core_dumps()
    # With hostNetwork, two replicas on one node have the same host name, so a random suffix tells them apart.
    replica = f"{socket.gethostname()}-{secrets.token_hex(4)}"
    log_as_json(replica=replica)
    trio.run(_serve, settings, Api(settings.kubeconfig), replica)


async def _serve(settings: IssuerSettings, api: Api, replica: str) -> None:
    namespace = settings.system_namespace
    installation, staleness = settings.installation, Staleness()
    store = CaStore(api, namespace, installation.trust_domain, settings.ca_secret)
    partners = PendingPartners(api, namespace, settings.bundle_refresh_hint if settings.bundle_server else None)
    ca_controller = CaController(api, store, staleness, partners)
    signing = SigningController(
        api,
        ca_controller,
        namespace,
        settings.certificate_lifetime,
        staleness,
        installation.unenrolled_runtime_classes,
        with_bundle_server=settings.bundle_server is Profile.SPIFFE,
    )
    recording = RecordingService(api, namespace, installation.trust_domain, settings.flow_record)
    lease = Lease(api, namespace, names.ISSUER_LEASE, replica)

    async def work_as_leader() -> None:
        async with trio.open_nursery() as work:
            work.start_soon(ca_controller.lead)
            work.start_soon(signing.answer_requests)
            work.start_soon(partial(write_excerpts, api, namespace, with_pod_pools=not installation.pod_networks))
            work.start_soon(StatusWriter(api, installation, staleness).run)
            work.start_soon(BundlePoller(api, namespace, installation.trust_domain, staleness).run)
            work.start_soon(recording.lead)
            if installation.shared_trust_domain:
                work.start_soon(TunnelLabeller(api, installation, staleness).run)

    def is_ready() -> bool:
        return lease.reachable and ca_controller.healthy and not (ca_controller.stale or staleness.kinds)

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:
            if settings.health_directory:
                nursery.start_soon(report_health, settings.health_directory, is_ready)
            nursery.start_soon(staleness.run)
            nursery.start_soon(ca_controller.check_health)
            nursery.start_soon(recording.follow_pods)
            nursery.start_soon(lease.lead, work_as_leader)
            await anext(signals)
            nursery.cancel_scope.cancel()
