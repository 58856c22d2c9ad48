"""Folders as repositories have them: with kustomizations, charts, and files that are no manifests."""

import json
import shlex
from pathlib import Path

import pytest
import yaml

from tests import manifests as m
from tests.watchword.review.repository import CLOSED, SHOP, left_out, write
from watchword.sources.files import BadFilesError, Manifests
from watchword.sources.reload import FileSource

ASK = ("shop/deploy/web", "shop/deploy/db", 5432)
POLICY = yaml.safe_dump(CLOSED)
NEIGHBOURS = {
    "values.yaml": "kind: Deployment\nreplicaCount: 2\ningress: {enabled: true}\n",
    "panels.json": '{"title": "Orders", "panels": [{"kind": "graph"}]}',
    "patch.yaml": "- {op: replace, path: /spec/replicas, value: 3}\n",
    "compose.yml": "services: {db: {image: postgres}}\n",
}


@pytest.mark.parametrize("name", ["kustomization.yaml", "kustomization.yml", "Kustomization"])
def test_a_diff_of_kustomize_folders_is_qualified(watchword, name):
    for side in ("main", "branch"):
        write(f"{side}/all.yaml", *SHOP, CLOSED)
    arguments = ("diff", "-f", "main", "--to", "branch")
    assert watchword(*arguments, "--strict").output == "No connection changes.\n"
    write(f"branch/{name}", "resources: []")
    result = watchword(*arguments)
    assert (result.exit_code, result.stderr.endswith(": kubectl kustomize ./branch\n")) == (0, True)
    assert "No connection changes." not in result.stdout
    assert left_out(json.loads(watchword(*arguments, "-o", "json").stdout)) == [f"branch/{name}"]
    assert watchword(*arguments, "--strict", "--exclude", name).exit_code == 0


@pytest.mark.parametrize(
    ("marker", "tool"), [("kustomization.yaml", "kubectl kustomize"), ("Chart.yaml", "helm template")]
)
@pytest.mark.parametrize("folder", ["it's $(here); now", "--post-renderer=x", "example.com/team/repo"])
def test_the_command_to_run_names_the_local_folder_in_one_word(watchword, folder, marker, tool):
    write("all.yaml", *SHOP)
    write(f"{folder}/{marker}", "name: x")
    [warning] = json.loads(watchword("check", ".", "-o", "json").stdout)["leftOut"]
    assert shlex.split(warning["message"].partition("output of: ")[2]) == [*tool.split(), f"./{folder}"]


def test_the_errors_that_an_overlay_causes_come_with_the_advice_to_render_it(watchword):
    write("base/web.yaml", m.controller("shop/web"))
    write("prod/web.yaml", m.controller("shop/web", account="other"))
    write("prod/kustomization.yaml", "resources: [../base]")
    result = watchword("matrix", "-f", ".")
    assert (result.exit_code, "kubectl kustomize ./prod" in result.stderr) == (2, True)


def test_charts_and_templates_are_named_and_the_rest_is_read(watchword):
    write("all.yaml", *SHOP, CLOSED)
    write("chart/Chart.yaml", "apiVersion: v2\nname: shop")
    write("chart/templates/policy.yaml", "kind: NetworkPolicy\nspec: {{ toYaml .Values.policy }}")
    write("more.yaml.j2", "{% if closed %}")
    report = json.loads(watchword("explain", "-f", ".", *ASK, "-o", "json").stdout)
    assert (report["verdict"], left_out(report)) == ("deny", ["more.yaml.j2", "chart/Chart.yaml"])


def test_neighbours_are_named_but_are_no_warning(watchword):
    write("app/all.yaml", *SHOP, CLOSED)
    for name, content in NEIGHBOURS.items():
        write(f"app/{name}", content)
    result = watchword("explain", "--strict", "-f", "app", *ASK)
    assert (result.exit_code, result.stderr.startswith("note: skipped")) == (1, True)
    report = json.loads(watchword("check", "app", "-o", "json").stdout)
    assert (report["files"], report["skippedFiles"]) == (1, sorted(f"app/{name}" for name in NEIGHBOURS))
    assert watchword("check", "app/values.yaml").exit_code == 2


def test_a_folder_of_nothing_but_neighbours_is_an_error(watchword):
    write("app/values.yaml", "replicaCount: 2")
    result = watchword("check", "app")
    assert (result.exit_code, "holds no manifest" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "content",
    [
        POLICY.replace("apiVersion", "apiversion").replace("kind", "Kind"),
        POLICY.replace("kind: NetworkPolicy\n", ""),
        POLICY.replace(": ", ":"),
        POLICY.replace("  ", "\t"),
        "replicaCount: 2\n---\n" + POLICY,
        yaml.safe_dump({"policy": CLOSED}),
        yaml.safe_dump({key: CLOSED[key] for key in ("metadata", "spec")}),
        yaml.safe_dump({"spec": CLOSED["spec"]}),
        yaml.safe_dump({"items": [{"spec": CLOSED["spec"]}]}),
        "ingress:\n- action: Deny\n",
        "apiVersoin: v1\nknd: Namespace\n",
        json.dumps(CLOSED)[:30],
    ],
)
def test_a_manifest_with_a_mistake_is_never_taken_for_a_neighbour(watchword, content):
    write("app/all.yaml", *SHOP)
    write("app/values.yaml", content)
    result = watchword("explain", "-f", "app", *ASK)
    assert (result.exit_code, "app/values.yaml:" in result.stderr) == (2, True)


@pytest.mark.parametrize("content", ["Error from server (Forbidden): no\n", "../shared/policy.yaml", "a: [", ""])
def test_what_may_be_left_of_a_manifest_is_warned_of(watchword, content):
    write("app/all.yaml", *SHOP)
    write("app/policy.yaml", content)
    assert left_out(json.loads(watchword("check", "app", "-o", "json").stdout)) == ["app/policy.yaml"]


@pytest.mark.parametrize(
    ("pattern", "status"),
    [("closed.yaml", 0), ("drafts", 0), ("drafts/", 0), ("app/drafts/*", 0), ("**/*ed.yaml", 0), ("draft", 1), ("", 2)],
)
def test_exclude_matches_the_end_of_a_path(watchword, pattern, status):
    write("app/all.yaml", *SHOP)
    write("app/drafts/closed.yaml", CLOSED)
    assert watchword("explain", "-f", "app", "--exclude", pattern, *ASK).exit_code == status


@pytest.mark.parametrize("name", ["values.yaml", "Chart.yaml"])
def test_what_enforces_policy_skips_no_file(watchword, name):
    write("app/all.yaml", m.pod("shop/db"), CLOSED)
    FileSource(["app"], "default")
    write(f"app/{name}", "replicaCount: 2")
    for read in (lambda: FileSource(["app"], "default"), lambda: Manifests(["app"]).whole_state()):
        with pytest.raises(BadFilesError, match="not a manifest"):
            read()


HEADER, ROW = "from,to,protocol,port,verdict,note\n", "shop/deploy/web,shop/deploy/db,TCP,5432,deny,"
WRONG = ROW.replace("deny", "allow")


@pytest.mark.parametrize(
    ("table", "line"),
    [
        (f'{HEADER}{ROW}"first\n\n# second"\n{WRONG}', 5),
        (f"sep=;\n{HEADER}{ROW}\n{WRONG}".replace(",", ";"), 4),
        (f"sep=|\n{HEADER}{ROW}\n{WRONG}".replace(",", "|"), 4),
        (f"Our policy; as of May,,,\n,,,\n{HEADER}{ROW}\n{WRONG}", 5),
        (f'{HEADER}"# a note, quoted",,\n{ROW}\n{WRONG}', 4),
        (f"{HEADER}{ROW}Zoë's\n{WRONG}", 3),
    ],
)
def test_a_table_is_read_as_spreadsheets_save_it(watchword, table, line):
    write("all.yaml", *SHOP, CLOSED)
    Path("table.csv").write_bytes(table.replace("\n", "\r\n").encode("cp1252"))
    report = json.loads(watchword("verify", "-f", "all.yaml", "--expect", "table.csv", "-o", "json").stdout)
    assert (report["rows"], [mismatch["line"] for mismatch in report["mismatches"]]) == (2, [line])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (f'{HEADER}{ROW}"unclosed\n{WRONG}\n', ":2: error: cannot be split"),
        (f"{WRONG}\n{HEADER}{ROW}", ":1: error: the header"),
    ],
)
def test_no_row_of_a_table_goes_unchecked(watchword, table, message):
    write("all.yaml", *SHOP, CLOSED)
    result = watchword("verify", "-f", "all.yaml", "--expect", "-", stdin=table)
    assert (result.exit_code, message in result.stderr) == (2, True)
