"""Events that come as from a watch, with no request for a full pass, and change no local pod."""

import pytest

from tests import manifests as m
from tests.lab.site import FROM_CLIENT, is_cut, talks, two_pods


@pytest.mark.parametrize("mesh", [None, "audit"])
def test_news_of_a_remote_pod_and_then_of_a_policy_each_cut_what_they_deny_and_no_more(site, mesh):
    def state(app, *more):
        pods = m.pod("shop/victim", "node-a", app=app), m.pod("shop/other", "node-b")
        return *two_pods(mesh), *pods, m.network_policy("shop/server", "server", ingress=FROM_CLIENT), *more

    site.apply(*state("client"))
    first, second, bystander = site.connect("shop/victim"), site.connect(), site.connect(destination="shop/other")
    with site.agent_kept_ignorant("node-b") as tell:
        site.apply(*state("stranger"))
        assert talks(*first)
        tell()
        assert all(map(is_cut, first))
        assert talks(*second)

        denial = m.ingress("Deny", m.account("shop/client"))
        policy = m.identity_policy("shop/no", subject={"serviceAccounts": ["server"]}, ingress=[denial])
        site.apply(*state("stranger", policy))
        tell()
        assert all(map(is_cut, second))
        assert talks(*bystander)
