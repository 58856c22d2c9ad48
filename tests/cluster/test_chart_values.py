"""The chart as it renders, with no API server."""

import os
import subprocess

import pytest
import yaml

from policy.objects import AGENTLESS_NODE_LABELS
from tests import manifests as m
from tests.cluster.harness.tools import ensure_tools

VALUES_FILE = m.ROOT / "deploy/chart/values.yaml"


def render(*arguments):
    environment = os.environ | {"PATH": ensure_tools()}
    return subprocess.run([m.ROOT / "scripts/manifest", *arguments], env=environment, capture_output=True, text=True)


VALUES = [
    ("podNetworks", "{10.244.0.0/16,fd00::/64}", "{10.244.0.0}"),
    ("serviceNetworks", "{10.96.0.0/12}", "{10.96.0.0/33}"),
    ("nodeNetworks", "{100.64.0.0/16}", "{100.64.0.1}"),
    ("trustDomain", "example.org", "Example.org"),
    ("sharedTrustDomain", "true", "yes"),
    ("certificateLifetime", "1d1h30m", "1w"),
    ("certificateLifetime", "3s", "2s"),
    ("drainTimeout", "0s", "400d"),
    ("drainTimeout", "1h2m3s", "30"),
    ("peerTimeout", "1m", "4s"),
    ("relay.resources.limits.memory", "1Gi", "{1Gi}"),
    ("nodeTable", "observe", "off"),
    ("nodeTraffic", "kubelet", "none"),
    ("caSecret", "own-ca", "other/ca"),
    ("cni.binDir", "/home/kubernetes/bin", "bin"),
    ("unenrolledRuntimeClasses", "{kata,gvisor}", "{Kata Containers}"),
    ("agent.probes.startup.failureThreshold", "900", "0"),
    ("issuer.probes.liveness.timeoutSeconds", "30", "30s"),
    ("netnsDir", "/run/netns", ""),
    ("platform", "talos", "GKE"),
    ("dns.services", "{dns/one,dns/two}", "{kube-dns}"),
    ("dns.resolvers", "{169.254.25.10,fd00::a}", "{169.254.25.10/32}"),
    ("dns.ttlFloor", "0s", "30"),
    ("dns.grace", "1h", "400d"),
    ("agent.seLinuxType", "spc_t", "spc t"),
    ("flowRecord.retentionDays", "90", "0"),
    ("flowRecord.maxMebibytes", "256", "1Gi"),
    ("flowRecord.reportInterval", "5m", "11m"),
    ("flowRecord.events", "false", "none"),
]


@pytest.mark.parametrize(("key", "value"), [(key, bad) for key, _, bad in VALUES] + [("podNetwork", "10.0.0.0/8")])
def test_a_bad_value_is_refused(key, value):
    result = render("--set", f"{key}={value}")
    assert (result.returncode, result.stdout) == (1, "")
    assert key.rpartition(".")[2] in result.stderr


def dns_flags(agent):
    return [each.removeprefix("--dns-") for each in agent["containers"][0]["args"] if each.startswith("--dns-")]


def test_good_values_reach_the_pods():
    result = render(*(f"--set={key}={good}" for key, good, _ in VALUES))
    assert result.returncode == 0, result.stderr
    documents = {each["kind"]: each for each in yaml.load_all(result.stdout, yaml.CSafeLoader) if each}
    agent, issuer = (documents[kind]["spec"]["template"]["spec"] for kind in ("DaemonSet", "Deployment"))
    assert set(agent["containers"][0]["args"]) >= {
        *("--pod-network=10.244.0.0/16", "--pod-network=fd00::/64", "--service-network=10.96.0.0/12"),
        *("--trust-domain=example.org", "--node-table=observe", "--netns-dir=/run/netns", "--drain-timeout=1h2m3s"),
    }
    assert {"--node-network=100.64.0.0/16", "--peer-timeout=1m"} < set(agent["containers"][0]["args"])
    assert dns_flags(agent) == [
        *("service=dns/one", "service=dns/two", "resolver=169.254.25.10", "resolver=fd00::a"),
        *("ttl-floor=0s", "grace=1h"),
    ]
    assert agent["containers"][1]["resources"]["limits"] == {"memory": "1Gi"}
    assert "ippools" not in result.stdout  # which are not read, since podNetworks is set
    assert agent["terminationGracePeriodSeconds"] == 3723 + 30
    assert set(issuer["containers"][0]["args"]) >= {"--certificate-lifetime=3s", "--ca-secret=own-ca"}
    assert {each for each in agent["containers"][0]["args"] if "-network=" in each} < set(
        issuer["containers"][0]["args"]
    )
    for container in (agent["containers"][0], *issuer["containers"]):
        assert {"--unenrolled-runtime-class=kata", "--unenrolled-runtime-class=gvisor"} < set(container["args"])
    startup, liveness = (
        [pod["containers"][0][probe] for pod in (agent, issuer)] for probe in ("startupProbe", "livenessProbe")
    )
    assert [(each["failureThreshold"], each["periodSeconds"]) for each in startup] == [(900, 2), (300, 2)]
    assert [each["timeoutSeconds"] for each in liveness] == [10, 30]


def rendered(*values):
    """Each object, by its kind and name."""
    result = render(
        "--api-versions=policy.networking.k8s.io/v1alpha1/AdminNetworkPolicy", *(f"--set={x}" for x in values)
    )
    assert result.returncode == 0, result.stderr
    documents = filter(None, yaml.load_all(result.stdout, yaml.CSafeLoader))
    return {(each["kind"], each["metadata"]["name"].removeprefix("watchword-")): each for each in documents}


def pod_of(documents, kind, name):
    return documents[kind, name]["spec"]["template"]["spec"]


@pytest.mark.parametrize("value", ["true", "false", "null"])
def test_the_trust_domain_is_shared_only_on_request(value):
    documents = rendered(f"sharedTrustDomain={value}")
    for kind, name in (("DaemonSet", "agent"), ("Deployment", "issuer")):
        assert ("--shared-trust-domain" in pod_of(documents, kind, name)["containers"][0]["args"]) == (value == "true")
    rules = documents["ClusterRole", "issuer"]["rules"]
    may_patch = any("pods" in each["resources"] and "patch" in each["verbs"] for each in rules)
    assert may_patch == (("ValidatingAdmissionPolicyBinding", "tunnel-label") in documents) == (value == "true")


def test_the_bundle_server_is_off_by_default_and_needs_no_value_that_the_release_lacks():
    def parts(*values):
        return {key: each for key, each in rendered(*values).items() if key[1].startswith("bundle-")}

    assert parts() == parts("bundleServer=null") == {}
    absent = (f"bundleServer.{key}=null" for key in yaml.safe_load(VALUES_FILE.read_text())["bundleServer"])
    on = parts("bundleServer.enabled=true")
    assert parts(*(each for each in absent if "enabled" not in each), "bundleServer.enabled=true") == on
    pod = pod_of(on, "Deployment", "bundle-server")
    assert ("hostNetwork" in pod, [each["name"] for each in pod["volumes"]]) == (False, ["health"])


def test_the_bundle_server_mounts_a_web_certificate_and_never_the_ca():
    def refusal(values):
        return render(f"--set=bundleServer.enabled=true,caSecret=ours,{values}").stderr

    web = "bundleServer.profile=https_web"
    documents = rendered("bundleServer.enabled=true", web, "bundleServer.tlsSecret=public", "platform=openshift")
    assert pod_of(documents, "Deployment", "bundle-server")["volumes"][1]["secret"] == {"secretName": "public"}
    assert "secret" in documents["SecurityContextConstraints", "bundle-server"]["volumes"]
    assert "certificatesigningrequests" not in str(documents["ClusterRole", "bundle-server"])
    for name in ("ours", "watchword-ca", "watchword-ca-rotation"):
        assert "holds the CA's key" in refusal(f"{web},bundleServer.tlsSecret={name}")
    assert "go together" in refusal(web)
    assert "go together" in refusal("bundleServer.tlsSecret=public")
    assert "from 1s to 1h" in refusal("bundleServer.refreshHint=0s")


def platform_traits(documents):
    agent = pod_of(documents, "DaemonSet", "agent")
    paths = {each["name"]: each.get("hostPath", {}).get("path") for each in agent["volumes"]}
    [selinux] = {each["securityContext"].get("seLinuxOptions", {}).get("type", "") for each in agent["containers"]}
    extras = {kind for kind, _ in documents} & {"ResourceQuota", "SecurityContextConstraints"}
    return paths["cni-bin"], paths["cni-conf"], selinux, *extras


USUAL = "/opt/cni/bin", "/etc/cni/net.d"
TRAITS = {
    "null": (*USUAL, ""),  # as after --reuse-values from a version that had no such value
    "aks": (*USUAL, ""),
    "eks": (*USUAL, ""),
    "gke": ("/home/kubernetes/bin", "/etc/cni/net.d", "", "ResourceQuota"),
    "k3s": ("/var/lib/rancher/k3s/data/cni", "/var/lib/rancher/k3s/agent/etc/cni/net.d", "spc_t"),
    "microk8s": ("/var/snap/microk8s/current/opt/cni/bin", "/var/snap/microk8s/current/args/cni-network", ""),
    "openshift": ("/var/lib/cni/bin", "/etc/kubernetes/cni/net.d", "spc_t", "SecurityContextConstraints"),
    "rke2": (*USUAL, "spc_t"),
    "talos": (*USUAL, ""),
}


@pytest.mark.parametrize("platform", TRAITS)
def test_a_platform_chooses_the_defaults(platform):
    assert platform_traits(rendered(f"platform={platform}")) == TRAITS[platform]


def test_a_value_that_is_given_beats_the_platform_even_if_it_is_the_usual_one_or_empty():
    given = "cni.binDir=/opt/cni/bin", "agent.seLinuxType=", "securityContextConstraints=false", "criticalPodQuota=true"
    traits = platform_traits(rendered("platform=openshift", *given))
    assert traits == ("/opt/cni/bin", "/etc/kubernetes/cni/net.d", "", "ResourceQuota")


def test_default_deny_lets_the_platforms_own_dns_through():
    def dns(*values):
        documents = rendered("defaultDeny.enabled=true", *values)
        [rule] = documents["ClusterIdentityPolicy", "default-deny"]["spec"]["egress"]
        [admin_rule] = documents["AdminNetworkPolicy", "dns"]["spec"]["egress"]
        labels = admin_rule["to"][0]["pods"]["podSelector"]["matchLabels"]
        return *rule["to"][0]["service"].values(), rule["ports"][0]["port"], labels

    openshift = {"dns.operator.openshift.io/daemonset-dns": "default"}
    assert dns("platform=openshift") == ("openshift-dns", "dns-default", 5353, openshift)
    given = (f"defaultDeny.dns.{each}" for each in ("port=54", "podLabels.k8s-app=null", "podLabels.app=dns"))
    assert dns("platform=rke2", *given) == ("kube-system", "rke2-coredns-rke2-coredns", 54, {"app": "dns"})


@pytest.mark.parametrize(
    ("value", "service"),
    [
        ("dns=null", "kube-system/kube-dns"),  # as after --reuse-values
        ("platform=openshift", "openshift-dns/dns-default"),
        ("platform=rke2", "kube-system/rke2-coredns-rke2-coredns"),
        ("defaultDeny.dns.service=coredns", "kube-system/coredns"),
    ],
)
def test_the_agent_trusts_the_platforms_own_dns(value, service):
    flags = dns_flags(pod_of(rendered(value), "DaemonSet", "agent"))
    assert flags == [f"service={service}", "resolver=169.254.20.10", "ttl-floor=1m", "grace=1m"]


@pytest.mark.parametrize(
    ("value", "days", "turned_off", "may_write"),
    [
        ("flowRecord=null", 30, [], {"flowreports", "events"}),  # as after --reuse-values
        ("flowRecord.retentionDays=7", 7, [], {"flowreports", "events"}),
        ("flowRecord.events=false", 30, ["--no-denial-events"], {"flowreports"}),
        ("flowRecord.enabled=false", 30, ["--no-flow-record"] * 2, set()),
    ],
)
def test_the_flow_records_values_give_flags_and_rights(value, days, turned_off, may_write):
    documents = rendered(value)
    pods = pod_of(documents, "DaemonSet", "agent"), pod_of(documents, "Deployment", "issuer")
    flags = [flag for pod in pods for flag in pod["containers"][0]["args"]]
    assert {f"--flow-retention-days={days}", "--flow-report-interval=1m", "--flow-record-interval=10s"} <= set(flags)
    assert [flag for flag in flags if flag.startswith("--no-")] == turned_off
    rules = documents["ClusterRole", "agent"]["rules"] + documents["ClusterRole", "issuer"]["rules"]
    created = {resource for rule in rules if "create" in rule["verbs"] for resource in rule["resources"]}
    assert created & {"flowreports", "events"} == may_write


def test_an_empty_list_of_resolvers_does_not_bring_the_defaults_back():
    manifest = render("--set-json=dns.resolvers=[]").stdout
    assert ("--dns-service" in manifest, "--dns-resolver" in manifest) == (True, False)
    assert "both empty" in render("--set-json=dns.resolvers=[],dns.services=[]").stderr


@pytest.mark.parametrize("traffic", ["all", "kubelet"])
def test_openshifts_constraints_allow_just_what_the_pods_ask_for(traffic):
    documents = rendered("platform=openshift", f"nodeTraffic={traffic}")
    for kind, name in (("DaemonSet", "agent"), ("Deployment", "issuer")):
        allowed, pod = documents["SecurityContextConstraints", name], pod_of(documents, kind, name)
        volumes = {key for volume in pod["volumes"] for key in volume} - {"name"}
        assert f"system:serviceaccount:watchword:{pod['serviceAccountName']}" in allowed["users"]
        added = (each["securityContext"]["capabilities"].get("add", []) for each in pod["containers"])
        assert allowed["allowedCapabilities"] == sorted(set().union(*added))
        assert (allowed["allowHostNetwork"], allowed["allowHostPID"]) == (pod["hostNetwork"], pod.get("hostPID", False))
        assert set(allowed["volumes"]) == volumes | {"projected"}  # for the ServiceAccount's token
        assert allowed["allowHostDirVolumePlugin"] == ("hostPath" in volumes)


def test_the_relay_has_only_the_run_folder_and_needs_no_value_that_the_release_lacks():
    documents = rendered("relay=null", "peerTimeout=null")
    template = documents["DaemonSet", "agent"]["spec"]["template"]
    assert template == rendered()["DaemonSet", "agent"]["spec"]["template"]
    agent, relay = template["spec"]["containers"]
    assert template["metadata"]["annotations"] == {"kubectl.kubernetes.io/default-container": agent["name"]}
    assert [each["name"] for each in relay["volumeMounts"]] == ["run"]


def test_no_agent_is_sent_to_a_node_that_counts_as_having_none():
    agent = pod_of(rendered(), "DaemonSet", "agent")
    [term] = agent["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    avoided = {each["key"]: each["values"][0] for each in term["matchExpressions"] if each["operator"] == "NotIn"}
    assert agent["nodeSelector"] == {"kubernetes.io/os": "linux"}
    assert avoided | {"kubernetes.io/os": "windows"} == AGENTLESS_NODE_LABELS


def test_the_rendered_chart_has_no_hook():
    result = render("--set=defaultDeny.enabled=true")
    assert "kind: DaemonSet" in result.stdout
    assert "helm.sh/hook" not in result.stdout


def test_the_plain_manifest_is_up_to_date():
    is_current = render().stdout == (m.ROOT / "deploy/watchword.yaml").read_text()
    assert is_current, "run scripts/manifest >deploy/watchword.yaml"
