"""On random clusters: whatever a tenant is told for certain, an administrator is told too."""

import itertools
import json
import os
import random
from collections import Counter

import pytest

from policy.flow import Direction
from policy.objects import NAMESPACE_NAME_LABEL, Node, Pod, Service
from policy.ports import Protocol
from tests import manifests as m
from tests.federated import BILLING, local_domain, partner
from tests.random_clusters import ACCOUNTS, APPS, NAMESPACES, NODES, OUTSIDE, RandomCluster, RandomMeshes, RandomNames
from tests.watchword.tenants.tenancy import is_in, reports_of, tenant_snapshot
from watchword.analysis.ends.resolver import EndResolver
from watchword.analysis.matrix.changes import changed
from watchword.analysis.matrix.connections import allowed
from watchword.analysis.matrix.ends import EndKind, ends_of
from watchword.analysis.matrix.evaluator import MatrixEvaluator
from watchword.analysis.matrix.grid import count_pairs, evaluate_pairs
from watchword.analysis.placement import manifest_of
from watchword.analysis.snapshot import Snapshot
from watchword.analysis.tenants.cases import TenantResolver, outcomes_of, verdict_of
from watchword.analysis.tenants.hidden_ends import HiddenEnd
from watchword.analysis.tenants.matrix import TenantMatrix
from watchword.analysis.tenants.verdicts import TenantVerdict
from watchword.errors import WatchwordError
from watchword.sources.installation import Installation

# For a longer search: WATCHWORD_SEEDS=1-200 pytest tests/watchword/tenants/test_against_administrator.py
FIRST_SEED, LAST_SEED = map(int, os.environ.get("WATCHWORD_SEEDS", "1-4").split("-"))
STRANGERS = (*OUTSIDE, "8.8.8.8", "2600::1", "192.0.2.9", "192.0.2.200", "10.244.2.200")
QUESTIONS = 250


class RandomExposed(RandomCluster):
    """With node ports, load balancers, other trust domains, a node with no agent, and Services of others' pods."""

    def __init__(self, seed):
        super().__init__(seed)
        self._slots["partner"] = partner("192.0.2.0/25")
        self._slots["shared"] = local_domain("192.0.2.128/25", ambient=False) if self._chance(0.3) else None

    def _node(self, name):
        made = super()._node(name)
        made["metadata"]["labels"] |= self._maybe(0.15, "kubernetes.io/os", "windows")
        return made

    def _service(self, namespace, number):
        made, index = super()._service(namespace, number), 2 * NAMESPACES.index(namespace) + number
        made["spec"] |= {"clusterIPs": [f"10.96.0.{1 + index}"], "ports": made["spec"]["ports"][:1]}
        if self._chance(0.4):
            made["spec"] |= {"type": "LoadBalancer", "externalTrafficPolicy": self._pick(("Local", "Cluster"))}
            made["spec"]["ports"][0]["nodePort"] = 30000 + index
            made["status"] = {"loadBalancer": {"ingress": [{"ip": f"100.64.0.{1 + index}"}]}}
        return made

    def _slice(self, namespace):
        pod = f"10.244.{self._pick((1, 2))}.{10 + self.random.randrange(9)}"
        return m.endpoint_slice(f"{namespace}/s0", [self._pick((pod, *OUTSIDE, "192.0.2.9"))], self._pick(self.ports))

    def _identity_peer(self, direction):
        foreign = self._pick(({"spiffeID": BILLING}, {"trustDomain": "partner.example"}))
        return foreign if self._chance(0.15) else super()._identity_peer(direction)


class RandomWorkloads(RandomExposed):
    """With workloads that have no pod, pods that have no address, host ports, sandboxed pods and claimed addresses."""

    def __init__(self, seed):
        super().__init__(seed)
        self._slots["claim"] = m.claim("node-a", "10.244.1.200")
        for name in NAMESPACES:
            options = {"account": self._pick(ACCOUNTS), "app": self._pick(APPS)}
            self._slots[f"job {name}"] = m.controller(f"{name}/job", "CronJob", host=self._chance(0.25), **options)
            self._slots[f"new {name}"] = m.pod(f"{name}/new", self._pick(list(NODES)), phase="Pending", **options)

    def _node(self, name):
        """Each has an agent, since which node a workload with no pod will run on is a guess for anyone."""
        return RandomCluster._node(self, name)

    def _slice(self, namespace):
        """With no address that the administrator's snapshot may give to a stand-in."""
        return RandomCluster._slice(self, namespace)

    def _pod(self, number):
        made = super()._pod(number)
        made["spec"] |= self._maybe(0.2, "runtimeClassName", "kata")
        if self._chance(0.3) and not made["spec"]["hostNetwork"]:
            made["spec"]["containers"][0]["ports"].append({"containerPort": 80, "hostPort": self._pick(self.ports)})
        return made

    def _pods(self):
        by_name = {"key": NAMESPACE_NAME_LABEL, "operator": self._pick(("In", "NotIn"))}
        values = self.random.sample(NAMESPACES, self._pick((1, 2)))
        selector = {"matchExpressions": [by_name | {"values": values}]}
        return {"namespaces": selector} if self._chance(0.3) else super()._pods()


class Views:
    """One random cluster, as its administrator sees it and as a tenant of one or two namespaces does."""

    def __init__(self, make, seed):
        self.world, self.random = make(seed), random.Random(seed)
        declared = {each["metadata"]["name"] for each in self.world.documents if each["kind"] == "Namespace"}
        self.documents = [*self.world.documents, *(m.namespace(name) for name in NAMESPACES if name not in declared)]
        self.readable = self.random.sample(NAMESPACES, self.random.choice((1, 1, 2)))
        installation = Installation(kubelet_only=self.random.random() < 0.3, unenrolled_runtime_classes=("kata",))
        self.administrator = Snapshot(list(map(manifest_of, self.documents)), installation)
        self.tenant = tenant_snapshot(self.documents, self.readable, installation)
        snapshot = self.administrator
        self.resolver = EndResolver(snapshot.cluster, snapshot.workloads, "default", snapshot.exposed_services)

    def questions(self):
        """Random arguments for `explain`, with one of the tenant's pods or Services at one end."""
        cluster, pick = self.administrator.cluster, self.random.choice
        pods = [pod for pod in cluster.every(Pod) if not pod.finished]
        running = [pod for pod, _ in self.administrator.given if isinstance(pod, Pod) and not pod.finished]
        services = [f"{service.ref.namespace}/svc/{service.ref.name}" for service in cluster.every(Service)]
        clients = [
            *(str(pod.ref) for pod in pods),
            *(str(address) for pod in running for address in pod.addresses[:1]),
            *(f"spiffe://cluster.local/ns/{pod.ref.namespace}/sa/{pod.service_account}" for pod in pods),
            *(f"{pick(NAMESPACES)}/sa/{account}" for account in ACCOUNTS),
            *(f"node/{name}" for name in NODES),
            *STRANGERS,
            BILLING,
        ]
        frontends = [(str(at), 1) for service in cluster.every(Service) for at in service.addresses]
        frontends += [
            (f"node/{pick(list(NODES))}", port.node_port)
            for service in cluster.every(Service)
            for port in service.ports
            if port.node_port
        ]
        names = ("api.example.org", "*.example.org", "example.org@203.0.113.7", "example.org@10.244.1.200")
        own = [str(pod.ref) for pod in pods if pod.ref.namespace in self.readable]
        for _ in range(QUESTIONS if own else 0):
            port = pick((*self.world.ports, "http"))
            servers = [(end, port) for end in (*clients, *names)] + [(name, 1) for name in services] + frontends
            own_servers = [end for end in servers if end[0].partition("/")[0] in self.readable]
            ends = pick(((pick(own), *pick(servers)), (pick(clients), *pick(own_servers))))
            yield *ends, Protocol(pick(("TCP", "TCP", "UDP")))


WORLDS = pytest.mark.parametrize("make", [RandomCluster, RandomMeshes, RandomNames, RandomExposed, RandomWorkloads])
SEEDS = range(FIRST_SEED, LAST_SEED + 1)


@WORLDS
def test_a_certain_verdict_is_the_administrators_and_so_is_each_side(make):
    verdicts = Counter()
    for seed in SEEDS:
        views = Views(make, seed)
        resolver = TenantResolver(views.tenant, "default")
        for question in views.questions():
            try:
                connections = views.resolver.connections(*question)
            except WatchwordError:
                continue  # there is no such connection, which a tenant cannot always know
            cases = resolver.cases(*question)
            outcomes = outcomes_of(views.tenant, cases)
            for audit in (False, True):
                decisions = [each.decision(views.administrator.cluster, audit=audit) for each in connections]
                truth = "allow" if all(decision.allowed for decision in decisions) else "deny"
                verdict = verdict_of(outcomes, audit=audit)
                assert verdict in (truth, TenantVerdict.UNKNOWN), (seed, question, audit)
                verdicts[verdict, any(case.hidden for case in cases)] += 1
                for side in Direction:
                    told = [getattr(outcome.audit if audit else outcome.sides, side) for outcome in outcomes]
                    if not any(each.incomplete for each in told):
                        possible = {tuple(answer.fields().values()) for each in told for answer in each.answers}
                        for answer in (getattr(decision, side) for decision in decisions):
                            assert as_told(answer, possible) in possible, (seed, question, audit, side)
    # An answer that was always "unknown" would be sound too.
    assert min(verdicts[verdict, False] for verdict in ("allow", "deny")) > 5 * len(SEEDS)
    assert verdicts["deny", True] > len(SEEDS)
    assert verdicts["unknown", True] > len(SEEDS)
    assert verdicts["unknown", False] < verdicts["allow", False]


def as_told(answer, possible):
    """The answer's fields, with as many names withheld as it takes to find it among those that are possible."""
    verdict, step, kind, policy, rule = answer.fields().values()
    forms = [(verdict, step, kind, *names) for names in ((policy, rule), (policy, "(withheld)"), ("(withheld)",) * 2)]
    return next((form for form in forms if form in possible), forms[0])


@WORLDS
def test_the_matrix_has_every_allowed_connection_and_is_certain_only_of_those(make):
    certain = 0
    for seed in SEEDS:
        views = Views(make, seed)
        evaluator, cluster = MatrixEvaluator(views.tenant), views.administrator.cluster
        matrix = TenantMatrix(ends_of(evaluator), evaluator)
        blocks, pairs = matrix.certain(evaluate_pairs(matrix.ends, matrix.ends, allowed)), matrix.uncertain()
        live = [pod for pod in cluster.every(Pod) if not (pod.finished or pod.host_network)]
        addresses = [str(address) for holder in (*live, *cluster.every(Node)) for address in holder.addresses]
        for source, destination in itertools.permutations([*addresses, *STRANGERS], 2):
            protocol, port = Protocol(views.random.choice(("TCP", "UDP"))), views.random.choice(views.world.ports)
            try:
                [connection] = views.resolver.connections(source, destination, port, protocol)
            except (WatchwordError, ValueError):
                continue
            ends, decision = (connection.flow.source, connection.flow.destination), connection.decision(cluster)
            is_tenants = any(end.pod and end.pod.ref.namespace in views.readable for end in ends)
            if not is_tenants or connection.any_server or connection.entry or decision.ingress.step in ("self", "node"):
                continue
            client, server = (row_of(matrix, end) for end in ends)
            if views.administrator.installation.kubelet_only or not ends[0].node:
                is_listed = any(
                    has_port(part.ports, protocol, port) and part.version in (None, ends[0].address.version)
                    for block in blocks
                    if client in block.sources and server in block.destinations
                    for part in block.value
                )
                is_possible = any(
                    has_port(pair.ports, protocol, port)
                    for pair in pairs
                    if stands_for(pair.source, client, ends[0]) and stands_for(pair.destination, server, ends[1])
                )
                assert decision.allowed >= is_listed, (seed, source, destination, port, protocol)
                assert decision.allowed <= (is_listed or is_possible), (seed, source, destination, port, protocol)
                certain += is_listed
    assert certain > len(SEEDS)


def row_of(matrix, end):
    """The end of the certain part that an endpoint is in, if there is one."""
    if end.pod:
        rows = (row for row in matrix.ends if row.namespace == end.pod.ref.namespace and end.pod.ref.name in row.pods)
    else:
        rows = (row for row in matrix.ends if row.kind is EndKind.OUTSIDE and end.address in row.addresses)
    return None if end.node else next(rows, None)


def stands_for(listed, row, end):
    if not isinstance(listed, HiddenEnd):
        return listed is row
    if end.pod:
        return row is None and listed.namespace in ("_other", end.pod.ref.namespace)
    return row is None and listed.namespace is None and (listed.name == "nodes") == end.of_a_node


def has_port(ports, protocol, port):
    return any(span.protocol is protocol and span.first <= port <= span.last for span in ports.ranges())


@pytest.mark.parametrize("make", [RandomCluster, RandomMeshes, RandomNames, RandomExposed])
def test_a_diff_that_finds_no_change_and_no_doubt_is_right(make):
    outcomes = Counter()
    for seed in SEEDS:
        views = Views(make, seed)
        for other in range(4):
            candidates = (each for each in make(seed * 10 + other).documents if is_in(each, views.readable[0]))
            policies = [each for each in candidates if each["kind"].endswith("Policy")]
            harmless = m.identity_policy(f"{views.readable[0]}/nobody", subject={"serviceAccounts": ["nobody"]})
            applied = [manifest_of(views.random.choice([*policies, harmless]))]
            evaluators = MatrixEvaluator(views.tenant), MatrixEvaluator(views.tenant.after(applied))
            matrix = TenantMatrix(ends_of(*evaluators), *evaluators)
            is_certain = bool(count_pairs(matrix.certain(evaluate_pairs(matrix.ends, matrix.ends, changed))))
            may_change = is_certain or matrix.may_hide_changes(matrix.uncertain())
            ends = ends_of(*map(MatrixEvaluator, (views.administrator, views.administrator.with_applied(applied))))
            changes = bool(count_pairs(evaluate_pairs(ends, ends, changed)))
            assert is_certain <= changes <= may_change, (seed, other)
            outcomes[is_certain, may_change] += 1
    assert outcomes[True, True]
    assert outcomes[False, False]


@WORLDS
def test_a_report_names_no_other_namespace_and_no_address_of_a_pod_or_node(make):
    for seed in SEEDS:
        documents = Views(make, seed).documents
        for namespace, report in reports_of(documents).items():
            excerpt = report["spec"]["excerpt"]
            assert not [other for other in NAMESPACES if other != namespace and f'"{other}' in json.dumps(excerpt)]
            assert not [other for other in NAMESPACES if other != namespace and f"/{other}/" in json.dumps(excerpt)]
            networks = (
                cidr for key, listed in excerpt["settings"].items() if key.endswith("Networks") for cidr in listed
            )
            assert all(int(cidr.partition("/")[2]) <= (48 if ":" in cidr else 16) for cidr in networks)
