"""An installation through faults."""

import base64
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding

from identity.authority import generate_key
from identity.svid import leaf_identity
from proxy.capture.marks import Mark
from tests import manifests as m
from tests.cluster.mesh import SLOW, pod
from tests.cluster.operation.steps import allow, bearing, pair, succeeds_again, traffic
from tests.lab.site import SILENCE, eventually, leaked, read, talks


def test_a_new_pods_first_connect_waits_for_a_late_event_and_a_denied_one_never_passes(mesh):
    mesh.start("p5", "enforce", *pod("p5/server", "b"), allow("p5", "welcome"))
    listener, address = mesh.listen("p5/server", 8080), mesh.address("p5/server")
    hold_up = (
        "table ip late { chain in { type filter hook input priority 0; ip saddr 10.99.0.1 tcp sport 6443 drop; }; }"
    )
    mesh.kubernetes.on("b", "nft", "-f", "-", stdin=hold_up)
    try:
        once = "echo $HOSTNAME a secret | nc {} 8080; sleep 600".format
        tap = mesh.tap("b")
        mesh.start("p5", "enforce", *pod("p5/welcome", "a", once(address)), *pod("p5/stranger", "a", once(address)))
        listener.settimeout(10)
        with pytest.raises(TimeoutError):
            listener.accept()
    finally:
        mesh.kubernetes.on("b", "nft", "delete", "table", "ip", "late")
    listener.settimeout(SLOW)
    assert read(mesh.accept("p5/server", 8080), 16) == b"welcome a secret"
    eventually(
        lambda: [x for x in mesh.logs("connection", verdict="deny") if x["source"]["pod"] == "p5/stranger"], SLOW
    )
    listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        listener.accept()
    assert not leaked(tap)
    assert mesh.restarts("p5") == 0


def test_probes_tell_the_truth_under_default_deny_and_with_no_agent(mesh):
    probe = {"tcpSocket": {"port": 8080}, "periodSeconds": 1, "failureThreshold": 1}
    only_mtls = m.cluster_identity_policy(
        "p9", subject={"namespaces": ["p9"]}, ingress=[m.ingress("Deny", {"group": "Plaintext"})]
    )
    mesh.start("p9", "enforce", *pod("p9/server", "b", readinessProbe=probe), only_mtls)

    def follows_the_port():
        with mesh.listen("p9/server", 8080):
            eventually(lambda: mesh.pods("p9")[0]["status"]["containerStatuses"][0]["ready"])
            assert mesh.dial("a", "p9/server", 8080) == "refused"
        return eventually(lambda: not mesh.pods("p9")[0]["status"]["containerStatuses"][0]["ready"])

    assert follows_the_port()
    with mesh.agent_frozen("b"):
        assert follows_the_port()


def test_no_detour_reaches_a_denied_pod(mesh):
    service = m.service(
        "p10/web", {"app": "server"}, [{"port": 80, "targetPort": 8080, "nodePort": 30010}], type="NodePort"
    )
    udp_too = allow("p10", "friend", allowPlaintext=True)
    ports = [{"containerPort": 8080, "hostPort": 9010}]
    client, server = pair(mesh, "p10", "enforce", *pod("p10/friend", "a"), service, udp_too, ports=ports)
    listener, tap = mesh.listen(server, 8080), mesh.tap("b")
    detours = [(mesh.address("a"), 30010), (mesh.address("b"), 30010), (mesh.address("b"), 9010)]
    detours += [(mesh.cluster_ip("p10/web"), 80), (mesh.address(server), 8080)]
    eventually(lambda: mesh.dial("p10/friend", "b", 30010, 1) == "connected", SLOW)
    mesh.accept(server, 8080)
    for address, port in detours:
        assert mesh.dial("p10/friend", str(address), port) == "connected"
        mesh.accept(server, 8080)
        assert mesh.dial(client, str(address), port) == "refused"

    def with_mark(source, mark, address, port):
        with mesh.socket(source) as sock, suppress(OSError):
            sock.settimeout(SILENCE)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
            sock.connect((str(address), port))

    # Not even the friend gets in without its proxy.
    attempts = [
        (who, mark, *way) for who in (client, "p10/friend") for mark in (Mark.DIRECT, Mark.PROXY) for way in detours
    ]
    with ThreadPoolExecutor(len(attempts)) as threads:
        list(threads.map(lambda attempt: with_mark(*attempt), attempts))
    listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        listener.accept()

    receiver = mesh.socket(server, kind=socket.SOCK_DGRAM)
    receiver.bind(("", 53))
    for source, message in ((client, b"a secret"), ("p10/friend", b"honest")):
        sender = mesh.socket(source, kind=socket.SOCK_DGRAM)
        sender.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
        sender.bind((str(mesh.address("p10/friend")), 0))
        sender.sendto(message, (str(mesh.address(server)), 53))
    assert receiver.recv(100) == b"honest"
    assert not leaked(tap)


def test_open_connections_survive_enrolment_and_its_end(mesh):
    client, server = pair(mesh, "l10", None)
    old = mesh.connect(client, server)
    mesh.enrol("l10", "audit")
    eventually(lambda: {client, server} <= {line["pod"] for line in mesh.logs("pod enrolled")})
    proxied, tap = mesh.connect(client, server), mesh.tap("b")
    assert talks(*old)
    mesh.enrol("l10", "disabled")
    eventually(lambda: talks(*mesh.connect(client, server, 8081), b"a secret") and leaked(tap))
    assert talks(*proxied, b"a secret")
    assert talks(*old)
    assert not leaked(tap)


def test_a_policys_status_says_what_is_wrong_with_it(mesh):
    def conditions(name):
        found = mesh.kubernetes.get("identitypolicy", "-n", "status", name).get("status", {}).get("conditions", ())
        return {each["type"]: (each["status"], each["message"]) for each in found}

    to_dns = [m.egress("Allow", {"service": {"namespace": "status", "name": "dns"}})]
    policy = m.identity_policy("status/p", subject={"serviceAccounts": ["db"]}, egress=to_dns)
    mesh.kubernetes.apply(m.namespace("status"), policy)
    missing = ("False", "there is no Service status/dns. there is no ServiceAccount status/db")
    assert eventually(lambda: conditions("p")) == {"Accepted": ("True", ""), "ReferencesResolved": missing}
    mesh.kubernetes.apply(
        m.document("v1", "ServiceAccount", "status/db"), m.service("status/dns", None, [{"port": 53}])
    )
    eventually(lambda: conditions("p")["ReferencesResolved"] == ("True", ""))


def test_an_agent_reports_only_for_its_own_node(mesh):
    create = ("create", "token", "-n", "watchword", "watchword-agent")
    bound = mesh.kubectl(*create, "--bound-object-kind=Pod", f"--bound-object-name={mesh.own_pod('a', 'agent')}").stdout

    def refusal(token, name):
        lease = m.document("coordination.k8s.io/v1", "Lease", f"watchword/{name}", spec={"leaseTransitions": 1})
        apply = ("apply", "--server-side", "--validate=false", "--dry-run=server", "-f", "-")
        return mesh.kubectl(*bearing(mesh, token), *apply, stdin=json.dumps(lease), check=False).stderr

    eventually(lambda: "only the Lease of the node" in refusal(bound, "watchword-agent-b"))
    for name in ("watchword-issuer", "watchword-agent-new"):
        assert "only the Lease of the node" in refusal(bound, name)
    assert "only the Lease of the node" in refusal(mesh.kubectl(*create).stdout, "watchword-agent-a")
    assert refusal(bound, "watchword-agent-a") == ""
    [owner] = mesh.kubernetes.get("lease", "-n", "watchword", "watchword-agent-a")["metadata"]["ownerReferences"]
    assert owner["uid"] == mesh.kubernetes.get("node", "a")["metadata"]["uid"]


def test_a_bad_policy_that_gets_past_admission_fails_closed_and_says_why(mesh):
    client, server = pair(mesh, "bad", "enforce", allow("bad", "client"))
    eventually(lambda: mesh.is_open(client, server, 8080))
    mesh.kubectl("delete", "validatingadmissionpolicybindings", "--all")

    def accepted():
        conditions = mesh.kubernetes.get("identitypolicy", "-n", "bad", "allow").get("status", {}).get("conditions", ())
        return next(
            ((c["status"], c["reason"], c["message"]) for c in conditions if c["type"] == "Accepted"), ("",) * 3
        )

    def force(policy):
        eventually(lambda: mesh.kubectl("apply", "-f", "-", stdin=json.dumps(policy), check=False).returncode == 0)

    force(m.identity_policy("bad/allow", subject={"serviceAcounts": ["nobody"]}))
    eventually(lambda: accepted()[:2] == ("False", "Unreadable"))
    assert mesh.is_open(client, server, 8080)
    force(allow("bad", "client", prots=[{"port": 1}]))
    eventually(lambda: accepted()[:2] == ("False", "FailedClosed"))
    assert "spec.ingress[0].prots: unknown field; write ports" in accepted()[2]
    eventually(lambda: mesh.is_refused(client, server))


def test_the_issuer_signs_only_for_the_agent_of_a_node_that_runs_the_identity(mesh):
    pair(mesh, "csr", "enforce")
    mesh.start("csr-plain", None, *pod("csr-plain/client", "a"))
    # As a stolen node could claim.
    [_, mirror] = pod("csr/mirror", "a")
    mirror["metadata"] |= {"annotations": {"kubernetes.io/config.mirror": "hash"}, "finalizers": ["test.example/keep"]}
    mesh.kubernetes.apply(mirror | {"spec": mirror["spec"] | {"serviceAccountName": ""}})
    create = ("create", "token", "-n", "watchword", "watchword-agent")
    agent = mesh.kubectl(*create, "--bound-object-kind=Pod", f"--bound-object-name={mesh.own_pod('a', 'agent')}").stdout
    unbound = mesh.kubectl(*create).stdout
    own = x509.UniformResourceIdentifier("spiffe://cluster.local/ns/csr/sa/client")

    def ask(*names, token=agent, ca=False, subject="", usages=("digital signature",)):
        builder = x509.CertificateSigningRequestBuilder(x509.Name.from_rfc4514_string(subject))
        builder = builder.add_extension(x509.SubjectAlternativeName(names), True)
        builder = builder.add_extension(x509.BasicConstraints(True, None), True) if ca else builder
        request = base64.b64encode(builder.sign(generate_key(), hashes.SHA256()).public_bytes(Encoding.PEM)).decode()
        spec = {"signerName": "watchword.dev/workload", "request": request, "usages": usages}
        body = {"apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest", "spec": spec}
        who = bearing(mesh, token) if token else ()
        stdin = json.dumps(body | {"metadata": {"generateName": "test-"}})
        name = mesh.kubectl(*who, "create", "--validate=false", "-o", "name", "-f", "-", stdin=stdin).stdout.strip()

        def answer():
            status = mesh.kubernetes.get(name).get("status", {})
            denials = [each["message"] for each in status.get("conditions", ()) if each["type"] == "Denied"]
            return status.get("certificate") or "".join(denials)

        return eventually(answer)

    leaf = x509.load_pem_x509_certificate(base64.b64decode(ask(own)))
    assert str(leaf_identity(leaf)) == own.value
    for path in ("csr/sa/server", "csr/sa/default", "csr-plain/sa/client", "watchword/sa/watchword-agent"):
        assert "no live enrolled pod on node a" in ask(
            x509.UniformResourceIdentifier(f"spiffe://cluster.local/ns/{path}")
        )
    assert "no live enrolled pod" in ask(x509.UniformResourceIdentifier("spiffe://cluster.local/ns/csr/sa/_static"))
    assert "not a ServiceAccount of" in ask(x509.UniformResourceIdentifier("spiffe://other.example/ns/csr/sa/client"))
    assert "may ask, and this is from admin" in ask(own, token=None)
    assert "names no node" in ask(own, token=unbound)
    assert "a CA certificate" in ask(own, ca=True)
    assert "a CA certificate" in ask(own, usages=("cert sign",))
    assert "one SPIFFE ID" in ask(own, x509.DNSName("kubernetes.default"))
    assert "one SPIFFE ID" in ask(own, subject="CN=admin")


def test_a_deeply_nested_object_stops_no_one(mesh):
    entry = {"manager": "m", "operation": "Update", "apiVersion": "v1", "fieldsType": "FieldsV1", "fieldsV1": "DEEP"}
    account = m.document("v1", "ServiceAccount", "deep/odd")
    account["metadata"]["managedFields"] = [entry]
    mesh.kubernetes.apply(m.namespace("deep", "audit"))
    text = json.dumps(account).replace('"DEEP"', '{"f:a":' * 2000 + "{}" + "}" * 2000)
    stored = mesh.kubectl("create", "--raw", "/api/v1/namespaces/deep/serviceaccounts", "-f", "-", stdin=text).stdout
    assert stored.count('"f:a"') == 2000
    assert mesh.works(*pair(mesh, "deep", "audit"))
    assert mesh.restarts("watchword") == 0


def test_the_plugin_comes_back_when_the_primary_cni_rewrites_its_configuration(mesh):
    [path] = mesh.kubernetes.on("a", "sh", "-c", "ls /etc/cni/net.d/*").stdout.split()
    chained = json.loads(mesh.kubernetes.on("a", "cat", path).stdout)
    assert chained["plugins"][-1]["type"] == "watchword-cni"
    mesh.kubernetes.on("a", "tee", path, stdin=json.dumps(chained | {"plugins": chained["plugins"][:-1]}))
    eventually(lambda: json.loads(mesh.kubernetes.on("a", "cat", path).stdout) == chained)


def test_a_node_that_has_lost_every_rule_recovers_in_place_and_starts_no_pod_meanwhile(mesh):
    client, server = pair(mesh, "l1", "audit")
    tap = mesh.tap("a")
    # The relays get their grants first. No call is under way at the flush, since a flushed pod's open connections leak.
    with traffic(mesh, client, server) as there, traffic(mesh, server, client) as back:
        assert succeeds_again(there)
        assert succeeds_again(back)
    mesh.signal("b", "agent", "STOP")
    mesh.in_pod(server, "sh", "-c", "nft flush ruleset; ip rule delete priority 57")
    mesh.kubernetes.on("b", "sh", "-c", "nft delete table inet watchword; rm /run/watchword/attachments.json")
    with traffic(mesh, client, server, patience=1) as there, traffic(mesh, server, client, patience=1) as back:
        mesh.kubernetes.apply(*pod("l1/newcomer", "b"))
        eventually(lambda: all(sum(each is not True for each in outcomes) >= 3 for outcomes in (there, back)))
        assert mesh.kubernetes.get("pod", "-n", "l1", "newcomer")["status"]["phase"] == "Pending"
        mesh.signal("b", "agent", "KILL")
        assert succeeds_again(there)
        assert succeeds_again(back)
    assert not leaked(tap)
    mesh.wait_for_pods("l1")
    assert mesh.works(client, "l1/newcomer")
    assert mesh.restarts("l1") == 0
