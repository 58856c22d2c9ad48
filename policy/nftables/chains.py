"""Builds the chains that decide one direction for one pod address. This is policy.decide, restated for the kernel.

The subject is known when the chains are built, so they hold only the policies that select it, and whatever depends on
the subject alone (is it isolated? is it in `enforce`?) is settled here. A packet is asked only about its peer and port.

Control flows one way, by `goto`, and every chain on the way ends in a verdict. A chain is left out if it would hold
nothing but that verdict. With a policy in every tier, a new flow's first packet takes this path:

    ingress or egress   drop plaintext between meshed pods; admit HBONE links; copy audited flows to the agent
                        `admin`: Deny drops, Allow goes to "allowed", Pass or no match goes to "network"
      allowed           leave tunnels to the proxy; `cluster-identity` Deny refuses; otherwise accept
      network           `network-policy`: a match goes to "identity"; otherwise drop
        identity        leave tunnels to the proxy; Deny rules refuse; Allow rules accept; `isolate` refuses
                        accept if a NetworkPolicy isolates the pod, since one must have matched; otherwise go on
          annotation    `annotation`
            baseline    `baseline`, and then `default`

A chain is named for its content, so it must be built before the chain that leads to it. Each method here therefore
returns the rules, or the single verdict, for its step and for everything after it.

The table cannot see certificates. So for ingress to a captured pod it accepts, once `admin` and `network-policy` have
had their say, any TCP that the pod's capture is sure to hold, and the proxy decides the rest. Egress needs no such
exception: a tunnel keeps the true address and port, so the table decides it like any other packet.
"""

import copy
from collections.abc import Iterable
from typing import NamedTuple

from policy.addresses import AddressSet
from policy.ambient import ISTIO_PROXIES, for_links
from policy.cluster import Tiers, policies_of
from policy.decide import is_audited
from policy.federation import HBONE_PORT
from policy.flow import Direction, Endpoint
from policy.learnt_names import NEVER_NAMED
from policy.nftables import syntax
from policy.nftables.flow_log import LogReason, ask_agent, log_statement, record_and_accept
from policy.nftables.ipvs import TRANSLATED, UNTRANSLATED
from policy.nftables.layout import Layout
from policy.nftables.matches import Matcher, OwnNodeMatcher
from policy.nftables.members import AddressClass, AnyPeer, Criterion
from policy.objects import Mesh
from policy.rules import Action, Tier

ACCEPT, DROP = "accept", "drop"
_ISTIO_PROXIES = AnyPeer((ISTIO_PROXIES,))


class ChainInputs(NamedTuple):
    """Everything that one address's chains are built from. Equal inputs give equal chains, so they can be cached."""

    subject: Endpoint
    tiers: Tiers  # the policies that select the subject
    captured: bool  # the subject's capture is proven, so its proxy sees its TCP with the `held` addresses
    held: AddressSet
    observing: bool  # log what policy denies, but accept it
    node: Endpoint | None  # the subject's own node, if policy applies to what that node sends it
    federated: AddressSet  # the networks of foreign trust domains
    reachable: AddressSet  # the federated addresses at which egress policy may allow the subject some server and port
    edits_packets: bool = False  # a rule may undo the translation of a packet that it refuses
    covers_ambient: bool = False  # a TrustDomain covers the cluster's ambient pods
    recording: bool = False  # copy allowed flows to the agent, for the flow record


class ChainBuilder:
    """Adds the chains for one pod address and one direction to a layout."""

    def __init__(self, layout: Layout, situation: ChainInputs, direction: Direction) -> None:
        inputs = situation
        self._layout = layout
        self._subject = inputs.subject
        self._direction = direction
        self._chain_name: str = direction  # of the first chain, and part of the names of those that deny
        self._silence = DROP  # the verdict that stops a packet with no answer
        self._allow = ACCEPT  # the verdict for a packet that policy allows
        self._captured = inputs.captured
        self._observing = inputs.observing
        self._edits_packets = inputs.edits_packets
        self._covers_ambient = inputs.covers_ambient
        self._match = Matcher(layout, inputs.subject, direction)
        if inputs.recording:
            self._allow = record_and_accept(layout, direction, self._match.family)
        self._held = syntax.addresses(inputs.held, self._match.family)
        self._federated = syntax.addresses(inputs.federated, self._match.family)
        self._reachable = syntax.addresses(inputs.reachable, self._match.family)
        self._audited = is_audited(inputs.subject.mesh, policies_of(inputs.tiers), direction)
        self._tiers = {
            tier: [policy for policy in policies if not policy.audit_only] for tier, policies in inputs.tiers.items()
        }
        has_names = direction is Direction.EGRESS and any(each.has_domain_names for each in policies_of(self._tiers))
        # If a DNS name may allow the subject an address, these are the addresses that none can.
        self._never_named = inputs.held | inputs.federated | NEVER_NAMED if has_names and not inputs.observing else None

    def verdict(self) -> str:
        """Build the chains, and return the address's entry in the verdict map: a `goto`, or just `accept`."""
        return self._goto(self._chain_name, [*self._require_mtls(), *self._log_if_audited(), *self._admin()])

    def _require_mtls(self) -> list[str]:
        if self._subject.ambient:
            return self._of_ambient_pod()
        if self._subject.enrolled:
            return [*self._with_ambient_pods(), *self._forbid_plaintext(), *self._hbone()]
        is_istio_proxy = self._covers_ambient and ISTIO_PROXIES.matches(self._subject)
        return self._links(AddressClass.ENROLLED) if is_istio_proxy and self._direction is Direction.EGRESS else []

    def _with_ambient_pods(self) -> list[str]:
        """An enrolled pod's TCP with an ambient one must be a link. policy.ambient says why another's can be one."""
        if not self._covers_ambient:
            return []
        clients = [_ISTIO_PROXIES] if self._direction is Direction.INGRESS else []
        if self._captured:
            links = self._links(AddressClass.AMBIENT, AddressClass.ENROLLED, *clients)
        else:
            links = [f"tcp dport {HBONE_PORT} {self._match.peer_in(each)} drop" for each in clients]
        return [*links, self._drop_plaintext("meta l4proto tcp", AddressClass.AMBIENT)]

    def _of_ambient_pod(self) -> list[str]:
        """If an ambient pod has our label too, it gets no plaintext in the moments when neither mesh captures it."""
        rules = [*self._links(AddressClass.ENROLLED), self._drop_plaintext("meta l4proto tcp", AddressClass.ENROLLED)]
        if self._subject.mesh is not Mesh.DISABLED:
            rules.append(self._drop_plaintext(f"tcp dport != {HBONE_PORT}", AddressClass.AMBIENT))
        return rules

    def _links(self, *peers: Criterion) -> list[str]:
        """Decide HBONE links with these pods by the whole order, with the ports taken out of every rule."""
        builder = copy.copy(self)
        builder._tiers = {tier: for_links(policies, self._direction) for tier, policies in self._tiers.items()}
        verdict = self._goto("link", builder._admin())
        return [f"tcp dport {HBONE_PORT} {UNTRANSLATED} {self._match.peer_in(each)} {verdict}" for each in peers]

    def _drop_plaintext(self, match: str, peers: AddressClass) -> str:
        return f"{match} {self._match.peer_in(peers)} {self._log_denial('plaintext', [DROP])}"

    def _forbid_plaintext(self) -> list[str]:
        """TCP between enrolled pods must be a tunnel.

        It cannot be one if this pod is not captured, or if the node has translated it, since a proxy dials its peer's
        own address.
        """
        plaintext = [f"meta l4proto tcp {match}" for match in TRANSLATED] if self._captured else ["meta l4proto tcp"]
        return [f"{match} {self._match.peer_in(AddressClass.ENROLLED)} drop" for match in plaintext]

    def _hbone(self) -> list[str]:
        """Accept HBONE links with federated addresses. Only the proxy sees the true port and identity inside them."""
        if not self._federated:
            return []
        peer, link = self._match.peer_address, f"tcp dport {HBONE_PORT} {UNTRANSLATED}"
        if self._direction is Direction.INGRESS:
            return [f"{peer} {self._federated} {link} accept"] if self._captured else []
        # A pod can bypass its own capture by setting a mark, so egress does not rely on the proxy alone. Links may go
        # only to hosts where policy allows the pod something, and no other TCP may go to a federated address.
        links = [f"{peer} {self._reachable} {link} accept"] if self._captured and self._reachable else []
        return [*links, f"{peer} {self._federated} meta l4proto tcp drop"]

    def _log_if_audited(self) -> list[str]:
        if not self._audited:
            return []
        log = self._log(LogReason.AUDITED)
        if self._captured and self._held:  # the proxy logs the connections that it holds
            return [f"jump {self._layout.chain('audit', [f'{self._held_tcp()} return', log])}"]
        return [log]

    def _admin(self) -> list[str]:
        """The `admin` step and all after it. Its Allow skips every later step but a `cluster-identity` Deny."""
        if not self._has_rules(Tier.ADMIN):
            return self._network_policy()
        allowed = self._goto("allowed", [*self._leave_to_proxy(), *self._cluster_identity_denials(), self._allow])
        onward = self._goto("network", self._network_policy())
        return [*self._first_match(Tier.ADMIN, allowed, self._drop(), onward), onward]

    def _network_policy(self) -> list[str]:
        """NetworkPolicy isolation, and all the steps after it."""
        if not self._isolated(Tier.NETWORK):
            return self._identity()
        return [*self._any_match(Tier.NETWORK, Action.ALLOW, self._goto("identity", self._identity())), self._drop()]

    def _identity(self) -> list[str]:
        """The `cluster-identity` and `identity` steps, and all after them."""
        rules = [
            *self._leave_to_proxy(),
            *self._cluster_identity_denials(),
            *self._any_match(Tier.IDENTITY, Action.DENY, self._refuse()),
            *self._any_match(Tier.IDENTITY, Action.ALLOW, self._allow),
            *self._any_match(Tier.CLUSTER_IDENTITY, Action.ALLOW, self._allow),
        ]
        if self._isolated(Tier.IDENTITY):
            return [*rules, self._refuse()]
        # If a NetworkPolicy isolates the pod, only packets that one allows come this far.
        return [*rules, self._allow if self._isolated(Tier.NETWORK) else self._fallbacks()]

    def _cluster_identity_denials(self) -> list[str]:
        return self._any_match(Tier.CLUSTER_IDENTITY, Action.DENY, self._refuse())

    def _fallbacks(self) -> str:
        """The `annotation`, `baseline` and `default` steps, built from the last to the first."""
        enforced = self._direction is Direction.INGRESS and self._subject.mesh is Mesh.ENFORCE
        onward = self._refuse() if enforced or self._isolated(Tier.CLUSTER_IDENTITY) else self._allow
        for tier, denied in ((Tier.BASELINE, self._drop()), (Tier.ANNOTATION, self._refuse())):
            onward = self._goto(tier.name.lower(), [*self._first_match(tier, self._allow, denied, onward), onward])
        return onward

    def _leave_to_proxy(self) -> list[str]:
        """Accept what the pod's capture is sure to hold: untranslated TCP from a meshed pod or an unowned address."""
        if not (self._captured and self._direction is Direction.INGRESS and self._held):
            return []
        held = self._held_tcp()
        clients = [self._match.peer_in(AddressClass.ENROLLED), self._has_no_owner()]
        if self._covers_ambient:
            link_clients = self._match.peer_in(AddressClass.AMBIENT), self._match.peer_in(_ISTIO_PROXIES)
            clients += (f"tcp dport {HBONE_PORT} {each}" for each in link_clients)
        rules = [f"{held} {each} accept" for each in clients]
        return [f"jump {self._layout.fixed_chain(f'to_proxy{self._match.family.version}', rules)}"]

    def _held_tcp(self) -> str:
        return f"meta l4proto tcp {UNTRANSLATED} {self._match.peer_address} {self._held}"

    def _has_no_owner(self) -> str:
        return " ".join(self._match.peer_in(owner, negated=True) for owner in (AddressClass.POD, AddressClass.NODE))

    def _drop(self) -> str:
        """The verdict for a silent denial. While the table only observes, it logs the packet and accepts it."""
        return self._unless_named(self._log_denial("drop", [self._allow if self._observing else self._silence]))

    def _refuse(self) -> str:
        """The verdict for a denial that resets TCP. As in `is_silent`, a peer with no known owner is only dropped."""
        if self._observing:
            return self._drop()
        silence = self._silence
        unowned = [f"{self._match.peer_address} {self._held} {self._has_no_owner()} {silence}"] if self._held else []
        reset = [*self._restore_destination(), "meta l4proto tcp reject with tcp reset"]
        return self._unless_named(self._log_denial("refuse", [*unowned, *reset, silence]))

    def _unless_named(self, denial: str) -> str:
        """A pod can connect before the agent has read its DNS answer, so an outside address is not denied at once."""
        if self._never_named is None:
            return denial
        family = self._match.family
        is_outside = f"{self._match.peer_address} != {syntax.addresses(self._never_named, family)} {UNTRANSLATED}"
        return self._goto("denial", [f"{is_outside} {ask_agent(self._layout, family, self._silence)}", denial])

    def _restore_destination(self) -> list[str]:
        """Give a TCP packet the address and port that its client dialled, so that the reset comes from those.

        The kernel sends the reset for a bridge's packet straight to its port, where no translation is undone.
        """
        header = self._match.family.header
        restore = f"{header} daddr set ct original {header} daddr tcp dport set ct original proto-dst"
        return [f"meta l4proto tcp {match} {restore}" for match in TRANSLATED] if self._edits_packets else []

    def _log_denial(self, purpose: str, rules: list[str]) -> str:
        """A verdict that logs the packet as denied, and then applies these rules."""
        name = f"{purpose}_{self._chain_name}{self._match.family.version}"
        return f"goto {self._layout.fixed_chain(name, [self._log(LogReason.DENIED), *rules])}"

    def _log(self, reason: LogReason) -> str:
        return log_statement(self._layout, reason, self._direction, self._match.family)

    def _first_match(self, tier: Tier, allowed: str, denied: str, passed: str) -> list[str]:
        return self._statements(tier, {Action.ALLOW: allowed, Action.DENY: denied, Action.PASS: passed})

    def _any_match(self, tier: Tier, action: Action, verdict: str) -> list[str]:
        return self._statements(tier, {action: verdict})

    def _statements(self, tier: Tier, verdicts: dict[Action, str]) -> list[str]:
        """The tier's rules that have one of these actions, in order, each with the verdict for its action."""
        return [
            statement
            for policy in self._tiers[tier]
            for rule in policy.rules(self._direction)
            if rule.action in verdicts
            for statement in self._match.statements(policy, rule, verdicts[rule.action])
        ]

    def _has_rules(self, tier: Tier) -> bool:
        return any(policy.rules(self._direction) for policy in self._tiers[tier])

    def _isolated(self, tier: Tier) -> bool:
        return any(self._direction in policy.isolates for policy in self._tiers[tier])

    def _goto(self, purpose: str, rules: Iterable[str]) -> str:
        """One verdict with the effect of these rules. The last must be unconditional, and alone it needs no chain."""
        *conditional, last = rules
        return f"goto {self._layout.chain(purpose, [*conditional, last])}" if conditional else last


class NodeChainBuilder(ChainBuilder):
    """Adds the chains for what a node, apart from its kubelet, sends one of its own pods, under `nodeTraffic: kubelet`.

    `admin`, `network-policy` and `baseline` cannot deny this traffic. Nor can `admin` or `baseline` allow it, since
    their ingress peers are never nodes. A NetworkPolicy still can, by an ipBlock or a rule with no peers.
    """

    def __init__(self, layout: Layout, situation: ChainInputs, node: Endpoint) -> None:
        super().__init__(layout, situation._replace(captured=False, held=AddressSet()), Direction.INGRESS)
        self._chain_name = "node"
        self._match = OwnNodeMatcher(layout, situation.subject, node)
        self._network_allows = self._any_match(Tier.NETWORK, Action.ALLOW, self._allow)
        self._tiers |= {Tier.NETWORK: [], Tier.BASELINE: []}

    def verdict(self) -> str:
        return self._goto(self._chain_name, [*self._log_if_audited(), *self._identity()])

    def _fallbacks(self) -> str:
        """NetworkPolicies' rules come first, since no packet has been matched against them on the way here."""
        return self._goto("network", [*self._network_allows, super()._fallbacks()])
