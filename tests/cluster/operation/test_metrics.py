"""Who may read an agent's metrics. Each answer is the real API server's."""

from tests import manifests as m
from tests.cluster.operation.steps import bearing, pair
from tests.monitoring.scraping import Page, get

AUDIENCE = "--audience=watchword-metrics"


def test_only_the_bound_account_is_served_and_its_token_opens_nothing_else(mesh):
    binding = m.document(
        "rbac.authorization.k8s.io/v1",
        "ClusterRoleBinding",
        "scraped",
        roleRef={"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "watchword-metrics"},
        subjects=[{"kind": "ServiceAccount", "namespace": "scraped", "name": "client"}],
    )
    client, server = pair(mesh, "scraped", "enforce", binding)

    def token(account, *options):
        return mesh.kubectl("create", "token", "-n", "scraped", account, *options).stdout.strip()

    def ask(pod, node, bearer=None):
        """A refusal pauses its address at that agent, so each of them here has a pod and a node of its own."""
        return get(mesh.socket(pod), str(mesh.address(node)), bearer)

    good, for_api_server = token("client", AUDIENCE), token("client")
    for node in ("a", "b"):
        status, text = ask(client, node, good)
        assert (status, Page(text).total("watchword_ready")) == (200, 1)
        assert Page(text).total("watchword_root_expiry_timestamp_seconds") > 0
        assert "PRIVATE KEY" not in text

    refusals = [
        ask(client, "a"),
        ask(client, "a", for_api_server),
        ask(client, "b", "no.such.token"),
        ask(server, "b", token("server", AUDIENCE)),
    ]
    assert [status for status, _ in refusals] == [401, 401, 401, 403]
    assert not any("watchword_" in text for _, text in refusals)
    assert ask(client, "a", good)[0] == 200

    def is_known_to_api_server(bearer):
        return mesh.kubectl(*bearing(mesh, bearer), "auth", "whoami", check=False).returncode == 0

    assert (is_known_to_api_server(for_api_server), is_known_to_api_server(good)) == (True, False)
    assert not any(each in str(mesh.logs()) for each in (good, for_api_server))
