"""Putting the agent together and running it."""

import fcntl
import resource
import signal
import sys
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import structlog
import trio

from identity.authority import CertificateAuthority
from identity.keyring import Keyring
from identity.signer import EmbeddedSigner, Signer
from identity.svid import CertificateError
from kernel import nftables
from policy.addresses import Network
from policy.cluster import Cluster
from policy.events import Event
from proxy.node import NodeProxy
from proxy.view import View
from watchword.agent.attachments import Attachments
from watchword.agent.enforcer import Enforcer
from watchword.agent.protocol import SOCKET_NAME
from watchword.agent.server import Server
from watchword.errors import WatchwordError
from watchword.sources.reload import FileSource

log = structlog.get_logger()


class Settings(NamedTuple):
    node: str
    files: tuple[str, ...]
    default_namespace: str
    authority: Path
    certificate_lifetime: timedelta
    pod_networks: tuple[Network, ...]
    run_directory: Path


def run_agent(settings: Settings) -> None:
    """Whatever can be wrong with the input shows before the node is touched."""
    _log_as_json(settings.node)
    signer = EmbeddedSigner(_read_authority(settings.authority), settings.certificate_lifetime)
    source = FileSource(settings.files, settings.default_namespace)
    events = source.read()
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    try:
        nftables.declarations("chain")
        settings.run_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (settings.run_directory / "agent.lock").open("w")
    except (OSError, nftables.NftablesError) as error:
        raise WatchwordError(f"the agent needs nftables, CAP_NET_ADMIN and its run directory: {error}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise WatchwordError(f"another agent is running in {settings.run_directory}") from None
        trio.run(_serve, settings, signer, source, events, Attachments(settings.run_directory / "attachments.json"))


async def _serve(
    settings: Settings, signer: Signer, source: FileSource, events: list[Event], attachments: Attachments
) -> None:
    cluster = Cluster(trust_domain=signer.bundle.trust_domain, pod_networks=settings.pod_networks)
    view, keyring = View(cluster, settings.node), Keyring(signer)
    with trio.open_signal_receiver(signal.SIGHUP, signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:
            proxy = NodeProxy(view, keyring, nursery)
            enforcer = Enforcer(view, proxy, attachments)
            server = Server(source, attachments, enforcer, proxy)
            nursery.start_soon(keyring.keep_fresh)
            nursery.start_soon(enforcer.run)
            await enforcer.enforce(events)
            nursery.start_soon(server.serve, settings.run_directory / SOCKET_NAME)
            while await anext(signals) == signal.SIGHUP:
                try:
                    await server.reload()
                except WatchwordError as error:
                    log.error("manifests refused", reason=str(error))
            log.info("stopping")  # the node table and every pod's rules stay, so nothing opens
            nursery.cancel_scope.cancel()


def _read_authority(path: Path) -> CertificateAuthority:
    try:
        return CertificateAuthority.from_pem(path.read_bytes())
    except (OSError, CertificateError) as error:
        raise WatchwordError(f"{path} cannot be used as the CA: {error}") from None


def _log_as_json(node: str) -> None:
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", key="time"),
            lambda _logger, _level, line: {
                "time": line.pop("time"),
                "event": line.pop("event"),
                "node": node,
                **line,
            },
            structlog.processors.format_exc_info,  # a traceback without local variables, which could hold a key
            structlog.processors.JSONRenderer(),
        ],
        logger_factory=structlog.WriteLoggerFactory(sys.stdout),
        cache_logger_on_first_use=True,
    )
