"""Cutting the open connections that no proxy carries, once policy denies them.

These are UDP, SCTP, and TCP that is in plaintext because an end is not enrolled, or was not when it connected. The
proxy cuts the connections that it carries itself (see proxy/guards.py).

Once a flow has had a reply, the node table accepts its packets with no decision, so a new rule does not touch it. When
a policy turns to deny:

1. The reconciler writes the new node table, so no more such flows can begin, and calls `take_scope`. The scope has the
   addresses that have changed, and the local pods whose policies have.
2. It lists their conntrack entries for `cut_among`, which calls `decide` again for each end that is a pod on this node.
3. If a TCP connection is denied, its socket in the local pod is destroyed. The local application gets ECONNABORTED and
   the far one gets a reset, at once, even if both are idle.
4. The entry of a denied flow, of any protocol, gets CUT_LABEL. The node table (policy/nftables/hooks.py) then stops its
   packets in both directions: it answers TCP with a reset, and drops anything else. To delete the entry would not do,
   since the next packet would make a new one, perhaps from the server's side, which policy may allow.
5. The cut is logged as a `connection` line with `outcome` "cut" and `by` "table".

If policy allows a labelled flow again, its entry is deleted. A UDP flow then resumes, and a TCP client must reconnect.

The exceptions:

- A denied connection that is still in its handshake only loses its entry, and the table decides its next SYN.
- The flows of an address that has lost its pod are ended whatever policy says, so that the next pod inherits none.
- The node's own connections are left alone, unless they are labelled as not the kubelet's.
- Plaintext between two enrolled pods is cut whatever policy says, if one's capture is not proven (capture/proof.py).
- So is an enrolled application's own connection on the HBONE port, once the tables would take it for a link.
- An agent that only observes (`NodeContext.observing`) cuts nothing here for policy's sake.
- Some kernels cannot destroy sockets, and some sockets cannot be found, as under Kata or behind a pod's own NAT. The
  application then learns of the cut only when it next sends. The connection is also put in the table's `blocked_set`,
  since the label lasts no longer than the conntrack entry.
"""

import weakref
from collections.abc import Collection, Container, Iterable

from msgspec import Struct

from kernel.conntrack import Conntrack, ConntrackEntry
from kernel.inet import Address
from kernel.routing import local_addresses
from policy.events import Change
from proxy.node_context import NodeContext
from proxy.sandbox import Sandbox
from proxy.unproxied.cut_batch import CutBatch
from proxy.unproxied.policy_tracker import PolicyTracker


class CutScope(Struct):
    """The flows that must be decided again. It is false if there are none."""

    addresses: set[Address] = set()
    vacated: set[Address] = set()  # those of them that have lost their pod
    unproven: set[Address] = set()  # those whose capture was not proven at the time, even if it is by now
    everything: bool = False
    untracked_too: bool = False  # also the connections that conntrack never saw

    def __bool__(self) -> bool:
        return self.everything or bool(self.addresses)

    @property
    def ends(self) -> set[Address] | None:
        """The argument for `Conntrack.entries`."""
        return None if self.everything else self.addresses

    def add(self, other: "CutScope") -> None:
        self.addresses |= other.addresses
        self.vacated |= other.vacated
        self.unproven |= other.unproven
        self.everything |= other.everything
        self.untracked_too |= other.untracked_too


class FlowCutter:
    """Works out which flows a change may affect, and cuts the denied ones.

    The methods that cut block, and the cluster must not change until they return.
    """

    def __init__(self, view: NodeContext) -> None:
        self._context = view
        self._policies = PolicyTracker(view)
        self._owed = CutScope(everything=True)  # what the next scope must add: at the start, any flow may be denied
        self._conntrack = Conntrack()  # opened now, so that a first cut needs no descriptor for it
        weakref.finalize(self, self._conntrack.close)

    def note_gap(self) -> None:
        """Note that the node table was missing or damaged for a while.

        The next scope then has every flow, and also the connections that conntrack never saw.
        """
        self._owed.everything = self._owed.untracked_too = True

    def take_scope(self, change: Change) -> CutScope:
        """The flows that a change may have denied. Call it once the node table has the change."""
        scope, self._owed = self._owed, CutScope()
        scope.add(CutScope(change.addresses, change.vacated, set(self._context.unproven)))
        if scope.everything or change.policies:
            scope.addresses.update(self._policies.refresh())
        else:
            self._policies.forget(change.addresses)  # cheaper than a refresh, which looks at every local pod
        return scope

    def cut_denied_flows(
        self, sandboxes: Collection[Sandbox], change: Change, listed: Iterable[ConntrackEntry] | None = None
    ) -> None:
        """Cut all the flows in a change's scope that are denied, in one call.

        `listed` saves a walk of conntrack, if the flows of the change's addresses have been listed since the node table
        got the change.
        """
        scope = self.take_scope(change)
        try:
            if listed is not None and scope.ends == change.addresses:
                self.cut_among(scope, sandboxes, local_addresses(), self._conntrack.read_again(listed))
            elif scope:
                self.cut_among(scope, sandboxes, local_addresses(), self._conntrack.entries(scope.ends))
            if scope.untracked_too:
                self.cut_untracked(sandboxes)
        except OSError:
            self._owed.add(scope)
            raise

    def cut_among(
        self,
        scope: CutScope,
        sandboxes: Collection[Sandbox],
        node_addresses: Container[Address],
        entries: Iterable[ConntrackEntry],
    ) -> None:
        """Cut those of these flows that are denied, and end those of the scope's vacated addresses."""
        batch = CutBatch(self._context, sandboxes, self._conntrack, node_addresses, scope.unproven)
        for entry in entries:
            if entry.original.source in scope.vacated or entry.reply.source in scope.vacated:
                batch.end(entry)
            else:
                batch.review(entry)
        batch.finish()

    def end_flows(self, sandboxes: Collection[Sandbox], vacated: set[Address]) -> None:
        """End all the flows of these addresses, and decide no other."""
        listed = self._conntrack.entries(vacated)
        entries = (entry for entry in listed if entry.original.source in vacated or entry.reply.source in vacated)
        self.cut_among(CutScope(vacated, vacated), sandboxes, (), entries)

    def cut_untracked(self, sandboxes: Collection[Sandbox]) -> None:
        """Cut the denied connections that conntrack never saw."""
        batch = CutBatch(self._context, sandboxes, self._conntrack, local_addresses())
        batch.review_untracked()
        batch.finish()
