"""The agent's entry point: it prepares the process, connects to files or the API server, and runs the `Agent`."""

from contextlib import suppress
from functools import partial

import trio

from kernel.descriptors import raise_descriptor_limit
from proxy.background import BackgroundPause
from watchword.agent import gc_tuning
from watchword.agent.file_signer import FileSigner
from watchword.agent.node_lock import AgentRunningError, lock_node
from watchword.agent.service import Agent, ClusterAccess
from watchword.agent.settings import AgentSettings, FromFiles, FromKubernetes
from watchword.observability.json_log import log_as_json
from watchword.sources.installation import Installation
from watchword.system.core_dumps import forbid_core_dumps
from watchword.system.kernel_support import probe_kernel

_UNINSTALL_CHECK_TIMEOUT = 15  # the agent goes on serving meanwhile


def run_agent(settings: AgentSettings) -> None:
    """Run an agent until it stops. Bad input raises before anything on the node is changed."""
    forbid_core_dumps()
    gc_tuning.prepare_to_load()
    log_as_json(settings.log_rate, node=settings.node)
    if isinstance(settings.origin, FromFiles):
        access = _access_to_files(settings.origin, settings)
    else:
        access = _access_to_kubernetes(settings.origin, settings.node, with_pod_pools=not settings.pod_networks)
    raise_descriptor_limit()
    probe_kernel()  # it raises without the privilege or the library. The agent itself reports a missing option
    try:
        lock = lock_node(settings.run_directory)
    except AgentRunningError:
        if not settings.take_over:
            raise
        lock = None
    trio.run(Agent(settings, access).run, lock)


def _access_to_files(settings: FromFiles, agent: AgentSettings) -> ClusterAccess:
    # Each source is imported only where it is used, since each takes a noticeable part of an agent's start.
    from watchword.sources.reload import FileSource

    signer = FileSigner(settings.authority, settings.certificate_lifetime)
    installation = Installation(
        signer.bundle.trust_domain, agent.pod_networks, agent.service_networks, node_networks=agent.node_networks
    )
    return ClusterAccess(
        FileSource(settings.paths, settings.default_namespace, installation), signer, signer.follow_bundle
    )


def _access_to_kubernetes(settings: FromKubernetes, node: str, *, with_pod_pools: bool) -> ClusterAccess:
    from watchword.agent.recording.kubernetes import KubernetesDestination
    from watchword.agent.reporter import Reporter
    from watchword.agent.signer import KubernetesSigner
    from watchword.kube import names
    from watchword.kube.api import Api, ApiError
    from watchword.kube.node_objects import write_claim
    from watchword.kube.resources import DAEMON_SETS
    from watchword.observability.metrics.review import review_token
    from watchword.sources.kubernetes import KubernetesSource

    api, pause = Api(settings.kubeconfig), BackgroundPause()
    api.on_stream_data = pause.expect_event
    signer = KubernetesSigner(api, settings.system_namespace, settings.trust_domain)

    async def is_being_uninstalled() -> bool:
        """Whether the agents' DaemonSet is being deleted. If that cannot be told, say no, so that the rules stay."""
        with trio.move_on_after(_UNINSTALL_CHECK_TIMEOUT):
            while True:
                with suppress(ApiError):
                    daemon_set = await api.find(DAEMON_SETS.path(settings.system_namespace, names.AGENT))
                    return daemon_set is not None and "deletionTimestamp" in daemon_set["metadata"]
                await trio.sleep(1)
        return False

    reporter = Reporter(api, settings.system_namespace, node, signer)
    return ClusterAccess(
        KubernetesSource(api, with_pod_pools=with_pod_pools),
        signer,
        follow_bundle=signer.follow_bundle,
        is_being_uninstalled=is_being_uninstalled,
        report=reporter.run,
        review_token=partial(review_token, api),
        is_bundle_stale=lambda: signer.stale,
        publish_claim=partial(write_claim, api, node),
        flow_reports=KubernetesDestination(api, node),
        background_pause=pause,
    )
