"""`watchword ca`.

These commands do not touch the CA's key. They talk to the issuer through a ConfigMap: the issuer writes its status
there, `rotate` adds a request, and the issuer removes the request once it has acted on it.
"""

import click
import msgspec
import trio
from msgspec.structs import replace

from identity.rotation import RotationStep
from watchword.cli import options
from watchword.cli.ca_bundle import bundle
from watchword.cli.output import print_json, print_table
from watchword.errors import WatchwordError, printable
from watchword.issuer import ca_status
from watchword.issuer.ca_status import REQUEST_KEY, STATUS_KEY, CaStatus, RootRole, RotationRequest
from watchword.kube import names
from watchword.kube.api import Api, ApiError, Json
from watchword.kube.resources import CONFIG_MAPS

_TIMEOUT = 30  # seconds to wait for the issuer, which is long enough for its other replica to take over
_POLL_INTERVAL = 0.2
_STEP_DESCRIPTIONS = {
    None: "no CA is in force",
    RotationStep.STEADY: "no rotation is under way",
    RotationStep.PUBLISHING: "1 of 3: the agents learn the new root",
    RotationStep.RENEWING: "2 of 3: the new root signs, and the agents renew",
    RotationStep.RETIRING: "3 of 3: the agents drop the old root",
}


@click.group()
def ca() -> None:
    """Show, export or rotate the cluster's root certificate.

    \b
    Examples:
      watchword ca status
      watchword ca bundle
      watchword ca rotate
    """


ca.add_command(bundle)


@ca.command()
@options.kubeconfig
@options.context
@options.system_namespace
@options.output
def status(kubeconfig: str | None, context: str | None, system_namespace: str, output: str) -> None:
    """Show the root certificates, and the progress of a rotation.

    During a rotation, this lists the nodes and the partners (federated trust domains) that it is waiting for. The exit
    status is 1 if the issuer reports a problem.

    \b
    Example:
      watchword ca status -o json
    """
    _, current = trio.run(_read, Api(kubeconfig, context), system_namespace)
    _show(current, output)


@ca.command()
@click.option(
    "--compromised",
    is_flag=True,
    help="Revoke the old roots at once, and cut the connections that were authenticated under them.",
)
@click.option(
    "--continue",
    "confirming",
    is_flag=True,
    help="Confirm that every partner has the new bundle, so that the new root may start to sign.",
)
@options.kubeconfig
@options.context
@options.system_namespace
@options.output
def rotate(
    compromised: bool, confirming: bool, kubeconfig: str | None, context: str | None, system_namespace: str, output: str
) -> None:
    """Replace the root certificate, without breaking connections.

    The command returns once the issuer has begun. Follow the rotation with `watchword ca status`.

    If you supply your own CA, change its Secret to begin a rotation. After that, --compromised revokes every root that
    is not in the Secret.

    If the cluster has a TrustDomain, that partner must get the new root first. The new root is published, but it does
    not sign until you run --continue, or until an hour before the old CA expires. There is no need for --continue
    if every partner polls the bundle server. --compromised does not wait for partners.

    \b
    Examples:
      watchword ca rotate
      watchword ca rotate --continue
    """
    if compromised and confirming:
        raise click.UsageError("Give --continue or --compromised, not both.")
    current = trio.run(_send_request, Api(kubeconfig, context), system_namespace, compromised, confirming)
    if compromised:
        click.echo("Until a partner has the new bundle, it trusts the revoked roots and not the new one.", err=True)
    if compromised and current.users_own:
        kept = f"The roots in Secret {current.secret} are still trusted: {', '.join(current.wanted)}"
        click.echo(printable(f"{kept}. If they are compromised too, replace them and run this again."), err=True)
    _show(current, output)


def request_for(found: CaStatus, *, compromised: bool) -> RotationRequest:
    """The request that begins a rotation from the status `found`. Raises if none can begin."""
    if found.step is None or (found.users_own and not found.wanted):
        raise WatchwordError(f"the issuer reports a problem that must be fixed first: {found.problem}")
    known = frozenset(root.id for root in found.roots)
    if found.users_own:
        others = known.difference(found.wanted)
        if not (compromised and others):
            raise WatchwordError(f"the CA is your own; put a new root in Secret {found.secret} to begin a rotation")
        return RotationRequest(revoke=others)
    if compromised:
        return RotationRequest(found.wanted, known.union(found.wanted))
    if found.step is not RotationStep.STEADY and not found.problem:
        raise WatchwordError("a rotation is under way; watchword ca status shows what it waits for")
    return RotationRequest(found.wanted)


def confirmation_for(found: CaStatus) -> RotationRequest:
    """The request for --continue. It names the roots published so far, so it cannot confirm a later one."""
    if found.problem:
        raise WatchwordError(f"the issuer reports a problem that must be fixed first: {found.problem}")
    if not found.partners:
        raise WatchwordError("no rotation is waiting for partners; watchword ca status shows its step")
    return RotationRequest(confirm=frozenset(root.id for root in found.roots if root.role is not RootRole.RETIRED))


async def _read(api: Api, namespace: str) -> tuple[Json, CaStatus]:
    config_map = await api.find(CONFIG_MAPS.path(namespace, names.CA_STATUS))
    current = None if config_map is None else ca_status.read(config_map, STATUS_KEY, CaStatus)
    if config_map is None or current is None:
        raise WatchwordError(
            f"no issuer has reported in namespace {namespace}; check --system-namespace, and that the issuer is running"
        )
    return config_map, current


async def _send_request(api: Api, namespace: str, compromised: bool, confirming: bool) -> CaStatus:
    """Write a request, retrying after a conflict, and return the status once the issuer has acted on it."""
    while True:
        config_map, current = await _read(api, namespace)
        if REQUEST_KEY in config_map["data"] and not (compromised or current.problem):
            raise WatchwordError("an earlier request is waiting for the issuer; check that its pods run")
        request = confirmation_for(current) if confirming else request_for(current, compromised=compromised)
        earlier = ca_status.read(config_map, REQUEST_KEY, RotationRequest)
        if earlier:
            request = replace(request, revoke=request.revoke | earlier.revoke)  # a revocation is never taken back
        config_map["data"][REQUEST_KEY] = ca_status.write(request)
        try:
            await api.call("PUT", CONFIG_MAPS.path(namespace, names.CA_STATUS), config_map)
            break
        except ApiError as error:
            if not error.is_conflict:
                raise
    with trio.move_on_after(_TIMEOUT):
        while True:
            await trio.sleep(_POLL_INTERVAL)
            config_map, current = await _read(api, namespace)
            if REQUEST_KEY not in config_map["data"]:
                return current
    reason = current.problem or "check that its pods run"
    raise WatchwordError(f"the request is saved, but the issuer has not acted on it in {_TIMEOUT} s: {reason}")


def _show(current: CaStatus, output: str) -> None:
    if output == "json":
        print_json(msgspec.to_builtins(current))
    else:
        click.echo(f"Step: {current.step or 'none'} ({_STEP_DESCRIPTIONS[current.step]})\n")
        rows = [(root.id, root.role, root.expires, root.subject) for root in current.roots]
        print_table(
            ("root", "role", "expires", "subject"),
            [*rows, *((root_id, "revoked", None, None) for root_id in current.revoked)],
        )
        if current.awaited:
            click.echo()
            print_table(("awaited node", "why"), current.awaited.items())
        if current.partners:
            click.echo()
            click.echo(printable(f"The new root does not sign until these have it: {', '.join(current.partners)}."))
            for name, reason in current.polling.items():
                click.echo(printable(f"{name} polls the bundle server: {reason}."))
            if len(current.polling) < len(current.partners):
                whom = "each of the others" if current.polling else "each"
                click.echo(f"Give {whom} the output of watchword ca bundle, then run watchword ca rotate --continue.")
            click.echo(printable(f"At {current.deadline} it signs regardless, since the old CA is about to expire."))
        if current.problem:
            click.secho(printable(f"problem: {current.problem}"), fg="red", err=True)
        if current.stale:
            problem = f"problem: the issuer's watches of {', '.join(current.stale)} are held up; its log says why"
            click.secho(printable(problem), fg="red", err=True)
    if current.problem or current.stale:
        click.get_current_context().exit(1)
