"""The population as the API server would serve it. A pod is 7 KB of JSON, of which the agent needs a tenth."""

import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from bench.scale.population import (
    HTTP_PORT,
    METRICS_PORT,
    NAMESPACES,
    SERVICE_NETWORK,
    Namespace,
    Node,
    Pod,
    Population,
    Workload,
)

Json = dict[str, Any]

_TIME = "2025-01-01T00:00:00Z"
_ENDPOINTS_PER_SLICE = 100
_IMAGE = "registry.example/platform/application"
_DIGEST = "0123456789abcdef" * 4


def everything_but_policies(population: Population) -> Iterator[Json]:
    yield document("networking.k8s.io/v1", "ServiceCIDR", "kubernetes", spec={"cidrs": [str(SERVICE_NETWORK)]})
    yield from (_namespace(Namespace(number)) for number in range(NAMESPACES))
    yield from map(_node, population.nodes)
    replicas = defaultdict(list)
    for each in (*population.local, *population.remote):
        replicas[each.workload].append(each)
    for workload, pods in replicas.items():
        yield document("v1", "ServiceAccount", workload.name, workload.namespace.name, _labels(workload))
        yield _service(workload)
        for start in range(0, len(pods), _ENDPOINTS_PER_SLICE):
            yield _endpoint_slice(workload, start, pods[start : start + _ENDPOINTS_PER_SLICE])
        yield from map(pod, pods)


def document(version: str, kind: str, name: str, namespace: str = "", labels: Json | None = None, **rest: Any) -> Json:
    uid = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{kind}/{namespace}/{name}"))
    given = {"name": name, "namespace": namespace, "uid": uid, "labels": labels, "creationTimestamp": _TIME}
    metadata: Json = {key: value for key, value in given.items() if value}
    metadata["resourceVersion"] = "1"
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **rest}


def pod(each: Pod) -> Json:
    workload, address, host = each.workload, str(each.address), str(each.node.address)
    labels = _labels(workload) | {"pod-template-hash": f"{workload.number:010x}", "release": each.release}
    if workload.stateful:
        labels["statefulset.kubernetes.io/pod-name"] = each.name
    spec = _POD_SPEC | {"nodeName": each.node.name, "serviceAccountName": workload.name}
    status = _POD_STATUS | {"hostIP": host, "hostIPs": [{"ip": host}], "podIP": address, "podIPs": [{"ip": address}]}
    found = document("v1", "Pod", each.name, workload.namespace.name, labels, spec=spec, status=status)
    found["metadata"] |= _POD_METADATA
    return found


def _labels(workload: Workload) -> Json:
    return {"app": workload.name, "tier": workload.tier, "app.kubernetes.io/part-of": workload.namespace.name}


def _namespace(each: Namespace) -> Json:
    labels = {"team": f"team-{each.team}", "environment": each.environment}
    if each.enrolled:
        labels["watchword.dev/mesh"] = "enforce"
    return document("v1", "Namespace", each.name, labels=labels)


def _node(each: Node) -> Json:
    labels = {"kubernetes.io/hostname": each.name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
    labels["topology.kubernetes.io/zone"] = f"zone-{each.number % 3}"
    addresses = [{"type": "InternalIP", "address": str(each.address)}, {"type": "Hostname", "address": each.name}]
    images = [{"names": [f"{_IMAGE}-{number}@sha256:{_DIGEST}"], "sizeBytes": 123456789} for number in range(50)]
    spec, status = {"podCIDRs": [str(each.network)]}, {"addresses": addresses, "images": images}
    return document("v1", "Node", each.name, labels=labels, spec=spec, status=status)


def _service(workload: Workload) -> Json:
    address = str(SERVICE_NETWORK[10 + workload.number])
    spec = {
        "type": "ClusterIP",
        "selector": {"app": workload.name},
        "clusterIP": address,
        "clusterIPs": [address],
        "ports": [{"name": "http", "protocol": "TCP", "port": 80, "targetPort": "http"}],
        "sessionAffinity": "None",
        "ipFamilies": ["IPv4"],
        "internalTrafficPolicy": "Cluster",
    }
    namespace = workload.namespace.name
    return document(
        "v1", "Service", workload.name, namespace, _labels(workload), spec=spec, status={"loadBalancer": {}}
    )


def _endpoint_slice(workload: Workload, number: int, pods: Sequence[Pod]) -> Json:
    namespace = workload.namespace.name
    endpoints = [
        {
            "addresses": [str(each.address)],
            "conditions": {"ready": True, "serving": True, "terminating": False},
            "targetRef": {"kind": "Pod", "namespace": namespace, "name": each.name, "uid": _DIGEST[:36]},
            "nodeName": each.node.name,
            "zone": f"zone-{each.node.number % 3}",
        }
        for each in pods
    ]
    labels = _labels(workload) | {"kubernetes.io/service-name": workload.name}
    return document("discovery.k8s.io/v1", "EndpointSlice", f"{workload.name}-{number}", namespace, labels) | {
        "addressType": "IPv4",
        "endpoints": endpoints,
        "ports": [{"name": "http", "protocol": "TCP", "port": HTTP_PORT}],
    }


def _owned_fields(value: object) -> Json:
    """What managedFields says of a value."""
    if isinstance(value, dict):
        return {f"f:{key}": _owned_fields(each) for key, each in value.items()}
    if isinstance(value, list):
        keyed = [each for each in value if isinstance(each, dict)]
        return {f'k:{{"name":"{number}"}}': {".": {}} | _owned_fields(each) for number, each in enumerate(keyed)}
    return {}


def _encoded(fields: Json) -> Json:
    """Every pod has these, so they are encoded once."""
    return {key: msgspec.Raw(msgspec.json.encode(value)) for key, value in fields.items()}


_PROBE = {"httpGet": {"path": "/healthz", "port": "http", "scheme": "HTTP"}, "timeoutSeconds": 1, "periodSeconds": 10}
_MOUNT = {"name": "kube-api-access", "readOnly": True, "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"}
_CONTAINER = {
    "name": "application",
    "image": f"{_IMAGE}:1.0.0",
    "ports": [
        {"name": "http", "containerPort": HTTP_PORT, "protocol": "TCP"},
        {"name": "metrics", "containerPort": METRICS_PORT, "protocol": "TCP"},
    ],
    "env": [{"name": f"SETTING_{number}", "value": f"a value for setting {number}"} for number in range(8)],
    "resources": {"limits": {"memory": "512Mi"}, "requests": {"cpu": "100m", "memory": "256Mi"}},
    "volumeMounts": [_MOUNT],
    "livenessProbe": _PROBE,
    "readinessProbe": _PROBE,
    "terminationMessagePath": "/dev/termination-log",
    "terminationMessagePolicy": "File",
    "imagePullPolicy": "IfNotPresent",
    "securityContext": {"capabilities": {"drop": ["ALL"]}, "runAsNonRoot": True, "allowPrivilegeEscalation": False},
}
_TOKEN_SOURCES = [
    {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
    {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
    {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
]
_SPEC = {
    "volumes": [{"name": "kube-api-access", "projected": {"sources": _TOKEN_SOURCES, "defaultMode": 420}}],
    "containers": [_CONTAINER],
    "restartPolicy": "Always",
    "terminationGracePeriodSeconds": 30,
    "dnsPolicy": "ClusterFirst",
    "schedulerName": "default-scheduler",
    "tolerations": [
        {"key": f"node.kubernetes.io/{key}", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}
        for key in ("not-ready", "unreachable")
    ],
    "enableServiceLinks": True,
    "preemptionPolicy": "PreemptLowerPriority",
}
_STATUS = {
    "phase": "Running",
    "conditions": [
        {"type": kind, "status": "True", "lastProbeTime": None, "lastTransitionTime": _TIME}
        for kind in ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")
    ],
    "startTime": _TIME,
    "containerStatuses": [
        {
            "name": "application",
            "state": {"running": {"startedAt": _TIME}},
            "ready": True,
            "restartCount": 0,
            "image": f"{_IMAGE}:1.0.0",
            "imageID": f"{_IMAGE}@sha256:{_DIGEST}",
            "containerID": f"containerd://{_DIGEST}",
            "volumeMounts": [_MOUNT],
        }
    ],
    "qosClass": "Burstable",
}
_POD_SPEC, _POD_STATUS = _encoded(_SPEC), _encoded(_STATUS)
_POD_METADATA = _encoded(
    {
        "annotations": {"prometheus.io/scrape": "true", "checksum/config": _DIGEST},
        "ownerReferences": [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "owner", "uid": _DIGEST[:36]}],
        "managedFields": [
            {"manager": manager, "operation": "Update", "time": _TIME, "fieldsV1": _owned_fields(fields)}
            for manager, fields in (("kube-controller-manager", {"spec": _SPEC}), ("kubelet", {"status": _STATUS}))
        ],
    }
)
