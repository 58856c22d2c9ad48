"""The kinds that Watchword does not read although they can change who reaches whom, and what to say of each."""

from collections.abc import Sequence

from policy.readers.field import Field
from watchword.sources.foreign_kinds import FOREIGN_KINDS, PolicyEngine, group_of, kind_of
from watchword.wording import some_of

# Each of these stands for other manifests, which a controller or a tool renders.
_GENERATORS = {
    "helm.toolkit.fluxcd.io": ("HelmRelease",),
    "helm.cattle.io": ("HelmChart",),
    "kustomize.toolkit.fluxcd.io": ("Kustomization",),
    "kustomize.config.k8s.io": ("Kustomization", "Component"),
    "argoproj.io": ("Application", "ApplicationSet"),
    "template.openshift.io": ("Template",),
}
# The policies of engines that `import` does not know. So is any kind whose name ends in NetworkPolicy.
_OTHER_POLICIES = {
    "k8s.ovn.org": ("EgressFirewall",),
    "kuma.io": ("MeshTrafficPermission", "TrafficPermission"),
    "consul.hashicorp.com": ("ServiceIntentions",),
    "access.smi-spec.io": ("TrafficTarget",),
}


def why_left_out(value: object) -> str | None:
    """For a document that Watchword skips, the end of a warning if it could change an answer. Otherwise None."""
    document = Field(value)
    group, kind = group_of(document["apiVersion"].text()), document["kind"].text()
    foreign = kind_of(value)
    if foreign in FOREIGN_KINDS:
        return why_not_applied(foreign.engine)
    if kind.endswith("NetworkPolicy") or kind in _OTHER_POLICIES.get(group, ()):
        return f"Watchword does not apply the policies of {group}, and `watchword import` cannot translate them"
    if kind in _GENERATORS.get(group, ()):
        return "Watchword does not render what this kind stands for; render it, and pipe in the output"
    return None


def why_not_applied(engine: PolicyEngine) -> str:
    return f"Watchword does not apply {engine}'s policies; translate them with `watchword import`"


def left_out_message(kind: str, names: Sequence[str], why: str) -> str:
    return f"{kind} {some_of(names)} {'is' if len(names) == 1 else 'are'} left out: {why}"


def name_of(value: object) -> str:
    """A document's namespace and name, as far as it has them."""
    metadata = Field(value)["metadata"]
    return "/".join(filter(None, (metadata[key].text()[:253] for key in ("namespace", "name")))) or "(no name)"
