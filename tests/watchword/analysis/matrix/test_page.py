"""The page, in a real browser."""

import json
from pathlib import Path

from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from tests import manifests as m
from tests.watchword.analysis.flows.records import ago, both_sides, records, report, saved
from tests.watchword.analysis.matrix.browser import chromium
from tests.watchword.analysis.matrix.test_usage import allow

HOSTILE = "</script><img src=x onerror=document.title=1><!--$data\u202e"
AS_SHOWN = HOSTILE.replace("\u202e", "\\u202e")
# A pixel at which no other edge lies on top of this one.
POINT_ON_PATH = """
    const [path] = arguments;
    for (let along = 0; along < path.getTotalLength(); along += 5) {
        const point = path.getPointAtLength(along).matrixTransform(path.getScreenCTM());
        const [x, y] = [Math.round(point.x), Math.round(point.y)];
        if (along > 20 && path.parentNode.contains(document.elementFromPoint(x, y))) return [x, y];
    }
"""
# The arrows that point to the left, and those that pass through a name.
TANGLED = """
    const boxes = [...document.querySelectorAll(".row.end > rect")].map((rect) => rect.getBoundingClientRect());
    const isInside = ({ x, y }) => boxes.some((b) => b.left + 1 < x && x < b.right - 1 && b.top < y && y < b.bottom);
    return [...document.querySelectorAll(".edge .wire")].filter((path) => {
        const at = (share) => path.getPointAtLength(share * path.getTotalLength()).matrixTransform(path.getScreenCTM());
        return at(1).x <= at(0).x || Array.from({ length: 100 }, (_, step) => at(step / 100)).some(isInside);
    }).map((path) => path.parentNode.textContent);
"""


def page_of(watchword, name, documents, *arguments, stdin=None):
    Path("cluster.json").write_text(json.dumps(documents))
    result = watchword("matrix", "-f", "cluster.json", "-o", "html", *arguments, stdin=stdin)
    assert result.exit_code == 0, result.output
    Path(name).write_text(result.stdout)
    return Path(name).resolve().as_uri()


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def press(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()


def click_edge(browser, title):
    edge = browser.find_elements(By.CSS_SELECTOR, ".edge .wire")[texts(browser, ".edge title").index(title)]
    actions = ActionChains(browser, duration=0)
    actions.w3c_actions.pointer_action.move_to_location(*browser.execute_script(POINT_ON_PATH, edge)).click()
    actions.perform()


def test_the_page_explains_edges_keeps_names_as_text_and_folds_an_open_cluster(watchword):
    rule = m.ingress("Allow", m.account("shop/api"), name=HOSTILE, ports=[{"port": 5432}])
    replica = m.pod("shop/odd")
    replica["metadata"]["ownerReferences"] = [
        {"apiVersion": "apps/v1", "kind": "Deployment", "name": HOSTILE, "controller": True}
    ]
    shop = [m.namespace("shop", "enforce"), m.pod("shop/api"), m.pod("shop/db"), replica]
    shop.append(m.identity_policy("shop/db", subject={"serviceAccounts": ["db"]}, ingress=[rule]))
    to_names = m.egress(
        "Allow", {"domainName": "api.example.com"}, {"domainName": "*.cdn.example"}, ports=[{"port": 443}]
    )
    by_name = [m.pod("shop/api"), m.identity_policy("shop/names", isolate=["Egress"], egress=[to_names])]
    wide_open = [m.pod(f"team-{team}/app-{app}") for team in range(20) for app in range(10)]

    with chromium() as browser:
        browser.get(page_of(watchword, "shop.html", shop))
        click_edge(browser, "shop/api → shop/db: 5432/TCP")
        assert texts(browser, ".badge") == ["mTLS"]
        assert texts(browser, ".port-result dd") == [
            "no policy, step default",
            f"IdentityPolicy shop/dbstep identity, rule {AS_SHOWN}",
        ]

        assert (texts(browser, "img"), browser.title) == ([], "Who can reach whom · Watchword")

        press(browser, Keys.ESCAPE, "/", "odd", Keys.ENTER)
        assert texts(browser, "#panel h2") == ["shop/odd"]  # an owner with such a name is not taken for a workload

        press(browser, Keys.ARROW_UP, Keys.ENTER)
        assert texts(browser, "#panel h2") == ["shop/db"]
        assert "shop/api → Outside: all" not in texts(browser, ".edge title")
        press(browser, Keys.TAB, Keys.ENTER)
        assert texts(browser, "#panel h2") == ["shop/api → shop/db"]
        press(browser, Keys.ESCAPE)
        assert "shop/api → Outside: all" in texts(browser, ".edge title")

        browser.get(page_of(watchword, "names.html", by_name))
        click_edge(browser, "shop/api → DNS names: 443/TCP")
        assert texts(browser, ".port-result dd")[0] == "IdentityPolicy shop/namesstep identity, rule egress[0]"
        press(browser, Keys.ESCAPE, "/", "cdn", Keys.ENTER)
        assert texts(browser, "#panel h2") == ["*.cdn.example"]

        browser.get(page_of(watchword, "open.html", wide_open))
        assert texts(browser, ".row.end") == []
        assert len(texts(browser, ".edge")) == 20 + 2 + 2  # to each namespace, and to and from the nodes and outside
        click_edge(browser, "Most of the cluster → team-9: all")
        assert texts(browser, "section > dl dd") == ["every workload", "team-9/*"]
        browser.find_element(By.CSS_SELECTOR, "[aria-label=team-3] .fold").click()
        assert texts(browser, ".row.end title") == [f"team-3/app-{app}" for app in range(10)]
        assert browser.get_log("browser") == []

        # The page's own policy stops a script that got into it.
        Path("forged.html").write_text(Path("shop.html").read_text() + "<script>document.title = 'forged'</script>")
        browser.get(Path("forged.html").resolve().as_uri())
        assert browser.title != "forged"
        assert "Content Security Policy" in browser.get_log("browser")[0]["message"]


def test_the_graph_follows_the_calls_and_shows_what_was_not_used(watchword):
    calls = "web>api web>search web>auth api>cart api>catalog api>db api>pay cart>cache catalog>db search>catalog"
    calls += " pay>ledger pay>mail auth>mail mail>queue web>db"
    pairs = [[f"shop/deploy/{name}" for name in call.split(">")] for call in calls.split()]
    names = sorted({name.replace("/deploy", "") for pair in pairs for name in pair})
    policies = [allow(*pair, port) for port, pair in enumerate(pairs, 1)]
    cluster = [m.namespace("shop", "enforce"), *map(m.controller, names), *policies]
    cluster.append(allow(*pairs[0], 99))
    flows = records(*(side for port, pair in enumerate(pairs[:-1], 1) for side in both_sides(*pair, port, count=1234)))
    unused, shown = "shop/deploy/web → shop/deploy/db: 15/TCP", lambda: Select(browser.find_element(By.ID, "show"))

    with chromium() as browser:
        browser.get(page_of(watchword, "use.html", cluster, "--flows", "-", stdin=saved(report("shop"), *flows)))
        assert f"The record covers {ago(days=7)}" in texts(browser, "#use-notes")[0]
        shown().select_by_value("inside")
        assert (len(texts(browser, ".edge")), browser.execute_script(TANGLED)) == (15, [])
        assert texts(browser, ".edge.unused title") == [unused]
        assert texts(browser, ".edge.partly-used title") == ["shop/deploy/web → shop/deploy/api: 1,99/TCP"]
        click_edge(browser, "shop/deploy/web → shop/deploy/api: 1,99/TCP")
        assert {"not seen", f"1/TCP: 1,234 connectionslast seen {ago(hours=3)}"} < set(texts(browser, "#panel dd"))

        # After a filter the graph is laid out anew, and holds only what is left.
        shown().select_by_value("unused")
        assert texts(browser, ".row.end.framed .name") == ["db", "web"]
        assert browser.execute_script(TANGLED) == []

        # A namespace that is open within itself has an arrow for each workload, and not one for each pair.
        small = [m.controller(f"shop/{name}") for name in ("web", "api", "db", "cart", "pay")]
        browser.get(page_of(watchword, "open.html", small, "--flows", "-", stdin=saved(report("shop"), *flows)))
        shown().select_by_value("inside")
        assert (len(texts(browser, ".edge")), browser.execute_script(TANGLED)) == (5 + 4, [])
        assert "All of shop → shop/deploy/web: all" in texts(browser, ".edge.unused title")

        # With no report of what the record covers, nothing may be called unused.
        browser.get(page_of(watchword, "vague.html", cluster, "--flows", "-", stdin=saved(*flows)))
        assert texts(browser, ".edge.unused") == []
        assert unused in texts(browser, ".edge.unknown title")
        assert browser.get_log("browser") == []
    assert "Copyright (c) 2012-2014 Chris Pettitt" in Path("use.html").read_text()
