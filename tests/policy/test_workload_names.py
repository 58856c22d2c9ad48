"""The workload that a pod's own metadata says it belongs to."""

import msgspec
import pytest

from policy.readers.document import read_document
from policy.readers.fast_path import read_common_case
from tests.policy.test_fast_path import METADATA, POD
from watchword.kube.shapes import PodShape


def owned(kind, name, labels=None):
    return {"ownerReferences": [{"kind": kind, "name": name, "controller": True}], "labels": labels or {}}


def served(metadata):
    fields = msgspec.convert(POD | {"metadata": METADATA | metadata}, PodShape)
    return {"apiVersion": "v1", "kind": "Pod", **fields}


@pytest.mark.parametrize(
    ("metadata", "workload"),
    [
        (owned("ReplicaSet", "web-5d4f8", {"pod-template-hash": "5d4f8"}), "deploy/web"),
        (owned("ReplicaSet", "to-https-5d4f8", {"pod-template-hash": "5d4f8"}), "deploy/to-https"),
        (owned("ReplicaSet", "web-5d4f8", {"rollouts-pod-template-hash": "5d4f8"}), "rollout/web"),
        (owned("ReplicaSet", "web-00002-deployment-5d4f8", {"serving.knative.dev/service": "web"}), "ksvc/web"),
        (owned("ReplicaSet", "web", {"pod-template-hash": "5d4f8"}), "rs/web"),
        (owned("StatefulSet", "db"), "sts/db"),
        (owned("DaemonSet", "logs"), "ds/logs"),
        (owned("ReplicationController", "old"), "rc/old"),
        (owned("Job", "backup-29453760"), "cronjob/backup"),
        (owned("Job", "backup-20260131"), "job/backup-20260131"),
        (owned("Job", "migrate-x7k2p"), "job/migrate-*"),
        (owned("Workflow", "build-x7k2p"), "workflow/build-*"),
        (owned("Cluster", "postgres"), "cluster/postgres"),
        (owned("Node", "node-a"), "web-1"),
        (owned("Job", "two\nlines"), "web-1"),
        (owned("a/b", "c"), "web-1"),
        (owned("Job", "x" * 254), "web-1"),
        ({"ownerReferences": [{"kind": "ConfigMap", "name": "a", "controller": False}]}, "web-1"),
        ({"ownerReferences": [*owned("Job", "b")["ownerReferences"], {"kind": "ConfigMap", "name": "a"}]}, "job/b"),
        ({"generateName": "web-"}, "web-*"),
        ({"generateName": "other-"}, "web-1"),
        ({}, "web-1"),
    ],
)
def test_both_readers_name_the_workload(metadata, workload):
    assert read_common_case(served(metadata)).workload == read_document(served(metadata)).object.workload == workload


@pytest.mark.parametrize("owners", ["web", [None], [{"kind": 1, "name": []}], {"kind": "Job"}])
def test_malformed_owners_in_a_file_leave_a_lone_pod(owners):
    assert read_document(POD | {"metadata": METADATA | {"ownerReferences": owners}}).object.workload == "web-1"


def test_replicas_share_one_string():
    first, second = (
        read_common_case(served(owned("ReplicaSet", f"web-{digest}", {"pod-template-hash": digest})))
        for digest in ("a", "b")
    )
    assert first.workload is second.workload
