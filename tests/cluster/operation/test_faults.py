"""One installation, through faults. P5 and the like are the scenarios' numbers. The last tests change the cluster."""

import base64
import json
import socket
import ssl
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from identity.authority import CertificateAuthority, generate_key
from identity.spiffe import SpiffeID
from identity.svid import leaf_identity
from proxy.capture.marks import Mark
from tests import manifests as m
from tests.cluster.mesh import RELEASE, SLOW, VALUES, pod
from tests.identity.intermediate import users_intermediate
from tests.lab.site import SILENCE, eventually, leaked, read, talks
from tests.lab.test_certificates import CONNECTED, OPEN
from watchword.issuer.rotation import root_id

CA_KEYS = ("tls.crt", "tls.key", "ca.crt")


@pytest.fixture(scope="module")
def mesh(new_mesh):
    with new_mesh() as mesh:
        mesh.install()
        yield mesh
        assert mesh.logs("not JSON") == mesh.logs("connection failed") == []


def pair(mesh, namespace, enrolment, *more, **server):
    client, server_name = f"{namespace}/client", f"{namespace}/server"
    mesh.start(namespace, enrolment, *pod(client, "a"), *pod(server_name, "b", **server), *more)
    return client, server_name


def allow(namespace, *accounts, **rule):
    peers = [m.account(f"{namespace}/{each}") for each in accounts]
    return m.identity_policy(f"{namespace}/allow", ingress=[m.ingress("Allow", *peers, **rule)])


def bearing(mesh, token):
    server = ("--server=https://10.99.0.1:6443", f"--certificate-authority={mesh.kubernetes.directory}/pki/ca.crt")
    return "--kubeconfig=/dev/null", *server, f"--token={token.strip()}"


@contextmanager
def traffic(mesh, source, destination, port=7000, patience=30):
    """Calls without pause. Yields the list of outcomes so far."""
    listener, target, stop, outcomes = (
        mesh.listen(destination, port),
        (str(mesh.address(destination)), port),
        threading.Event(),
        [],
    )
    mesh.address(source)

    def echo():
        listener.settimeout(0.2)
        while not (stop.is_set() and calling.done()):
            with suppress(OSError), listener.accept()[0] as server:
                server.settimeout(patience)  # the caller may be behind an agent that a test has frozen
                server.sendall(server.recv(8))

    def call():
        while not stop.wait(0.02) and len(outcomes) < 20_000:
            try:
                with mesh.open_socket(source, socket.AF_INET, socket.SOCK_STREAM) as client:
                    client.settimeout(patience)
                    client.connect(target)
                    client.sendall(b"a secret")
                    outcomes.append(read(client, 8) == b"a secret")
            except OSError as error:
                outcomes.append(error)

    with ThreadPoolExecutor(2) as threads:
        calling = threads.submit(call)
        threads.submit(echo)
        try:
            yield outcomes
        finally:
            stop.set()


def succeeds_again(outcomes):
    start = len(outcomes)
    return eventually(lambda: outcomes[start:][-5:] == [True] * 5, SLOW)


def test_p5_a_new_pods_first_connect_waits_for_a_late_event_and_a_denied_one_never_passes(mesh):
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


def test_p9_probes_tell_the_truth_under_default_deny_and_with_no_agent(mesh):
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


def test_p10_no_detour_reaches_a_denied_pod(mesh):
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


def test_l10_open_connections_survive_enrolment_and_its_end(mesh):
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


def test_l1_a_node_that_has_lost_every_rule_recovers_in_place_and_starts_no_pod_meanwhile(mesh):
    client, server = pair(mesh, "l1", "audit")
    tap = mesh.tap("a")
    with traffic(mesh, client, server, patience=1) as there, traffic(mesh, server, client, patience=1) as back:
        assert succeeds_again(there)
        mesh.signal("b", "agent", "STOP")
        mesh.in_pod(server, "sh", "-c", "nft flush ruleset; ip rule delete priority 57")
        mesh.kubernetes.on("b", "sh", "-c", "nft delete table inet watchword; rm /run/watchword/attachments.json")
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


def ca(mesh, *arguments, check=True):
    kubeconfig = f"--kubeconfig={mesh.kubernetes.directory}/pki/admin.conf"
    return mesh.kubernetes.on("cp", sys.executable, "-m", "watchword", "ca", *arguments, kubeconfig, check=check)


def ca_status(mesh):
    """What `ca status` shows, without the time that it takes to start."""
    return json.loads(mesh.kubernetes.get("configmap", "-n", "watchword", "watchword-ca-status")["data"]["status"])


def settles_with(mesh, *roles):
    def settled():
        status = ca_status(mesh)
        return status["step"] == "steady" and tuple(root["role"] for root in status["roots"]) == roles and status

    return eventually(settled, SLOW)


def authority_in(mesh, secret):
    data = mesh.kubernetes.get("secret", "-n", "watchword", secret)["data"]
    return CertificateAuthority.from_parts("cluster.local", *(base64.b64decode(data[key]) for key in CA_KEYS))


def put_users_ca(mesh, parts):
    data = {key: part.decode() for key, part in zip(CA_KEYS, parts, strict=True)}
    mesh.kubernetes.apply(m.document("v1", "Secret", "watchword/ours", type="kubernetes.io/tls", stringData=data))


def accepts_leaf_of(mesh, authority, source, destination, port):
    """The source passes its capture with the proxy's own mark, and opens a tunnel by hand."""
    key, identity = generate_key(), SpiffeID.of_service_account("cluster.local", *source.split("/"))
    chain = b"".join(
        x.public_bytes(Encoding.PEM) for x in (authority.issue(identity, key.public_key()), *authority.intermediates)
    )
    file = mesh.kubernetes.directory / "leaf.pem"
    file.write_bytes(chain + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["watchword/1"])
    context.load_cert_chain(file)
    mesh.listen(destination, 8090)
    with mesh.socket(source) as wire:
        wire.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, Mark.PROXY)
        wire.bind(("", port))
        wire.connect((str(mesh.address(destination)), 8090))
        with suppress(ssl.SSLError, ConnectionError), context.wrap_socket(wire) as tunnel:
            tunnel.sendall(OPEN)
            return read(tunnel, len(CONNECTED)) == CONNECTED
    return False


def test_a_lost_ca_is_replaced_only_when_asked_and_a_compromised_root_is_cut(mesh):
    client, server = pair(mesh, "stolen", "audit")
    stream, [root] = mesh.connect(client, server), ca_status(mesh)["roots"]
    # As an installation from before rotation has it: a CA and a bundle, and nothing else.
    mesh.kubectl("delete", "secret", "-n", "watchword", "watchword-ca-rotation")
    eventually(lambda: "watchword-ca-rotation" in mesh.kubectl("get", "secrets", "-n", "watchword").stdout)
    mesh.kubectl("delete", "secret", "-n", "watchword", "watchword-ca")
    assert "there is no Secret watchword-ca" in eventually(lambda: ca_status(mesh)["problem"])
    assert ca_status(mesh)["roots"] == [root]
    assert talks(*stream)
    assert json.loads(ca(mesh, "rotate", "--compromised", "-o", "json").stdout)["revoked"] == [root["id"]]
    for end in stream:
        with pytest.raises(ConnectionResetError):
            end.recv(1)
    assert mesh.works(client, server)
    settles_with(mesh, "signing")


def test_l9_no_connection_is_lost_to_an_upgrade_or_a_new_root_and_a_compromised_root_is_cut(mesh):
    client, server = pair(mesh, "l9", "audit", *pod("l9/by-hand", "a"), *pod("l9/near", "b"))
    first, restarts = authority_in(mesh, "watchword-ca"), mesh.restarts("watchword")
    stream = mesh.connect(client, server)

    def serials():
        lines = mesh.logs("connection", direction="ingress", outcome="connected")
        return {line["peer_serial"] for line in lines if line["source"]["pod"] == client}

    def leader():
        return mesh.kubernetes.get("lease", "-n", "watchword", "watchword-issuer")["spec"]["holderIdentity"]

    with traffic(mesh, client, server) as outcomes:
        # The issuer's own root gives way to another.
        assert succeeds_again(outcomes)
        assert "Step: publishing" in ca(mesh, "rotate").stdout
        settles_with(mesh, "signing", "retired")
        assert succeeds_again(outcomes)
        assert talks(*stream)
        assert mesh.restarts("watchword") == restarts

        # An upgrade rolls the agents and the issuers, and brings a user's CA. At first that is the same CA.
        second = authority_in(mesh, "watchword-ca")
        put_users_ca(mesh, second.to_parts())
        changes = "certificateLifetime=20s,caSecret=ours,drainTimeout=29s"
        mesh.kubernetes.helm("upgrade", *RELEASE, *VALUES, "--set", changes, "--wait")
        eventually(lambda: len(mesh.pods("watchword")) == 4, SLOW)
        assert {line["node"] for line in mesh.logs("took over")} == {"a", "b"}
        assert succeeds_again(outcomes)
        assert talks(*stream)
        assert set(outcomes) == {True}

    assert accepts_leaf_of(mesh, second, "l9/by-hand", server, 41001)
    assert not accepts_leaf_of(mesh, first, "l9/by-hand", server, 41003)
    eventually(lambda: [line for line in mesh.logs("tunnel failed") if "no trusted root signed it" in line["reason"]])

    # The user's CA changes. A slow agent is waited for, and the leader dies meanwhile.
    with traffic(mesh, client, server, 7002) as outcomes, traffic(mesh, "l9/near", server, 7003) as near:
        killed = leader()
        with mesh.agent_frozen("a"):
            put_users_ca(mesh, users_intermediate())
            eventually(lambda: list(ca_status(mesh)["awaited"]) == ["a"])
            status = json.loads(ca(mesh, "status", "-o", "json").stdout)
            assert (status["step"], list(status["awaited"])) == ("publishing", ["a"])
            assert succeeds_again(near)
            mesh.signal(killed.partition("-")[0], "issuer", "KILL")  # a holder's name starts with its node's
        settles_with(mesh, "signing", "retired", "retired")
        assert succeeds_again(outcomes)
        seen = serials()
        eventually(lambda: serials() - seen, SLOW)  # and its short leaves are renewed
    assert leader() != killed
    assert set(outcomes) == set(near) == {True}
    assert talks(*stream)
    assert mesh.restarts("l9") == 0

    under_new_root = mesh.connect(client, server)
    assert "put a new root in Secret ours" in ca(mesh, "rotate", check=False).stderr
    revoked = json.loads(ca(mesh, "rotate", "--compromised", "-o", "json").stdout)["revoked"]
    assert {root_id(first.root), root_id(second.root)} <= set(revoked)
    for end in stream:
        with pytest.raises(ConnectionResetError):
            end.recv(1)
    assert talks(*under_new_root)

    # A revoked root cannot come back, and the CA in force goes on signing.
    in_force = authority_in(mesh, "ours")
    put_users_ca(mesh, second.to_parts())
    assert "has been revoked" in eventually(lambda: ca_status(mesh)["problem"])
    assert ca(mesh, "status", check=False).returncode == 1
    assert mesh.works(client, server)
    put_users_ca(mesh, in_force.to_parts())
    mesh.kubernetes.helm("upgrade", *RELEASE, *VALUES, "--set", "caSecret=ours,drainTimeout=29s", "--wait")
    eventually(lambda: len(mesh.pods("watchword")) == 4, SLOW)


def test_l2_with_no_api_server_the_last_state_holds_and_a_restarted_agent_leaks_nothing(mesh):
    client, server = pair(mesh, "l2", "enforce", allow("l2", "client", ports=[{"port": 7000}]))
    taps = [mesh.tap(node) for node in ("a", "b")]
    with traffic(mesh, client, server, patience=1) as outcomes:
        assert succeeds_again(outcomes)
        mesh.kubernetes.stop_api_server()
        assert succeeds_again(outcomes)
        assert mesh.is_refused(client, server, 7001)

        table = mesh.kubernetes.on("a", "nft", "list", "table", "inet", "watchword").stdout
        eventually(lambda: len(mesh.logs("watch interrupted", node="a", kind="Pod")) == 1)
        mesh.signal("a", "agent", "KILL")
        eventually(lambda: len(mesh.logs("watch interrupted", node="a", kind="Pod")) == 2, SLOW)
        failed = sum(each is not True for each in outcomes)
        eventually(lambda: sum(each is not True for each in outcomes) > failed)
        assert mesh.kubernetes.on("a", "nft", "list", "table", "inet", "watchword").stdout == table
        mesh.kubernetes.start_api_server()
        assert succeeds_again(outcomes)
    assert not leaked(*taps)
    assert mesh.is_refused(client, server, 7001)
