"""Runs one replica of the bundle server. It serves the bundle that the issuer publishes for the agents."""

import signal
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple, NoReturn

import structlog
import trio

from identity.bundle_endpoint import write_reply
from identity.rotation import root_id
from identity.spiffe import SpiffeID
from identity.svid import CertificateError
from policy.addresses import Address
from policy.objects import Ref
from watchword.agent.signer import KubernetesSigner
from watchword.bundle_server.certificates import FileCertificate, ServerCertificate, SvidCertificate
from watchword.bundle_server.fetches import FetchRecorder
from watchword.bundle_server.https import BundleHttps, ServedBundle
from watchword.errors import WatchwordError
from watchword.kube import names
from watchword.kube.api import Api, Json
from watchword.kube.resources import CONFIG_MAPS
from watchword.kube.trust import fetch_record, read_publication
from watchword.kube.watch import Watch
from watchword.observability.json_log import log_as_json
from watchword.observability.probes import report_health
from watchword.system.core_dumps import forbid_core_dumps

log = structlog.get_logger()


class BundleServerSettings(NamedTuple):
    """The options of `watchword bundle-server`."""

    kubeconfig: str | None
    system_namespace: str
    trust_domain: str
    address: Address | None  # None means every address
    port: int
    tls_directory: Path | None  # with the certificate for https_web. None means https_spiffe
    refresh_hint: timedelta
    health_directory: Path | None


class _PublishedBundle:
    """Follows the issuer's ConfigMap, and keeps the signer's bundle in step with it."""

    def __init__(self, api: Api, settings: BundleServerSettings, signer: KubernetesSigner) -> None:
        selector = f"metadata.name={names.TRUST_BUNDLE}"
        self._watch = Watch(api, CONFIG_MAPS, dict, self._update, settings.system_namespace, selector)
        self._refresh_hint = int(settings.refresh_hint.total_seconds())
        self._signer = signer
        self._served: ServedBundle | None = None
        self.loaded = trio.Event()

    def current(self) -> ServedBundle | None:
        """None while it may be out of date. Partners then keep what they have, and see that something is wrong."""
        return None if self._watch.stale else self._served

    async def follow(self) -> NoReturn:
        await self._watch.run()

    def _update(self, changes: dict[Ref, Json | None]) -> None:
        [published] = changes.values()
        self._served = None
        try:
            if published is None:
                raise ValueError(f"ConfigMap {names.TRUST_BUNDLE} has been deleted")
            bundle, sequence = read_publication(published)
            if bundle.trust_domain != self._signer.bundle.trust_domain:
                raise ValueError(f"it is for {bundle.trust_domain}; check --trust-domain")
            body = write_reply(bundle, sequence, self._refresh_hint)
        except (ValueError, CertificateError) as error:
            log.error("trust bundle refused", reason=str(error))
            return
        self._served, self._signer.bundle = ServedBundle(body, fetch_record(bundle.roots)), bundle
        self.loaded.set()
        log.info("serving bundle", sequence=sequence, roots=list(map(root_id, bundle.roots)))


def run_bundle_server(settings: BundleServerSettings) -> None:
    forbid_core_dumps()
    log_as_json()
    trio.run(_serve, settings, Api(settings.kubeconfig))


async def _serve(settings: BundleServerSettings, api: Api) -> None:
    namespace = settings.system_namespace
    signer = KubernetesSigner(api, namespace, settings.trust_domain)
    identity = SpiffeID.of_service_account(settings.trust_domain, namespace, names.BUNDLE_SERVER)
    certificate: ServerCertificate = (
        FileCertificate(settings.tls_directory) if settings.tls_directory else SvidCertificate(signer, identity)
    )
    published, recorder = _PublishedBundle(api, settings, signer), FetchRecorder(api, namespace)
    listeners = await _listen(settings.address, settings.port)

    async def keep_certificate_fresh() -> None:
        await published.loaded.wait()  # a certificate cannot be requested before that
        await certificate.keep_fresh()

    def is_ready() -> bool:
        return published.current() is not None and certificate.context() is not None

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:
            if settings.health_directory:
                nursery.start_soon(report_health, settings.health_directory, is_ready)
            nursery.start_soon(published.follow)
            nursery.start_soon(keep_certificate_fresh)
            nursery.start_soon(recorder.run)
            nursery.start_soon(BundleHttps(certificate.context, published.current, recorder.note).serve, listeners)
            await anext(signals)
            nursery.cancel_scope.cancel()


async def _listen(address: Address | None, port: int) -> list[trio.SocketListener]:
    try:
        return await trio.open_tcp_listeners(port, host=str(address) if address else None)
    except OSError as error:
        raise WatchwordError(f"port {port} cannot be listened on: {error.strerror}") from None
