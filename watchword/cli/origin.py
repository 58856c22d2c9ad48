"""Where a command finds its cluster: in files with -f, else behind a kubeconfig."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from watchword.cli import options
from watchword.cli.output import print_findings
from watchword.snapshot import Snapshot
from watchword.sources.files import Manifests


class Origin(NamedTuple):
    files: tuple[str, ...]
    namespace: str
    trust_domain: str

    def snapshot(self) -> Snapshot:
        manifests = Manifests(self.files, self.namespace)
        snapshot = Snapshot(manifests.checked(), self.trust_domain)
        print_findings(manifests.warnings)
        return snapshot


def with_origin(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that make up an Origin, and passes that to the command as `origin`."""

    @options.files()
    @options.namespace
    @options.trust_domain
    @wraps(command)
    def run(**arguments: Any) -> None:
        command(origin=Origin(*(arguments.pop(name) for name in Origin._fields)), **arguments)

    return run
