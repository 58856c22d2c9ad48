"""Taking everything that an agent has put on a node off it again."""

from contextlib import closing, suppress
from pathlib import Path

from kernel import nftables
from kernel.netns import NetworkNamespace
from policy.nftables.kubelet import KUBELET_TABLE
from policy.nftables.layout import BRIDGE_TABLE, TABLE
from proxy.capture.pod import remove_rules
from watchword.agent.attachments import FILE_NAME, Attachments
from watchword.agent.discovery import namespace_paths
from watchword.cni.installer import CniInstaller
from watchword.errors import WatchwordError


def clean_node(run_directory: Path, netns_directory: Path | None, installer: CniInstaller | None) -> None:
    """No proxy may be running. Blocks."""
    if installer:
        installer.remove()
    # The table goes before capture does, as ever: it leaves some connections to the proxies.
    for table in {each.table for each in nftables.declarations("chain")} & {TABLE, BRIDGE_TABLE, KUBELET_TABLE}:
        nftables.run(f"delete table {table}")

    paths = {str(path) for path in namespace_paths(netns_directory)} if netns_directory else set()
    with suppress(WatchwordError):  # a list that cannot be read must not stand in the way of leaving
        paths |= {each.request.netns for each in Attachments(run_directory / FILE_NAME)}
    errors = []
    for path in paths:
        try:
            with suppress(OSError), closing(NetworkNamespace(path)) as namespace:  # it has gone, or is no namespace
                remove_rules(namespace)
        except nftables.NftablesError as error:
            errors.append(f"the rules in {path} could not be removed: {error}")
    if errors:
        raise WatchwordError("\n".join(errors))
    (run_directory / FILE_NAME).unlink(missing_ok=True)
