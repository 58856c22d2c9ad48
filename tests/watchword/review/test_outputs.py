"""What a pull request's gate uses: --strict, SARIF and Markdown."""

import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests import manifests as m
from tests.watchword.review.repository import CLOSED, SHOP, write


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("check", 0),
        ("check -o json", 0),
        ("check -o sarif", 0),
        ("explain shop/deploy/web shop/deploy/db 80", 1),
        ("matrix", 0),
        ("diff --enforce", 0),
        ("verify --expect table.tsv", 0),
        ("import", 0),
    ],
)
def test_strict_fails_on_a_warning_and_still_gives_the_answer(watchword, command, status):
    write("table.tsv", "from to protocol port verdict\nshop/deploy/web shop/deploy/db TCP 80 deny")
    write("app/all.yaml", *SHOP, CLOSED)
    arguments = (*command.split(), "-f", "app")
    assert watchword(*arguments, "--strict").exit_code == status
    write("app/more.yaml", m.pod("shop/odd", **{"watchword.dev/mesh": "audit"}))
    lenient, strict = watchword(*arguments), watchword(*arguments, "--strict")
    assert (lenient.exit_code, strict.exit_code, strict.stdout) == (status, 2, lenient.stdout)


def results_of(result):
    """Each result's rule, level, file and line."""
    [run] = json.loads(result.stdout)["runs"]
    assert {each["ruleId"] for each in run["results"]} <= {rule["id"] for rule in run["tool"]["driver"]["rules"]}
    return [
        (each["ruleId"], each["level"], place["artifactLocation"]["uri"], place["region"]["startLine"])
        for each in run["results"]
        for place in (location["physicalLocation"] for location in each["locations"])
    ]


def test_sarif_has_each_finding_at_its_line_in_the_repository(watchword):
    write("my app/all.yaml", *SHOP)
    assert results_of(watchword("check", "my app", "-o", "sarif")) == []
    write("my app/kustomization.yaml", "resources: []")
    write("my app/#1.yaml", "apiVersion: v1\nkind: Namespace\nmetadata:\n  name: UPPER\n  label: {}\n")
    result = watchword("check", Path("my app").absolute(), "-o", "sarif")
    assert (result.exit_code, json.loads(result.stdout)["version"]) == (2, "2.1.0")
    assert results_of(result) == [
        ("left-out", "warning", "my%20app/kustomization.yaml", 1),
        ("likely-mistake", "warning", "my%20app/%231.yaml", 4),
        ("invalid-manifest", "error", "my%20app/%231.yaml", 5),
    ]


def test_a_users_text_makes_no_link_in_sarif(watchword):
    write("in.yaml", m.namespace("[click](0){1}"))
    [result] = json.loads(watchword("check", "in.yaml", "-o", "sarif").stdout)["runs"][0]["results"]
    assert "[click] (0){{1}}" in result["message"]["text"]


def markdown_diff(watchword, *policies):
    rest = m.namespace("shop", "enforce"), *SHOP[1:]
    write("old/all.yaml", *rest)
    write("new/all.yaml", *rest, *policies)
    return watchword("diff", "-f", "old", "--to", "new", "-o", "markdown")


def allowing_web(name, port=80):
    return m.ingress("Allow", m.account("shop/web"), name=name, ports=[{"port": port}])


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        *((text, text) for text in ("a|b", "`x` | ``", "<img src=x>", "[a](http://b) @team", "**b** \\")),
        ("a\\|b", "a\\ |b"),
        ("x\n# No connection changes", "x\\n# No connection changes"),
    ],
)
def test_a_users_text_stays_text_in_markdown(watchword, text, shown):
    write(f"new/{text.replace('/', '')}.yaml", "")
    result = markdown_diff(watchword, m.identity_policy("shop/db", ingress=[allowing_web(text)]))
    tokens = MarkdownIt("commonmark").enable("table").parse(result.stdout)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline", "strong_open", "strong_close"}
    spans = [child.content for child in inline if child.type == "code_inline"]
    assert (result.exit_code, spans[0].endswith("as after a failed export"), spans[-1]) == (1, True, shown)


def test_markdown_says_no_changes_only_if_nothing_was_left_out(watchword):
    assert markdown_diff(watchword).stdout == "### Connection changes\n\nNo connection changes.\n"
    write("new/kustomization.yaml", "resources: []")
    page = markdown_diff(watchword).stdout
    assert ("No connection changes." in page, "kubectl kustomize ./new" in page) == (False, True)


def test_a_long_diff_fits_in_a_comment_and_says_what_it_cuts(watchword):
    policies = (
        m.identity_policy(f"shop/{'p' * 200}{port}", ingress=[allowing_web("web", port)]) for port in range(1, 300)
    )
    page = markdown_diff(watchword, *policies).stdout
    shown = page.count("| `opens` |")
    assert (len(page) < 65_536, f"no room for {299 - shown} more rows" in page) == (True, True)
