"""Seeded clusters, and the comparison of an import's verdicts with those of a plain model of each engine."""

import itertools
import json
from ipaddress import ip_address, ip_network
from typing import NamedTuple

import yaml
from click.testing import CliRunner

from policy.cluster import Cluster
from policy.decide import decide
from policy.flow import Direction, Flow
from policy.ports import Protocol
from tests import manifests as m
from watchword.cli.main import main
from watchword.sources.files import Manifest, objects_of, read_manifest

NAMESPACES = ("shop", "shop-dev", "bank")
APPS = ("web", "api", "db")
PORTS = (80, 443, 5432)
NETWORKS = ("0.0.0.0/0", "10.0.0.0/8", "10.244.0.0/25", "192.0.2.0/24", "192.0.2.8/30", "172.18.0.0/16", "::/0")
POD_NETWORK = "10.244.0.0/24"
OTHER_NODE = "172.18.0.3"
OUTSIDE = ("192.0.2.9", "192.0.2.77", "10.9.9.9", "2001:db8::1")
PROBES = [*((Protocol.TCP, port) for port in (*PORTS, 81)), (Protocol.UDP, 80), (Protocol.UDP, 53), (Protocol.SCTP, 80)]


class End(NamedTuple):
    """One end of a connection, as the models see it. It is a pod if it has a namespace."""

    address: str
    namespace: str = ""
    account: str = ""
    labels: dict = {}  # noqa: RUF012
    namespace_labels: dict = {}  # noqa: RUF012
    account_labels: dict = {}  # noqa: RUF012
    ports: dict = {}  # noqa: RUF012 - the numbers of its named TCP ports
    annotations: dict = {}  # noqa: RUF012 - its own, over its namespace's

    def is_in(self, *networks):
        return any(ip_address(self.address) in ip_network(network) for network in networks)


class Connection(NamedTuple):
    subject: End
    peer: End
    direction: str
    protocol: Protocol | None
    port: int
    mtls: bool

    @property
    def server(self):
        return self.subject if self.direction == "ingress" else self.peer


def some(random, options, most=2):
    return random.sample(list(options), random.randint(1, most))


def optional(random, chance, **makers):
    return {key: make() for key, make in makers.items() if random.random() < chance}


def random_selector(random, expressions=True):
    key, values = random.choice([("app", APPS), ("app", APPS), ("version", ("v1", "v2"))])
    if random.random() < 0.3:
        return {}
    if not expressions or random.random() < 0.7:
        return {"matchLabels": {key: random.choice(values)}}
    operator = random.choice(["In", "NotIn", "Exists", "DoesNotExist"])
    listed = {"values": some(random, values)} if operator.endswith("In") else {}
    return {"matchExpressions": [{"key": key, "operator": operator, **listed}]}


def selects(selector, labels):
    def holds(expression):
        present, listed = expression["key"] in labels, labels.get(expression["key"]) in expression.get("values", ())
        return {"In": listed, "NotIn": not listed, "Exists": present, "DoesNotExist": not present}[
            expression["operator"]
        ]

    wanted = selector.get("matchLabels", {})
    return wanted.items() <= labels.items() and all(map(holds, selector.get("matchExpressions", ())))


class World:
    """Pods in three namespaces. `later` holds pods that are created after the import, and have no labels."""

    def __init__(self, random, annotate=dict):
        self.documents = [m.node("here", ["172.18.0.2"], [POD_NETWORK]), m.node("there", [OTHER_NODE])]
        self.later = [m.namespace("new")]
        self.ends = [End(address) for address in (OTHER_NODE, *OUTSIDE)]
        self._addresses = (f"10.244.0.{number}" for number in random.sample(range(2, 250), 30))
        is_tidy = random.random() < 0.6  # each ServiceAccount has one kind of pod
        for name in NAMESPACES:
            labels, inherited = {"team": random.choice("ab")}, annotate()
            self.documents.append(m.namespace(name, random.choice([None, "audit"]), **labels))
            self.documents[-1]["metadata"]["annotations"] = inherited
            base = End("", name, namespace_labels=labels | {"kubernetes.io/metadata.name": name}, annotations=inherited)
            roles = {account: {"role": random.choice("xy")} for account in APPS}
            self.documents += (m.document("v1", "ServiceAccount", f"{name}/{a}", roles[a]) for a in APPS)
            for app in APPS if is_tidy else random.choices(APPS, k=3):
                account = app if is_tidy or random.random() < 0.6 else random.choice(APPS)
                labels = {"app": app, "version": random.choice(["v1", "v2"])}
                ports = {"main": random.choice(PORTS)} if random.random() < 0.8 else {}
                end = base._replace(account=account, labels=labels, ports=ports, account_labels=roles[account])
                self._add(self.documents, end, annotate())
            self._add(self.later, base._replace(account="late"), {})
        self._add(self.later, End("", "new", "web", namespace_labels={"kubernetes.io/metadata.name": "new"}), {})

    def _add(self, documents, end, annotations):
        end = end._replace(address=next(self._addresses), annotations=end.annotations | annotations)
        ports = [(name, number, "TCP") for name, number in end.ports.items()]
        pod = m.pod(f"{end.namespace}/p{len(self.ends)}", "here", end.address, account=end.account, ports=ports)
        pod["metadata"] |= {"labels": end.labels, "annotations": annotations}
        documents.append(pod)
        self.ends.append(end)


def run_import(documents, *arguments):
    text = "\n".join(map(json.dumps, documents))
    result = CliRunner().invoke(main, ["import", "-f", "-", *arguments], text, catch_exceptions=False)
    assert result.exit_code in (0, 1), result.stderr
    return result


def policies_in(text):
    return [document for document in yaml.load_all(text, yaml.CSafeLoader) if document]


def cluster_of(documents):
    read = [read_manifest(document) for document in documents]
    assert [problem for found, problems in read if found for problem in problems if not problem.warning] == []
    return Cluster(objects_of(Manifest(found, {}) for found, _ in read if found))


def compare(world, policies, allows, directions=("ingress",), icmp=False):
    """Import the policies, and try every connection. `allows` is given a Connection, and Watchword's verdict before.

    Returns whether the import was exact, and the numbers of connections that it allows and denies.
    """
    result = run_import([*world.documents, *policies])
    before = cluster_of([*world.documents, *world.later, *policies])
    after = cluster_of([*world.documents, *world.later, *policies, *policies_in(result.stdout)])
    ends = [(end, after.endpoint(ip_address(end.address))) for end in world.ends]
    counts = {True: 0, False: 0}
    for ((subject, own), (peer, other)), direction in itertools.product(itertools.permutations(ends, 2), directions):
        if not subject.namespace:
            continue
        client, server = (other, own) if direction == "ingress" else (own, other)
        for protocol, port in [*PROBES, *([(None, 0)] if icmp else [])]:
            for mtls in (False, True) if peer.namespace and protocol is Protocol.TCP else (False,):
                flow = Flow(client, server, protocol, port, mtls)
                connection = Connection(subject, peer, direction, protocol, port, mtls)
                verdict = decide(after, flow, Direction(direction)).allowed
                original = allows(connection, lambda: decide(before, flow, Direction(direction)).allowed)  # noqa: B023
                must_agree = verdict or (result.exit_code == 0 and protocol)  # isolation may close ICMP
                assert not must_agree or verdict == original, f"{connection}\n{yaml.dump(policies)}\n{result.output}"
                counts[verdict] += 1
    return result.exit_code == 0, counts[True], counts[False]
