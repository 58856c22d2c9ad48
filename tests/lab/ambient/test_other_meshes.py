"""Which pods are left to another mesh, where no TrustDomain covers them."""

from tests import manifests as m
from tests.lab.ambient.istio import AMBIENT, NODES, Istio, annotated, own_authority, reaches, serve_echo
from tests.lab.site import CLIENT, SERVER, leaked
from watchword.agent.protocol import Call, Examine


def condition(site, node):
    return Call(site.agent_directory(node), Examine()).wait().condition


def test_a_namespace_can_give_its_pods_away_and_they_keep_their_default_deny(site):
    linkerd = m.document("v1", "Namespace", "c", {"watchword.dev/mesh": "enforce"}, {"linkerd.io/inject": "enabled"})
    given = [m.namespace("a", "enforce", **AMBIENT), m.namespace("b", "enforce", **{"istio.io/rev": "1"}), linkerd]
    servers = ["a/server", "b/server", "c/server"]
    objects = [*NODES, m.namespace("shop", "audit"), m.pod(CLIENT, "node-a"), *(m.pod(at, "node-b") for at in servers)]
    site.apply(*objects, *given)
    assert all(site.is_refused(CLIENT, server) for server in servers)
    assert condition(site, "node-b").enrolled_pods == 0
    meshes = {"a/server": "Istio (ambient)", "b/server": "Istio (sidecars)", "c/server": "Linkerd"}
    assert condition(site, "node-b").other_mesh_pods.entries == meshes

    policy = m.cluster_identity_policy("in", ingress=[m.ingress("Allow", m.account(CLIENT))])
    site.apply(*objects, *given, policy)
    assert all(site.works(CLIENT, server) for server in servers)
    assert site.tunnels(CLIENT, "a/server") == 0
    site.apply(*objects, *(m.namespace(name, "enforce") for name in "abc"), policy)
    assert all(site.works(CLIENT, server) and site.tunnels(CLIENT, server) for server in servers)
    assert condition(site, "node-b").other_mesh_pods.total == 0


def test_a_pod_that_puts_itself_in_istios_mesh_stays_in_ours(site, tmp_path):
    labels = AMBIENT | {"sidecar.istio.io/inject": "true"}
    pods = [annotated(m.pod(CLIENT, "node-a", **labels)), annotated(m.pod(SERVER, "node-b", **labels))]
    policy = m.identity_policy("shop/in", ingress=[m.ingress("Allow", m.account(CLIENT), ports=[{"port": 8080}])])
    site.apply(*NODES, m.namespace("shop", "enforce"), *pods, policy)
    Istio(site, own_authority(site), tmp_path, [CLIENT, SERVER]).take(CLIENT, SERVER)
    serve_echo(site, SERVER, 8080, 9090)
    tap = site.tap()
    assert reaches(site, CLIENT, SERVER)
    assert site.tunnels(CLIENT, SERVER) == 1
    assert site.dial(CLIENT, SERVER, 9090) == "refused"
    assert not leaked(tap)
    assert condition(site, "node-b").pods_in_both_meshes.entries == {SERVER: "Istio (ambient)"}
