"""The real ztunnel on each node of a lab."""

import socket
import subprocess
from contextlib import closing

import yaml

from bench.testbed import open_namespace
from bench.ztunnel import zds
from bench.ztunnel.contender import settings
from bench.ztunnel.workloads import entry
from tests.lab.site import PATIENCE, PROGRAMS


class Ztunnels:
    def __init__(self, site, certificates, workloads, binary, folder):
        self._site = site
        self._connections = {}
        xds_file = folder / "workloads.yaml"
        xds_file.write_text(yaml.safe_dump({"workloads": list(map(entry, workloads)), "policies": [], "services": []}))
        keep = site.resources.enter_context
        for node in {workload.node for workload in workloads}:
            zds_path = folder / f"{node}.sock"
            listener = keep(zds.listen(zds_path, PATIENCE))
            ca_address = keep(certificates.serving(site.lab.open_socket(node, socket.AF_INET, socket.SOCK_STREAM)))
            variables = PROGRAMS | settings(node, zds_path, xds_file, ca_address, certificates.trust_file)
            with (folder / f"{node}.log").open("w") as log:
                process = keep(subprocess.Popen(site.command(node, binary), env=variables, stdout=log, stderr=log))
            site.resources.callback(process.kill)
            connection = self._connections[node] = keep(listener.accept()[0])
            connection.settimeout(PATIENCE)
            zds.await_hello(connection)
            zds.end_snapshot(connection)

    def add(self, workload):
        with closing(open_namespace(self._site.lab, workload.uid)) as namespace:
            zds.add_workload(self._connections[workload.node], workload, namespace.path)

    def remove(self, workload):
        zds.remove_workload(self._connections[workload.node], workload)
