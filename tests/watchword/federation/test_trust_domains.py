"""TrustDomains in files, in the issuer's status and in `status`; and handing ours to a partner."""

import json
from datetime import UTC, datetime, timedelta
from ipaddress import ip_network
from pathlib import Path

import pytest
import yaml

from identity.authority import CertificateAuthority
from identity.bundle_text import read_bundle, to_pem
from policy.objects import Service
from policy.readers.document import read_document
from tests import manifests as m
from tests.federated import BILLING, EXPIRED, PARTNER, ROOT, local_domain, partner
from tests.lab.site import eventually
from tests.watchword.fleet.test_diagnosis import own_pod
from watchword.analysis.placement import manifest_of
from watchword.analysis.snapshot import Snapshot
from watchword.cli.cluster_options import ClusterOptions
from watchword.errors import WatchwordError
from watchword.fleet.diagnosis import diagnose
from watchword.fleet.facts import ClusterFacts, IssuerFacts
from watchword.issuer.ca_status import CaStatus
from watchword.issuer.policy_status import domain_conditions
from watchword.kube.names import AGENT
from watchword.lab.services import complete_services
from watchword.sources.installation import Installation
from watchword.sources.listing import Listing
from watchword.sources.reload import FileSource
from watchword.sources.yaml_text import yaml_text

NOW = datetime.now(UTC)
PODS = [m.pod("shop/web"), m.pod("shop/api")]


def write(name, *documents):
    Path(name).write_text(yaml.dump_all(documents, sort_keys=False))


def line_of(name, text):
    return next(number for number, line in enumerate(Path(name).read_text().split("\n"), 1) if text in line)


@pytest.mark.parametrize(
    "command",
    [
        "check all.yaml",
        "explain -f all.yaml shop/web shop/api 80",
        "verify -f all.yaml --expect expect.tsv",
        "matrix -f all.yaml",
        "diff -f rest.yaml --to all.yaml",
        "lab up --name never-up -f all.yaml",
    ],
)
def test_an_overlap_stops_every_command_at_its_line(watchword, command):
    write("rest.yaml", *PODS)
    write("all.yaml", *PODS, m.node("n", ["192.0.2.9"]), partner("198.51.100.0/24", "192.0.2.0/28"))
    result = watchword(*command.split())
    assert result.exit_code == 2
    assert result.stderr.startswith(
        f"all.yaml:{line_of('all.yaml', '/28')}: error: spec.networks[1]: its networks overlap"
    )
    assert "at 192.0.2.9" in result.stderr


def test_an_overlay_is_refused_for_what_only_the_old_state_has(watchword):
    write("old.yaml", *PODS, m.node("n", ["198.51.100.9"]))
    write("new.yaml", partner())
    assert watchword("check", "new.yaml").exit_code == 0
    assert "spec.networks[0]" in watchword("diff", "-f", "old.yaml", "--overlay", "--to", "new.yaml").stderr


def test_the_local_name_and_networks_are_those_of_the_installation(watchword):
    write("a.yaml", partner())
    assert watchword("check", "a.yaml").exit_code == 0
    shared, place = watchword("check", "--trust-domain", PARTNER, "a.yaml"), f"a.yaml:{line_of('a.yaml', PARTNER)}"
    assert shared.exit_code == 0
    assert shared.stderr.startswith(f"{place}: warning: metadata.name: is the local trust domain's")
    with pytest.raises(WatchwordError, match=f"{place}: error: metadata.name: its name is the local"):
        FileSource(["a.yaml"], "default", Installation(PARTNER, shared_trust_domain=False))
    FileSource(["a.yaml"], "default", Installation())
    with pytest.raises(WatchwordError, match="overlap"):
        FileSource(["a.yaml"], "default", Installation(service_networks=(ip_network("198.51.0.0/16"),)))


def test_only_the_local_domain_may_cover_ambient_pods(watchword):
    write("a.yaml", local_domain())
    assert watchword("check", "a.yaml").exit_code == 0
    refused = watchword("check", "--trust-domain", PARTNER, "a.yaml")
    assert refused.exit_code == 2
    assert (
        f"error: metadata.name: it covers ambient pods, and its name is not the local trust domain's; write {PARTNER}"
        in refused.stderr
    )


@pytest.mark.parametrize(("flags", "errors"), [([], 1), (["--shared-trust-domain"], 0)])
def test_a_cluster_accepts_the_local_name_only_if_its_agents_have_the_flag(watchword, monkeypatch, flags, errors):
    agents = m.controller(f"watchword/{AGENT}", "DaemonSet", host=True)
    agents["spec"]["template"]["spec"]["containers"][0]["args"] = ["agent", *flags]

    class Server:
        async def every(self, resource):
            return [each for each in (agents, local_domain()) if each["kind"] == resource.kind]

    monkeypatch.setattr(ClusterOptions, "listing", lambda _: Listing(Server()))
    monkeypatch.setattr(ClusterOptions, "other_engines_policies", lambda _: [])
    report = json.loads(watchword("check", "-n", "default", "-o", "json").stdout)
    assert ["set sharedTrustDomain" in error["message"] for error in report["errors"]] == [True] * errors
    assert report["warnings"] == []


def test_made_up_addresses_keep_clear_of_a_trust_domain_even_if_they_were_there_first():
    balanced = m.service("shop/api", {"app": "api"}, [{"port": 80}], type="LoadBalancer")
    before = Snapshot([manifest_of(each) for each in (*PODS, balanced)], Installation())
    after = before.with_applied([manifest_of(partner("10.0.0.0/8", "172.16.0.0/12"))])
    federation = after.cluster.federation
    assert federation.refusals == {}
    for snapshot, previous in ((before, []), (after, complete_services(before.manifests, []))):
        [service] = [x for x, _ in complete_services(snapshot.manifests, previous) if isinstance(x, Service)]
        addresses = [*snapshot.cluster.owned_addresses(), *service.addresses]
        assert {each in federation.networks for each in addresses} == {snapshot is before}
    with pytest.raises(WatchwordError, match="leave no room"):
        before.with_applied([manifest_of(partner("0.0.0.0/0"))])


def test_check_warns_of_a_peer_with_no_trust_domain_and_of_expired_roots(watchword):
    def warnings(*documents):
        peers = {"spiffeID": BILLING}, {"trustDomain": PARTNER}, {"trustDomain": "cluster.local"}
        write("a.yaml", m.identity_policy("shop/p", ingress=[m.ingress("Allow", *peers)]), *documents)
        return [
            (x["field"], x["message"])
            for x in json.loads(watchword("check", "a.yaml", "-o", "json").stdout)["warnings"]
        ]

    assert warnings(partner()) == []
    missing = f"there is no TrustDomain {PARTNER} in the manifests; did you mean partners.example?"
    assert warnings(partner(name="partners.example")) == [(f"spec.ingress[0].from[{x}]", missing) for x in (0, 1)]
    [(field, message)] = warnings(partner(roots=(ROOT, EXPIRED)))
    assert (field, message[:24]) == ("spec.bundle", "1 of its 2 roots expired")


@pytest.mark.parametrize(
    ("document", "refusal", "reasons", "found"),
    [
        (partner(), None, "Valid Valid", None),
        (partner(), "it overlaps", "Refused Valid", ("error", "it overlaps")),
        (partner("nowhere"), None, "Unreadable Unreadable", ("error", "spec.networks[0]")),
        (m.trust_domain(PARTNER, "{}", "::/8"), None, "FailedClosed NoRoot", ("error", "no JSON Web Key Set")),
        (m.trust_domain(PARTNER, '{"keys": []}', "::/8"), None, "Warnings NoRoot", ("error", "is empty")),
        (partner(roots=(ROOT, EXPIRED)), None, "Valid Expired", ("warning", "1 of its 2 roots expired")),
        (partner(roots=(EXPIRED,)), None, "Valid Expired", ("error", "every root has expired")),
    ],
)
def test_the_issuers_conditions_and_what_status_makes_of_them(document, refusal, reasons, found):
    conditions = [each._asdict() for each in domain_conditions(read_document(document), refusal, NOW)]
    assert [each["reason"] for each in conditions] == reasons.split()
    findings = diagnose(
        ClusterFacts([], [], [], trust_domains=[document | {"status": {"conditions": conditions}}]), NOW
    )
    assert [(each.level, found[1] in each.cases[0]) for each in findings] == ([(found[0], True)] if found else [])


def test_status_warns_of_a_waiting_rotation_and_of_a_partners_last_root():
    issuer = IssuerFacts([own_pod()], CaStatus("ca", False, partners=(PARTNER,), deadline="then"))
    evidence = ClusterFacts([], [], [], issuer, trust_domains=[partner()])
    waiting, ending = diagnose(evidence, ROOT.not_valid_after_utc - timedelta(days=1))
    assert (waiting.level, waiting.cases, "--continue" in waiting.cure) == (
        "warning",
        (f"{PARTNER}, until then",),
        True,
    )
    assert (ending.level, "the last expires at" in ending.cases[0]) == ("warning", True)


def test_our_bundle_reads_back_in_every_form_with_no_key_and_retired_roots_only_on_request(watchword):
    ours, following, retired = (CertificateAuthority.generate("ours.example") for _ in range(3))
    Path("ca.pem").write_text(f"{ours.to_pem().decode()}{to_pem([following.root])}# retired\n{to_pem([retired.root])}")

    def bundle(*arguments):
        result = watchword("ca", "bundle", "--ca", "ca.pem", *arguments)
        assert (result.exit_code, "PRIVATE" in result.output) == (0, False)
        return result.stdout

    roots = ours.root, following.root
    assert bundle() == to_pem(roots)
    assert read_bundle("ours.example", bundle("-o", "jwks").encode()).roots == roots
    assert read_bundle("ours.example", bundle("--with-retired").encode()).retired == (retired.root,)
    text = bundle("-o", "yaml", "--network", "10.1.0.0/16", "--network", "fd00::/64", "--with-retired")
    found, problems = read_document(document := yaml.safe_load(text))
    assert (problems, found.ref.name, found.bundle.roots, found.bundle.retired) == (
        [],
        "ours.example",
        roots,
        (retired.root,),
    )
    assert (document["spec"]["networks"], "bundle: |" in text, yaml_text([document])) == (
        ["10.1.0.0/16", "fd00::/64"],
        True,
        text,
    )

    def sequence():
        return json.loads(bundle("-o", "json"))["spiffe_sequence"]

    first = sequence()
    assert sequence() == first
    eventually(lambda: Path("ca.pem").write_bytes(following.to_pem()) and sequence() > first)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("bundle --ca missing.pem", "cannot be used as the CA"),
        ("bundle --ca a -o yaml", "go together"),
        ("bundle --ca a --network 10.0.0.0/8", "go together"),
        ("bundle --ca a -o jwks --with-retired", "cannot mark a root as retired"),
        ("bundle --ca a --lab", "not both"),
        ("bundle --lab never-up", "is not up"),
        ("rotate --continue --compromised", "not both"),
    ],
)
def test_bad_input_to_ca(watchword, line, words):
    result = watchword("ca", *line.split())
    assert (result.exit_code, result.stdout, words in result.stderr) == (2, "", True)
