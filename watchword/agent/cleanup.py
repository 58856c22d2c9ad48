"""Taking what an agent has put on a node off it again: all of it, or the tables that the next agent does not know.

None of this uses libnftables, so it works even where that library does not.
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import closing, suppress
from pathlib import Path

from kernel import nftables
from kernel.netns import NetworkNamespace
from policy.nftables.kubelet import KUBELET_TABLE
from policy.nftables.layout import NODE_TABLES
from policy.nftables.pod_layout import POD_TABLE
from proxy.capture.pod import remove_own_rules
from proxy.capture.rules import TABLE as CAPTURE_TABLE
from proxy.dns import journal
from proxy.links.process import abort_links, worker_sockets
from proxy.pod_tables.table import remove_table
from watchword.agent.attachments import FILE_NAME, Attachments
from watchword.agent.discovery import namespace_paths
from watchword.agent.install_trial import PROVEN_FILE_NAME, TRIAL_FILE_NAME
from watchword.agent.recording import state_file
from watchword.cni.installer import CniInstaller
from watchword.errors import WatchwordError

# Every table that this version writes, on the node or in a pod.
MAINTAINED_TABLES = (*NODE_TABLES, KUBELET_TABLE, CAPTURE_TABLE, POD_TABLE)


def clean_node(run_directory: Path, netns_directory: Path | None, installer: CniInstaller | None) -> None:
    """Remove the CNI plugin, the node's tables and every pod's rules, and reset the relays' links. Blocks."""
    if installer:
        installer.remove()
    for path in worker_sockets(run_directory):
        abort_links(path, even_with_agent=True)
    # The node table is removed before capture, since it relies on capture for some connections.
    # A capture table in the node's own namespace stays, since it can only be a sidecar's.
    _remove_tables(set(MAINTAINED_TABLES) - {CAPTURE_TABLE})
    _in_every_pod(run_directory, netns_directory, remove_table)
    _in_every_pod(run_directory, netns_directory, remove_own_rules)
    for name in (FILE_NAME, TRIAL_FILE_NAME, PROVEN_FILE_NAME, journal.FILE_NAME):
        (run_directory / name).unlink(missing_ok=True)
    for path in run_directory.glob(state_file.FILE_PATTERN):
        path.unlink(missing_ok=True)


def remove_unmaintained_tables(run_directory: Path, netns_directory: Path | None, maintained: Collection[str]) -> None:
    """Remove this version's tables that the next agent does not maintain, which would enforce old policy. Blocks."""
    unknown = set(MAINTAINED_TABLES).difference(maintained)
    if unknown:
        _remove_tables(unknown)
        _in_every_pod(run_directory, netns_directory, lambda: _remove_tables(unknown))


def _remove_tables(tables: Iterable[str]) -> None:
    for table in set(nftables.tables()).intersection(tables):
        nftables.delete_table(table)


def _in_every_pod(run_directory: Path, netns_directory: Path | None, remove: Callable[[], None]) -> None:
    """Call `remove` inside each pod's namespace. It goes on after a failure, and raises them all at the end."""
    paths = {str(path) for path in namespace_paths(netns_directory)} if netns_directory else set()
    with suppress(WatchwordError):  # an unreadable file of attachments must not prevent the clean-up
        for attachment in Attachments(run_directory / FILE_NAME):
            paths.add(attachment.request.netns)
            attachment.namespace.close()
    errors = []
    for path in paths:
        try:
            # An OSError means that the path has gone, or is no namespace.
            with suppress(OSError), closing(NetworkNamespace(path)) as namespace, namespace.entered():
                remove()
        except nftables.NftablesError as error:
            errors.append(f"the rules in {path} could not be removed: {error}")
    if errors:
        raise WatchwordError("\n".join(errors))
