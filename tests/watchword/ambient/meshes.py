"""Two workloads in Istio's ambient mesh and two in ours, as a repository would have them."""

from tests import manifests as m

WEB, JOB, DB, CACHE = "new/deploy/web", "new/deploy/job", "old/deploy/db", "old/deploy/cache"
HBONE_PORT = 15008
WORKLOADS = [
    m.controller("new/web", ports=[("http", 8080, "TCP")]),
    m.controller("new/job"),
    m.controller("old/db", ports=[("sql", 5432, "TCP")]),
    m.controller("old/cache", ports=[("redis", 6379, "TCP")]),
]


def meshes(new="audit", old=None):
    return [m.namespace("new", new), m.namespace("old", old, **m.AMBIENT), *WORKLOADS]


def allow(server, client, *ports, **spec):
    """An IdentityPolicy for one ServiceAccount, which is named for it."""
    rule = m.ingress("Allow", m.account(client), ports=[{"port": port} for port in ports])
    return m.identity_policy(server, subject={"serviceAccounts": [server.partition("/")[2]]}, ingress=[rule], **spec)
