"""The issuer as a process with the chart's permissions, beside a real API server. The tests play an agent."""

import base64
import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from ipaddress import ip_address, ip_network
from pathlib import Path

import pytest
import trio
import yaml
from cryptography import x509

from identity.authority import generate_key
from identity.keyring import Keyring
from identity.signer import signing_request
from identity.spiffe import SpiffeID
from identity.svid import CertificateError
from policy.claims import MAX_CLAIMED
from policy.cluster import Cluster as PolicyCluster
from policy.steps import Step
from tests import manifests as m
from tests.cluster.harness.cluster import CONTROL_PLANE, Cluster
from tests.cluster.harness.cpu_limit import cpu_limit
from tests.cluster.harness.link import Link, until
from tests.cluster.harness.tools import require_cluster
from tests.cluster.mesh import RELEASE, SLOW, pod
from tests.identity.intermediate import company_ca
from tests.lab.site import eventually
from tests.watchword.agent.recording.flows import START, flow
from tests.watchword.issuer.recording.flows import DENY, NOW, egress, ingress
from watchword.agent.recording.destinations import ReportChangedError, ReportForbiddenError, ReportRejectedError
from watchword.agent.recording.kubernetes import KubernetesDestination
from watchword.agent.signer import KubernetesSigner
from watchword.kube.api import Api, ApiError
from watchword.kube.node_objects import write_claim
from watchword.kube.resources import CLUSTER_VIEW, CONTROLLERS, DEFINITIONS, FLOW_REPORTS, POD_POOLS
from watchword.observability.flow_record import FlowBatch, FlowReport, RecordedAnswer
from watchword.sources.kubernetes import KubernetesSource
from watchword.sources.listing import Listing


@pytest.fixture(scope="module")
def kubernetes():
    require_cluster()
    with Cluster(nodes=()) as kubernetes:
        kubernetes.helm("install", *RELEASE, "--create-namespace", "--set=unenrolledRuntimeClasses={kata}")
        _, agent = pod("watchword/watchword-agent", "a")
        kubernetes.apply(m.document("v1", "Node", "a"), agent)
        yield kubernetes


class Issuer:
    """Or another program that the chart runs under the ServiceAccount of its name."""

    def __init__(self, kubernetes, folder, program="issuer", token_arguments=()):
        self._kubernetes, self._folder = kubernetes, folder
        self._program, self._account = program, (f"watchword-{program}", *token_arguments)
        folder.mkdir()

    @contextmanager
    def running(self, *arguments, prefix=()):
        config = yaml.safe_load((self._kubernetes.directory / "pki/admin.conf").read_text())
        token = self._kubernetes.kubectl("create", "token", "-n", "watchword", *self._account).stdout
        config["users"][0]["user"] = {"token": token.strip()}
        (self._folder / "kubeconfig").write_text(json.dumps(config))
        command = [
            *("nsenter", f"--net={self._kubernetes.namespace(CONTROL_PLANE).path}", *prefix),
            *(sys.executable, "-m", "watchword", self._program, *arguments),
            *("--kubeconfig", self._folder / "kubeconfig", "--health-dir", self._folder),
        ]
        environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        with (self._folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, env=environment) as process:
            try:
                yield self
            finally:
                process.terminate()

    def is_ready(self):
        return (self._folder / "ready").exists()

    def logs(self, event):
        lines = map(json.loads, (self._folder / "log").read_text().split("\n")[:-1])
        return [line for line in lines if line["event"] == event]


@pytest.fixture
async def signer(kubernetes, tmp_path, nursery):
    """That of the agent on node a."""
    link = Link(kubernetes, tmp_path)
    await link.start(nursery)
    binding = "--bound-object-kind=Pod", "--bound-object-name=watchword-agent"
    link.use_token(kubernetes.kubectl("create", "token", "-n", "watchword", "watchword-agent", *binding).stdout)
    signer = KubernetesSigner(Api(str(link.kubeconfig)), "watchword", "cluster.local")
    nursery.start_soon(signer.follow_bundle)
    return signer


def has_certificate(keyring, identity):
    try:
        return bool(keyring.credentials(identity))
    except CertificateError:
        return False


async def test_on_a_tenth_of_a_core_one_leader_answers_each_identity_once(kubernetes, signer, tmp_path, nursery):
    # Enough that the last ones wait for longer than an agent waits for one answer.
    names = [f"w{number}" for number in range(110)]
    kubernetes.apply(m.namespace("busy", "enforce"), *(each for name in names for each in pod(f"busy/{name}", "a")))
    identities = {SpiffeID.of_service_account("cluster.local", "busy", name) for name in names}
    issuers = [Issuer(kubernetes, tmp_path / name) for name in ("one", "two")]
    keyring, earlier = Keyring(signer), len(kubernetes.get("certificatesigningrequests")["items"])
    with ExitStack() as stack:
        for issuer in issuers:
            stack.enter_context(issuer.running(prefix=stack.enter_context(cpu_limit(0.1))))
        await until(lambda: signer.bundle.roots, SLOW)
        nursery.start_soon(keyring.keep_fresh)
        await keyring.hold(identities)
        await until(lambda: all(has_certificate(keyring, each) for each in identities), SLOW)
        assert sum(len(issuer.logs("leading")) for issuer in issuers) == 1
    assert len(kubernetes.get("certificatesigningrequests")["items"]) - earlier == len(identities)


def arguments_of(kubernetes, program):
    """Those that the chart gives it."""
    deployment = kubernetes.get("deployment", "-n", "watchword", f"watchword-{program}")
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    return container["args"][1:]


@pytest.fixture
def issuer(kubernetes, tmp_path):
    with Issuer(kubernetes, tmp_path / "issuer").running(*arguments_of(kubernetes, "issuer")) as issuer:
        eventually(lambda: issuer.is_ready() and issuer.logs("leading"), SLOW)
        yield issuer


def watchword(kubernetes, *arguments):
    return kubernetes.on(CONTROL_PLANE, sys.executable, "-m", "watchword", *arguments, check=False)


def condition(kubernetes, kind, *policy):
    conditions = kubernetes.get(*policy).get("status", {}).get("conditions", ())
    return next(((each["status"], each["reason"]) for each in conditions if each["type"] == kind), None)


async def test_a_pod_of_an_unenrolled_runtime_class_gets_no_certificate(kubernetes, issuer, signer):
    async def sign(name):
        identity = SpiffeID.of_service_account("cluster.local", "sandboxes", name)
        with trio.fail_after(SLOW):
            return await signer.sign(identity, signing_request(identity, generate_key()))

    kubernetes.apply(m.namespace("sandboxes", "enforce"))
    for name in ("kata", "crun"):
        account, sandbox = pod(f"sandboxes/{name}", "a")
        sandbox["spec"]["runtimeClassName"] = name
        kubernetes.apply(m.document("node.k8s.io/v1", "RuntimeClass", name, handler=name), account, sandbox)
    await until(lambda: signer.bundle.roots)
    assert await sign("crun")
    with pytest.raises(CertificateError, match="no live enrolled pod"):
        await sign("kata")


async def test_commands_learn_the_unenrolled_runtime_classes_from_the_cluster(kubernetes, tmp_path, nursery):
    link = Link(kubernetes, tmp_path)
    await link.start(nursery)
    listing = await trio.to_thread.run_sync(Listing, Api(str(link.kubeconfig)))
    assert listing.installation("watchword").unenrolled_runtime_classes == ("kata",)


async def api_as(kubernetes, folder, nursery, *token_arguments):
    link = Link(kubernetes, folder)
    await link.start(nursery)
    link.use_token(kubernetes.kubectl("create", "token", "-n", "watchword", *token_arguments).stdout)
    return Api(str(link.kubeconfig))


async def test_an_agent_writes_only_its_own_claim_and_learns_of_claims_and_pools(kubernetes, tmp_path, nursery):
    binding = "--bound-object-kind=Pod", "--bound-object-name=watchword-agent"
    api = await api_as(kubernetes, tmp_path, nursery, "watchword-agent", *binding)
    tunnel, pool = ip_address("192.168.7.0"), ip_network("192.168.0.0/16")
    view, source = PolicyCluster(node_networks=[pool]), KubernetesSource(api, with_pod_pools=True)
    nursery.start_soon(source.run, view.apply_all)
    await write_claim(api, "a", [tunnel])
    await until(lambda: view.endpoint(tunnel).claimed_by == "a")
    [owner] = kubernetes.get("addressclaim", "a")["metadata"]["ownerReferences"]
    assert owner["uid"] == kubernetes.get("node", "a")["metadata"]["uid"]
    with pytest.raises(ApiError, match="only the AddressClaim of the node"):
        await write_claim(api, "b", [tunnel])
    with pytest.raises(ApiError, match=f"at most {MAX_CLAIMED}"):
        await write_claim(api, "a", [tunnel + number for number in range(MAX_CLAIMED + 1)])
    await write_claim(api, "a", [])
    await until(lambda: view.endpoint(tunnel).claimed_by is None)

    # The CNI's CRD may come later than the agent.
    calico = POD_POOLS[0]
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": calico.group, "scope": "Cluster", "names": {"kind": calico.kind, "plural": calico.plural}}
    spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    kubernetes.apply(m.document(DEFINITIONS.api_version, DEFINITIONS.kind, f"ippools.{calico.group}", spec=spec))
    kubernetes.kubectl("wait", "--for=condition=Established", "crd", "--all")
    kubernetes.apply(m.document(calico.api_version, calico.kind, "default", spec={"cidr": str(pool)}))
    await until(lambda: view.endpoint(tunnel).unowned and not source.stale_kinds)
    kubernetes.kubectl("delete", "crd", f"ippools.{calico.group}")


async def test_an_agent_writes_its_flow_report_and_tells_why_it_cannot(kubernetes, tmp_path, nursery, monkeypatch):
    binding = "--bound-object-kind=Pod", "--bound-object-name=watchword-agent"
    destination = KubernetesDestination(await api_as(kubernetes, tmp_path, nursery, "watchword-agent", *binding), "a")
    answer = RecordedAnswer("deny", Step.IDENTITY, "IdentityPolicy", "shop/p", 'a"\n\x7f\U0001f600')
    report = FlowReport([FlowBatch(sequence=7, since=START, until=START, flows=[flow(answer=answer)])])
    assert await destination.read() == (None, 0)
    await destination.write(report)
    assert await destination.read() == (report, 0)
    [owner] = kubernetes.get("flowreport", "a")["metadata"]["ownerReferences"]
    assert owner["uid"] == kubernetes.get("node", "a")["metadata"]["uid"]

    kubernetes.kubectl("patch", "flowreport/a", "--subresource=status", "--type=merge", '-p={"status":{"recorded":7}}')
    with pytest.raises(ReportChangedError):
        await destination.write(FlowReport())
    assert await destination.read() == (report, 7)
    with pytest.raises(ReportRejectedError):
        await destination.write(FlowReport([FlowBatch(sequence=0, since=START, until=START)]))
    await destination.write(FlowReport())
    assert await destination.read() == (FlowReport(), 7)
    kubernetes.kubectl("delete", "flowreport/a")

    (tmp_path / "other").mkdir()
    without_role = await api_as(kubernetes, tmp_path / "other", nursery, "watchword-issuer")
    with pytest.raises(ReportForbiddenError, match="permission is lacking"):
        await KubernetesDestination(without_role, "a").read()

    unserved = FLOW_REPORTS._replace(api_version="watchword.dev/v0")
    monkeypatch.setattr("watchword.agent.recording.kubernetes.FLOW_REPORTS", unserved)
    assert await destination.read() == (None, 0)
    with pytest.raises(ReportForbiddenError, match="has no CRD flowreports"):
        await destination.write(report)


async def test_a_node_gets_only_its_own_pods_flows_recorded(kubernetes, tmp_path, nursery):
    def find(*arguments):
        return kubernetes.kubectl("get", *arguments, "--no-headers").stdout

    async def wait_for(text, *arguments):
        await trio.to_thread.run_sync(eventually, lambda: text in find(*arguments), SLOW)

    async def report(node, *flows):
        destination = KubernetesDestination(api, node)
        await destination.read()
        await destination.write(FlowReport([FlowBatch(sequence=7, since=NOW, until=NOW, flows=list(flows))]))

    kubernetes.apply(m.namespace("shop"), *pod("shop/db", "a"), *pod("shop/web", "b"))
    binding = "--bound-object-kind=Pod", "--bound-object-name=watchword-agent"
    api = await api_as(kubernetes, tmp_path, nursery, "watchword-agent", *binding)
    own, forged = ingress("shop/web", "shop/db", 5432, DENY, count=3), egress("shop/web", "shop/db", count=5)
    with Issuer(kubernetes, tmp_path / "recorder").running("--flow-record-interval=1s"):
        with pytest.raises(ReportRejectedError, match="only the FlowReport of the node"):
            await report("b", forged)
        with pytest.raises(ReportRejectedError, match="at most 2000"):
            await report("a", *[own] * 2001)
        await report("a", own, forged)
        await wait_for("7", "flowreport", "a", "-o", "custom-columns=:status.recorded")
        await wait_for("shop/web to shop/db 5432/TCP denied by IdentityPolicy shop/strict", "events", "-n", "shop")
    assert find("flowreport", "a").split()[2:4] == ["7", "7"]
    assert [row.split()[1:6] for row in find("flowrecords", "-n", "shop").splitlines()] == [["db", "1", "0", "3", "0"]]
    assert "denied by IdentityPolicy" in kubernetes.kubectl("describe", "pod", "-n", "shop", "db").stdout
    coverage = kubernetes.get("namespacereport", "-n", "shop", "watchword")["spec"]["coverage"]
    assert (coverage["leftOut"], coverage["refused"], coverage["retentionDays"]) == (5, 5, 30)


async def test_a_role_that_predates_claims_and_pools_still_serves(kubernetes, tmp_path, nursery):
    plurals = [each.plural for each in (*CLUSTER_VIEW, *CONTROLLERS, DEFINITIONS) if not each.dispensable]
    rules = [{"apiGroups": ["*"], "resources": plurals, "verbs": ["list", "watch"]}]
    role = m.document("rbac.authorization.k8s.io/v1", "ClusterRole", "older", rules=rules)
    kubernetes.apply(role, m.document("v1", "ServiceAccount", "watchword/older"))
    kubernetes.kubectl(
        "create", "clusterrolebinding", "older", "--clusterrole=older", "--serviceaccount=watchword:older"
    )
    api = await api_as(kubernetes, tmp_path, nursery, "older")
    events, source = [], KubernetesSource(api, with_pod_pools=True)
    nursery.start_soon(source.run, events.extend)
    await until(lambda: events and not source.stale_kinds)
    listing = await trio.to_thread.run_sync(Listing, api)
    assert [finding.file for finding in listing.unlisted] == ["addressclaims", "replicationcontrollers"]


def test_an_admin_policy_may_allow_domain_names_and_fails_closed_if_it_denies_them(kubernetes, issuer):
    def accepted():
        return condition(kubernetes, "watchword.dev/Accepted", "adminnetworkpolicy", "names")

    def apply(action):
        kubernetes.apply(m.admin_policy("names", egress=[m.egress(action, {"domainNames": ["example.org"]})]))

    definition = m.shared("crds") / "policy.networking.k8s.io_adminnetworkpolicies.yaml"
    kubernetes.kubectl("apply", "--server-side", "-f", definition)
    kubernetes.kubectl("wait", "--for=condition=Established", "crd", "--all")
    apply("Deny")
    assert eventually(accepted) == ("False", "FailedClosed")
    apply("Allow")
    eventually(lambda: accepted() == ("True", "Valid"))


def test_a_leader_says_so_while_it_cannot_follow_the_cluster_or_the_ca(kubernetes, tmp_path):
    def references():
        return condition(kubernetes, "ReferencesResolved", "identitypolicy", "-n", "default", "named")

    def complaint():
        return watchword(kubernetes, "ca", "status").stderr

    def withhold(role, resource):
        rules = [each for each in role["rules"] if resource not in each["resources"]]
        patch = json.dumps({"rules": rules})
        kubernetes.kubectl("patch", role["kind"], "-n", "watchword", "watchword-issuer", "-p", patch)

    service = {"service": {"namespace": "default", "name": "kubernetes"}}
    kubernetes.apply(m.identity_policy("default/named", egress=[m.egress("Allow", service)]))
    cluster_role, role = (
        kubernetes.get(kind, "-n", "watchword", "watchword-issuer") for kind in ("clusterrole", "role")
    )

    withhold(cluster_role, "services")
    with Issuer(kubernetes, tmp_path / "issuer").running() as issuer:
        eventually(lambda: issuer.logs("watch interrupted") and issuer.is_ready(), SLOW)
        withhold(role, "secrets")
        eventually(lambda: references() == ("Unknown", "Stale"), SLOW)
        assert ["Service"] in [line["kinds"] for line in issuer.logs("watches held up")]
        eventually(lambda: not issuer.is_ready())
        eventually(lambda: "cannot follow changes to the CA" in complaint(), SLOW)
        withhold(role, None)
        eventually(lambda: "watches of Service are held up" in complaint())
        withhold(cluster_role, None)
        eventually(lambda: references() == ("True", "Found") and issuer.is_ready(), SLOW)
        eventually(lambda: complaint() == "")


def test_a_ca_that_peers_would_refuse_is_reported_and_never_published(kubernetes, issuer):
    def roots():
        return kubernetes.get("configmap", "-n", "watchword", "watchword-trust-bundle")["data"]["ca.crt"]

    def put_ca(path_length):
        parts = company_ca(root=[x509.BasicConstraints(True, path_length)])
        data = dict(
            zip(("tls.crt", "tls.key", "ca.crt"), (base64.b64encode(each).decode() for each in parts), strict=True)
        )
        kubernetes.kubectl("patch", "secret", "-n", "watchword", "watchword-ca", "-p", json.dumps({"data": data}))
        return parts[2].decode()

    eventually(lambda: watchword(kubernetes, "ca", "status").returncode == 0)
    before = roots()
    put_ca(0)
    eventually(lambda: "path length" in watchword(kubernetes, "ca", "status").stderr)
    assert roots() == before
    good_root = put_ca(1)
    eventually(lambda: good_root in roots())


def test_the_manuals_kubectl_uninstall_leaves_no_admission_policy_and_keeps_the_crds(kubernetes):
    """It removes the module's installation, so it comes last."""

    def left(kinds):
        return kubernetes.get(kinds, "-l", "app.kubernetes.io/name=watchword")["items"]

    root, admission = Path(__file__).parents[2], "validatingadmissionpolicies,validatingadmissionpolicybindings"
    assert left(admission)
    section = (root / "docs/install.md").read_text().partition("\n## Uninstall\n")[2].partition("\n## ")[0]
    for line in section.splitlines():
        if line.startswith("kubectl delete"):
            arguments = line.replace("watchword.yaml", "-").split()[1:]
            kubernetes.kubectl(*arguments, "--wait=false", stdin=(root / "deploy/watchword.yaml").read_text())
    assert not left(admission)
    kept = {each["spec"]["names"]["kind"] for each in left("crds") if "deletionTimestamp" not in each["metadata"]}
    assert kept >= {"IdentityPolicy", "ClusterIdentityPolicy", "TrustDomain", "FlowRecord"}
    assert not kept & {"FlowReport", "NamespaceReport"}
