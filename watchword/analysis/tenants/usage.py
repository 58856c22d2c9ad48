"""Which of the connections that a tenant's change may close are in use.

A tenant's record names every client of its workloads, so a flow can be matched to the hidden end that stands for its
client. It does not name the servers of other namespaces, so nothing can be said of the connections to those.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from policy.objects import NO_ACCOUNT
from watchword.analysis.matrix.ends import MatrixEnd
from watchword.analysis.matrix.usage import RecordedUse, Stranger, Use
from watchword.analysis.tenants.hidden_ends import UNNAMED, HiddenEnd, Owner
from watchword.analysis.tenants.matrix import UncertainPair


def uses_that_may_close(usage: RecordedUse, pairs: Iterable[UncertainPair]) -> list[Use]:
    """`pairs` are all the uncertain pairs of a diff, whether they change or not. The latest use is first."""
    to = defaultdict[MatrixEnd, list[UncertainPair]](list)
    for pair in pairs:
        if isinstance(pair.destination, MatrixEnd):
            to[pair.destination].append(pair)
    found = set()
    for destination, own in to.items():
        hidden = list({pair.source for pair in own if isinstance(pair.source, HiddenEnd)})
        strangers = [(_end_of(stranger, hidden), use) for stranger, use in usage.of_strangers(destination)]
        for pair in filter(lambda pair: pair.may_close, own):
            if isinstance(pair.source, MatrixEnd):
                found.update(usage.between([pair.source], [destination], pair.ports))
            else:
                found.update(use for end, use in strangers if end == pair.source and use.is_in(pair.ports))
    return sorted(found, key=Use.order)


def _end_of(client: Stranger, ends: Sequence[HiddenEnd]) -> HiddenEnd | None:
    """The narrowest of the ends that stands for this client."""
    if client.account is None:
        return next((end for end in ends if end.owner is Owner.NODE), None)
    by_name = {(end.namespace, end.service_account): end for end in ends}
    namespace, account = client.account
    names = (namespace, account), (namespace, NO_ACCOUNT), (UNNAMED, NO_ACCOUNT)
    return next((by_name[name] for name in names if name in by_name), None)
