"""The API server goes down."""

from tests import manifests as m
from tests.cluster.mesh import SLOW
from tests.cluster.operation.steps import allow, pair, succeeds_again, traffic
from tests.lab.site import eventually, is_cut, leaked, talks
from tests.lab.test_random_clusters import lasting_parts


def test_with_no_api_server_the_last_state_holds_and_a_killed_agent_loses_and_leaks_nothing(mesh):
    def node_table():
        return lasting_parts(mesh.kubernetes.on("a", "nft", "-j", "list", "table", "inet", "watchword").stdout)

    client, server = pair(mesh, "l2", "enforce", allow("l2", "client", ports=[{"port": 7000}, {"port": 7002}]))
    taps = [mesh.tap(node) for node in ("a", "b")]
    with traffic(mesh, client, server, patience=1) as outcomes:
        assert succeeds_again(outcomes)
        # To keep so low a port, the server's relay needs a capability.
        stream = mesh.connect(client, server, 7002, source_port=900)
        assert stream[1].getpeername()[1] == 900
        with mesh.kubernetes.api_server_stopped():
            assert succeeds_again(outcomes)
            assert mesh.is_refused(client, server, 7001)

            eventually(lambda: len(mesh.logs("watch interrupted", node="a", kind="Pod")) == 1)
            # A running agent may still change the table, since an earlier test's pods can be on their way out.
            mesh.signal("a", "agent", "STOP")
            table = node_table()
            mesh.signal("a", "agent", "KILL")
            eventually(lambda: len(mesh.logs("watch interrupted", node="a", kind="Pod")) == 2, SLOW)
            failed = sum(each is not True for each in outcomes)
            eventually(lambda: sum(each is not True for each in outcomes) > failed)
            assert node_table() == table
            assert talks(*stream, b"a secret")
        assert succeeds_again(outcomes)
    assert talks(*stream, b"a secret")
    assert not leaked(*taps)
    assert mesh.is_refused(client, server, 7001)

    # The new agent has adopted the connection. It is the client's, so only it can enforce a denial of egress.
    denial = m.identity_policy("l2/deny", egress=[m.egress("Deny", m.ANYONE, ports=[{"port": 7002}])])
    mesh.kubernetes.apply(denial)
    eventually(lambda: mesh.logs("connection", node="a", outcome="cut", policy="l2/deny"), SLOW)
    assert is_cut(stream[0])
