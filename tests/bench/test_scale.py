"""The scale benchmark's stand-in for the API server must keep up with what the agent asks of one."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

import pytest

from bench.scale import trials
from bench.scale.feeder import Feeder
from bench.scale.rig import running
from bench.scale.targets import SMALL_CLUSTER
from watchword.agent.recording.kubernetes import KubernetesDestination
from watchword.kube.api import Api
from watchword.lab.isolation import leave_the_machine
from watchword.observability.flow_record import FlowReport


def start_and_follow_pods():
    with running(SMALL_CLUSTER) as rig:
        return len(rig.log("certificate issued")), trials.pod_events(rig, 4)["count"]


@pytest.mark.skipif(os.geteuid() != 0, reason="the scale benchmark needs root")
def test_an_agent_gets_its_certificates_and_events_from_the_stand_in():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), leave_the_machine) as isolated:
        certificates, commits = isolated.submit(start_and_follow_pods).result()
    assert certificates > 0
    assert commits == 4


async def test_the_stand_in_has_no_flow_report_to_begin_with_and_takes_one(tmp_path):
    feeder = Feeder([], tmp_path)
    feeder.start()
    with closing(feeder):
        destination = KubernetesDestination(Api(str(feeder.kubeconfig)), "a")
        assert await destination.read() == (None, 0)
        await destination.write(FlowReport())
