"""The sidecar's process: it captures its own network namespace, follows its files, and cleans up when it stops.

A sidecar runs the agent's proxy for one made-up pod (model.py). It has no API server, no issuer and no node table. Its
policies come from manifests, and its certificate from files that another program renews. It polices only TCP with the
networks of its trust domains, and logs a warning for what it leaves alone.

1. **Start.** It reads all its files, takes the namespace's lock, and captures. If capture fails it exits. It then
   removes its rules, unless an earlier sidecar left rules there, which stay in force.
2. **Follow.** One loop polls the files and the rules. After any change, `_enforce` does what an agent's pass does: it
   updates the model, has the proxy decide its connections again, writes the capture rules, and cuts the denied
   connections that no proxy carries. Files that cannot be used are logged, and the last good ones stay in use. SIGHUP
   reads the files without waiting for them to be left alone.
3. **Drain.** On SIGTERM or SIGINT it lets its connections end, for at most the drain timeout, and goes on enforcing
   policy meanwhile. A second signal ends the wait.
4. **Stop.** It resets what is still open, and removes its rules.

If the process is killed or crashes, its rules stay, so new connections with its networks fail until a sidecar runs
again or `--cleanup` removes them. If its certificate expires, new mTLS connections fail, and never fall back to
plaintext.
"""

import math
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

import structlog
import trio

from identity.keyring import Keyring
from identity.tls import Credentials
from kernel.descriptors import raise_descriptor_limit
from kernel.netns import OwnNamespace
from kernel.nftables import NftablesError
from policy.addresses import Address
from proxy.capture.rules import HeldAddresses
from proxy.fairness import NodeBudget, Quotas
from proxy.node import NodeProxy
from proxy.node_context import NodeContext
from proxy.pod_proxy import PodProxy
from proxy.relay.choice import choose_relay, choose_service
from proxy.sandbox import Sandbox
from watchword.errors import WatchwordError
from watchword.observability.condition import Condition, HealthIssue, NamedCount
from watchword.observability.json_log import log_as_json
from watchword.observability.probes import report_health
from watchword.sidecar.file_watcher import FileWatcher
from watchword.sidecar.lock import has_capture, lock_namespace, mark_table, own_addresses, remove_capture
from watchword.sidecar.model import NAME, LoadedManifests, SidecarModel
from watchword.sidecar.plaintext import PlaintextCutter
from watchword.sidecar.settings import SidecarSettings
from watchword.sidecar.svid import FileSvid, read_svid
from watchword.sources.files import files_in
from watchword.system.nftables_support import require_nftables

_POLL_INTERVAL = 0.2

log = structlog.get_logger()


def run_sidecar(settings: SidecarSettings) -> None:
    """Run a sidecar until it stops. Bad input raises before anything in the network is changed."""
    log_as_json(node=socket.gethostname())
    raise_descriptor_limit()
    sidecar = Sidecar(settings)
    with lock_namespace():
        require_nftables()
        trio.run(sidecar.run)


class Sidecar:
    """Reads its files when it is constructed, and enforces them while it runs.

    Only the task that runs it changes the cluster model. So a worker thread that this task waits for may read it.
    """

    def __init__(self, settings: SidecarSettings) -> None:
        self._settings = settings
        self._svid = FileSvid(read_svid(settings.svid))
        self._known_addresses = set(own_addresses())
        self._model = SidecarModel(
            settings, self._svid.credentials.identity, _addresses_to_capture(settings, own_addresses())
        )
        self._manifests = self._model.read_manifests()
        self._keyring = Keyring(self._svid)
        self._context = NodeContext(self._model.cluster, NAME, observing=False, is_stale=lambda: False)
        relay = choose_relay("auto")
        self._proxy = NodeProxy(self._context, self._keyring, relay, NodeBudget(Quotas()), choose_service(relay))
        self._sandbox = Sandbox(OwnNamespace(), self._model.pod.addresses, self._model.pod)
        self._cutter = PlaintextCutter(self._context)
        self._svid_files = FileWatcher(
            "certificate", lambda: settings.svid, self._read_svid, self._svid.loses_a_root_to
        )
        self._manifest_files = FileWatcher(
            "manifests",
            lambda: (file for path in settings.manifests for file in files_in(path)),
            self._model.read_manifests,
            lambda new: new != self._manifests,  # any change may be incomplete: a new Allow may still lack its ports
        )
        self._fault: str | None = None  # why the last `_enforce` failed
        self._was_valid = True
        self._reload_wanted = False
        self._stop_at = math.inf

    async def run(self) -> None:
        """Run until drained. After an unexpected error the rules stay, as they do after a kill, so nothing opens."""
        had_rules = has_capture()
        with trio.open_signal_receiver(signal.SIGHUP, signal.SIGINT, signal.SIGTERM) as signals:
            async with trio.open_nursery() as nursery:
                await nursery.start(self._proxy.run)
                self._use_svid(self._svid.credentials)
                self._use_manifests(self._manifests)
                await self._enforce()
                start_fault = self._fault
                if not start_fault:
                    nursery.start_soon(self._handle_signals, signals)
                    if self._settings.metrics_address:
                        nursery.start_soon(self._serve_metrics, *self._settings.metrics_address)
                    if self._settings.health_directory:
                        nursery.start_soon(self._report_health, self._settings.health_directory)
                    self._log_readiness()
                    await self._follow_files()
                    await self._pod_proxy.stop()
                nursery.cancel_scope.cancel()
            if not (start_fault and had_rules):
                await trio.to_thread.run_sync(remove_capture)
        if start_fault:
            raise WatchwordError(f"this network namespace could not be captured: {start_fault}")
        log.info("stopped")

    @property
    def _pod_proxy(self) -> PodProxy:
        return self._proxy.workloads[self._sandbox.namespace]

    async def _handle_signals(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            if number == signal.SIGHUP:
                self._reload_wanted = True
            elif self._pod_proxy.draining:
                self._stop_at = -math.inf
            else:
                log.info("draining", links=self._proxy.tunnel_count())
                self._stop_at = trio.current_time() + self._settings.drain_timeout.total_seconds()
                self._pod_proxy.retire()

    async def _follow_files(self) -> None:
        """Enforce each change to the files and repair the rules, until the drain has ended."""
        while trio.current_time() < self._stop_at and not self._pod_proxy.drained:
            at_once, self._reload_wanted = self._reload_wanted, False
            credentials = await self._svid_files.poll(at_once=at_once)
            changed = False
            if credentials and not self._svid.is_same_as(credentials):
                # Any SIGHUP came from the certificate's writer, and does not show that the manifests are complete.
                changed, at_once = True, False
                self._use_svid(credentials)
            manifests = await self._manifest_files.poll(at_once=at_once)
            if manifests and (at_once or manifests != self._manifests):
                changed = True
                self._use_manifests(manifests)
            service = self._proxy.service
            if changed or self._fault or (service and service.must_adopt) or self._pod_proxy.capture.check_for_damage():
                await self._enforce()
            if changed and not self._fault:
                roots = self._model.own_bundle(self._svid.credentials).roots
                log.info("reloaded", objects=len(self._manifests.objects), roots=len(roots))
            self._log_new_problems()
            if service:
                service.heartbeat()
            await trio.sleep(_POLL_INTERVAL)

    def _read_svid(self) -> Credentials:
        credentials = read_svid(self._settings.svid)
        self._svid.check_successor(credentials)
        return credentials

    def _use_svid(self, credentials: Credentials) -> None:
        self._svid.credentials = credentials
        self._keyring.supply(credentials)
        serial, expiry = f"{credentials.leaf.serial_number:x}", credentials.leaf.not_valid_after_utc.isoformat()
        log.info("certificate loaded", identity=str(credentials.identity), serial=serial, expires=expiry)

    def _use_manifests(self, manifests: LoadedManifests) -> None:
        self._manifests = manifests
        for warning in manifests.warnings:
            log.warning("manifest warning", finding=str(warning))

    async def _enforce(self) -> None:
        """Bring the proxy, the rules and the open connections in line with the files. It sets or clears `_fault`."""
        policed = self._context.cluster.federation.networks
        self._proxy.review(self._model.apply(self._manifests, self._svid.credentials))
        held, sandboxes = HeldAddresses(self._context.cluster.federation.networks), [self._sandbox]
        dropped = policed - held.pods
        for first, last in (*dropped.ranges(4), *dropped.ranges(6)):
            log.warning("not policed", traffic=f"all with {first} to {last}, which no TrustDomain names any longer")
        try:
            pod_proxy = self._proxy.workloads.get(self._sandbox.namespace)
            if pod_proxy:
                await self._proxy.repair(pod_proxy)
            await trio.to_thread.run_sync(mark_table)
            await self._proxy.capture_pods(sandboxes, held)
            self._proxy.serve()
            await self._proxy.release_pods(sandboxes, held)
            if self._proxy.service:
                await self._proxy.service.confirm()
            fault = self._proxy.failures.get(self._model.pod.ref)
            if not fault:
                await trio.to_thread.run_sync(self._cutter.cut_denied, self._pod_proxy.capture)
        except (OSError, NftablesError) as error:
            fault = str(error)
        if fault and fault != self._fault:
            log.error("not ready", reason=fault)
        self._fault = fault

    def _log_readiness(self) -> None:
        addresses, networks = self._sandbox.addresses, self._context.cluster.federation.networks
        unpoliced = "UDP, SCTP, ICMP, forwarded packets, its link-local addresses, and peers outside its networks"
        log.warning("not policed", traffic=unpoliced if networks.size else "all: give --network, or a TrustDomain")
        log.info(
            "ready",
            identity=str(self._svid.credentials.identity),
            mesh=self._settings.mesh.name.lower(),
            addresses=list(map(str, addresses)),
        )

    def _log_new_problems(self) -> None:
        """Log, once each, a certificate that has stopped being valid and an address that is not captured."""
        if self._was_valid and not self._svid.is_valid:
            log.error("certificate not valid", outcome="no new connection gets mTLS, and none falls back to plaintext")
        self._was_valid = self._svid.is_valid
        if self._settings.addresses:
            return  # the user has chosen which addresses to capture
        with suppress(OSError):  # most likely the process is out of descriptors
            for address in set(own_addresses()) - self._known_addresses:
                self._known_addresses.add(address)
                log.warning("not policed", traffic=f"all of the new address {address}, until the sidecar is restarted")

    async def _report_health(self, directory: Path) -> None:
        try:
            await report_health(directory, lambda: self._svid.is_valid and not self._fault)
        except OSError as error:
            log.warning("health not reported", reason=str(error))
        finally:
            with suppress(OSError):
                (directory / "ready").unlink()

    async def _serve_metrics(self, address: Address, port: int) -> NoReturn:
        # Imported here, so that a sidecar that serves no metrics does not load the library.
        from watchword.observability.metrics.exporter import Exporter
        from watchword.observability.metrics.server import MetricsServer

        await MetricsServer(Exporter(self._context.meter, self._proxy, self._condition).page, None).serve(address, port)

    def _condition(self) -> Condition:
        credentials = self._svid.credentials
        return Condition(
            node=NAME,
            version=version("watchword"),
            relay=self._proxy.relay.name,
            unready=HealthIssue(self._fault) if self._fault else None,
            enrolled_pods=len(self._proxy.workloads) - len(self._proxy.failures),
            plaintext_connections=self._pod_proxy.capture.plaintext_connections(),
            identities_at_risk=NamedCount.of({} if self._svid.is_valid else {str(credentials.identity): "not valid"}),
            leaf_expiry=credentials.leaf.not_valid_after_utc,
            root_expiry=credentials.root.not_valid_after_utc,
        )


def _addresses_to_capture(settings: SidecarSettings, own: tuple[Address, ...]) -> tuple[Address, ...]:
    for address in settings.addresses:
        if address not in own:
            raise WatchwordError(f"{address} is no address of this network namespace, or is loopback or link-local")
    if not own:
        raise WatchwordError("this network namespace has no address yet, other than loopback and link-local ones")
    return tuple(dict.fromkeys(settings.addresses or own))
