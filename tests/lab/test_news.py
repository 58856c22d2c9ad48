"""Events that come as from a watch, with no request for a full pass, and change no local pod."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from proxy.limits import OWNER_WAIT
from tests import manifests as m
from tests.lab.other_agents import SlowPass, start_patched_agent
from tests.lab.site import FROM_CLIENT, SERVER, is_cut, talks, two_pods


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


@pytest.mark.parametrize("action", ["Allow", "Deny"])
def test_a_pod_whose_event_is_queued_behind_a_long_pass_is_not_taken_for_anonymous(site, tmp_path, action):
    rules = [m.ingress(action, m.account("plain/late")), m.ingress("Allow", m.ANYONE)]
    policy = m.identity_policy("shop/server", subject={"serviceAccounts": ["server"]}, ingress=rules)
    before = *two_pods("audit"), m.namespace("plain")
    site.apply(*before)
    slow_pass = SlowPass(tmp_path)
    start_patched_agent(site, "node-b", slow_pass.patch)
    listener = site.listen(SERVER, 8080)
    with site.agent_kept_ignorant("node-b") as tell, ThreadPoolExecutor(1) as threads:
        with slow_pass.held():
            site.apply(*before, policy)
            tell()
            slow_pass.wait_until_begun()
            site.apply(*before, policy, m.pod("plain/late", "node-a"))
            tell()
            connecting = threads.submit(site.dial, "plain/late", SERVER, 8080, 40)
            listener.settimeout(OWNER_WAIT + 1)
            with pytest.raises(TimeoutError):
                listener.accept()
        assert connecting.result() == ("connected" if action == "Allow" else "refused")
