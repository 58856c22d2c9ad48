"""The fast readers for objects from the API server, against the general readers."""

import copy

import msgspec
import pytest

from policy.readers.document import read_document
from policy.readers.fast_path import read_common_case
from watchword.kube import shapes

METADATA = {"name": "web-1", "namespace": "shop", "uid": "u", "creationTimestamp": "2026-01-01T00:00:00Z"}
HTTP = {"name": "http", "containerPort": 80, "protocol": "TCP"}
POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": METADATA
    | {"labels": {"app": "web"}, "annotations": {"a": "b"}, "deletionTimestamp": "2026"}
    | {"generateName": "web-", "ownerReferences": [{"kind": "StatefulSet", "name": "web", "controller": True}]},
    "spec": {
        "serviceAccountName": "web",
        "nodeName": "node-a",
        "hostNetwork": True,
        "containers": [{"ports": [HTTP, {"containerPort": 81, "protocol": "UDP"}]}, {}],
        "initContainers": [{"ports": [HTTP | {"name": "sidecar"}], "restartPolicy": "Always"}, {"ports": [HTTP]}],
    },
    "status": {"phase": "Failed", "podIPs": [{"ip": "10.0.0.1"}, {"ip": "fd00::1"}]},
}
ENDPOINT = {
    "addresses": ["10.0.0.1"],
    "conditions": {"ready": False, "serving": False, "terminating": True},
    "hints": {"forZones": [{"name": "a"}], "forNodes": [{"name": "node-a"}]},
    "nodeName": "node-a",
}
SLICE = {
    "apiVersion": "discovery.k8s.io/v1",
    "kind": "EndpointSlice",
    "metadata": METADATA | {"labels": {"kubernetes.io/service-name": "web"}},
    "addressType": "IPv4",
    "endpoints": [ENDPOINT],
    "ports": [{"name": "", "protocol": "TCP", "port": 80}],
}
ACCOUNT = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": METADATA | {"labels": {"app": "web"}}}
SHAPES = {"Pod": shapes.PodShape, "EndpointSlice": shapes.EndpointSliceShape, "ServiceAccount": shapes.MetadataShape}

# The server keeps each field's type, and little else is taken on trust.
OTHER_VALUES = {
    str: ["", "a b", "FQDN", "Running", "10.0.0.1", "010.0.0.1", "::ffff:10.0.0.1", "fe80::1%eth0"],
    int: [0, -1, 65535, 65536],
    bool: [True, False],
    list: [[]],
    dict: [{}],
}
OTHER_KEYS = {
    "hostPort": 8080,
    "kubernetes.io/config.mirror": "uid",
    "watchword.dev/mesh": "enforce",
    "ambient.istio.io/redirection": "enabled",
}


def variants(value):
    """The value with one thing changed, taken out or put in, in every way."""
    yield from OTHER_VALUES[type(value)]
    yield None
    if isinstance(value, dict):
        yield from (value | {key: other} for key, other in OTHER_KEYS.items())
        for key in value:
            yield {other: each for other, each in value.items() if other != key}
            yield from (value | {key: changed} for changed in variants(value[key]))
    elif isinstance(value, list):
        yield value + value
        for index, each in enumerate(value):
            yield from ([*value[:index], changed, *value[index + 1 :]] for changed in variants(each) if changed)


@pytest.mark.parametrize("document", [POD, SLICE, ACCOUNT], ids=lambda each: each["kind"])
def test_the_fast_path_agrees_with_the_general_reader_or_gives_way(document):
    assert read_common_case(document) == read_document(document).object is not None
    taken = set()
    for variant in variants(document):
        try:
            fields = msgspec.convert(variant, SHAPES[document["kind"]])
        except msgspec.ValidationError:
            continue
        served = {"apiVersion": document["apiVersion"], "kind": document["kind"], **fields}
        fast, general = read_common_case(served), read_document(copy.deepcopy(served))
        assert fast in (None, general.object), served
        taken.add(fast is not None)
    assert taken == {True, False}
