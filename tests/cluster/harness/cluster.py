"""A cluster as the tests use it.

The API server is at 10.99.0.1:6443 on the host "cp". The Nth node is 10.99.0.(10+N), with pods in 10.244.N.0/24;
Services are in 10.96.0.0/16. No link leads to the machine's own network. Every node has the image BUSYBOX.
"""

import json
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from kernel.netns import NetworkNamespace
from tests.cluster.harness.tools import ensure_tools

CONTROL_PLANE = "cp"
BUSYBOX = "localhost/busybox:1"
PATIENCE = 90  # for the API server to start or stop on a busy machine
LONGEST_COMMAND = 600  # longer than helm's own timeout, whose message says more


class Cluster:
    def __init__(self, proxy="nftables", cni="ptp", nodes=("a", "b")):
        assert proxy in ("nftables", "iptables")
        assert cni in ("ptp", "bridge")
        self.proxy, self.cni, self.nodes = proxy, cni, tuple(nodes)
        self._resources = ExitStack()

    def __enter__(self):
        path = ensure_tools()
        self.directory = Path(tempfile.mkdtemp(prefix="watchword-cluster-"))
        # A proxy named in the environment could not be reached from inside.
        inherited = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        self._environment = inherited | {"PATH": path, "KUBECONFIG": str(self.directory / "pki/admin.conf")}
        for kind in ("CACHE", "CONFIG", "DATA"):
            self._environment[f"HELM_{kind}_HOME"] = str(self.directory / "helm")
        with ExitStack() as resources:
            output = resources.enter_context(tempfile.TemporaryFile("a+"))
            holder = subprocess.Popen(
                [Path(__file__).with_name("hold.sh"), self.directory, self.proxy, self.cni, *self.nodes],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=self._environment,
                start_new_session=True,  # Ctrl-C must not end the process that cleans up
            )
            resources.callback(_take_down, holder, output)
            if holder.stdout.readline() != b"0\n":
                raise RuntimeError(f"the cluster did not start:\n{_whole(output)}\n{self._ends_of_logs()}")
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *_):
        self._resources.close()

    def kubectl(self, *args, stdin=None, check=True):
        return self._run(self.directory / "kubectl", *args, stdin=stdin, check=check)

    def get(self, *args):
        return json.loads(self.kubectl("get", *args, "-o", "json").stdout)

    def apply(self, *documents):
        listed = {"apiVersion": "v1", "kind": "List", "items": documents}
        return self.kubectl("apply", "-f", "-", stdin=json.dumps(listed))

    def helm(self, *args, check=True):
        return self._run("nsenter", "-t", self._init(CONTROL_PLANE), "-n", "helm", *args, check=check)

    def on(self, host, *command, stdin=None, check=True):
        """Runs a command on a node or on "cp". It sees the machine's files, but the host's /run, /var/lib and /etc."""
        return self._run(self.directory / "on", host, *command, stdin=stdin, check=check)

    def namespace(self, host):
        """Closed with the cluster, if not before."""
        return self._hold(f"/proc/{self._init(host)}/ns/net")

    def pod_namespace(self, pod):
        """Of "namespace/name", whose sandbox must be running. Closed with the cluster, if not before."""
        namespace, _, name = pod.partition("/")
        found = self.get("pod", "-n", namespace, name)
        node, uid = found["spec"]["nodeName"], found["metadata"]["uid"]
        wanted = f'labels."io.kubernetes.pod.uid"=={uid},labels."io.cri-containerd.kind"==sandbox'
        sandboxes = self._ctr(node, "containers", "list", "--quiet", wanted).split()
        for task, pid, state in map(str.split, self._ctr(node, "tasks", "list").splitlines()):
            if task in sandboxes and state == "RUNNING":
                # The number is the node's own, so it is looked up in the node's /proc.
                return self._hold(f"/proc/{self._init(node)}/root/proc/{pid}/ns/net")
        raise LookupError(f"{pod} has no running sandbox on {node}")

    def import_image(self, tar):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda node: self._ctr(node, "images", "import", Path(tar).resolve()), self.nodes))

    def give_kubelet_a_new_cgroup(self, node):
        """As systemd does whenever it starts one. Until then the kubelet is in the node's root cgroup."""
        script = """
            cgroup=$(mktemp -d -p "$(findmnt -rn -t cgroup2 -o TARGET | head -1)" kubelet.XXXX)
            cat /run/kubelet.pid >"$cgroup/cgroup.procs"
        """
        self.on(node, "sh", "-ec", script)

    def stop_api_server(self):
        """As in a crash: asked politely, it would go on serving its watches for a minute."""
        self._kill("kube-apiserver")

    def stop_controller_manager(self):
        """Among much else, it deletes the pods of nodes that do not exist."""
        self._kill("kube-controller-manager")

    def start_api_server(self):
        self._run(self.directory / CONTROL_PLANE / "start-kube-apiserver")
        _wait_until(lambda: self.kubectl("get", "--raw", "/readyz", check=False).returncode == 0, "start")

    @contextmanager
    def api_server_stopped(self):
        """Starts it again even after a failure, so that the tests which share this cluster can go on."""
        self.stop_api_server()
        try:
            yield
        finally:
            self.start_api_server()

    def start_daemon(self, host, program):
        """Again, after it has ended."""
        self._run(self.directory / host / f"start-{program}")

    def back_up_etcd(self):
        backup = self.directory / "etcd-backup.db"
        self.on(CONTROL_PLANE, "etcdctl", "snapshot", "save", backup)
        return backup

    def restore_etcd(self, backup):
        """As Kubernetes' manual has it: stop the API server, restore, and start it again."""
        self.stop_api_server()
        self._kill("etcd")
        self.on(CONTROL_PLANE, "rm", "-r", "/run/etcd")
        self.on(CONTROL_PLANE, "etcdctl", "snapshot", "restore", backup, "--data-dir", "/run/etcd")
        self._run(self.directory / CONTROL_PLANE / "start-etcd")
        self.start_api_server()

    def _kill(self, program):
        pid = self.on(CONTROL_PLANE, "cat", f"/run/{program}.pid").stdout.strip()
        self.on(CONTROL_PLANE, "kill", "-KILL", pid)
        _wait_until(lambda: self.on(CONTROL_PLANE, "test", "-e", f"/proc/{pid}", check=False).returncode, "stop")

    def _run(self, *command, stdin=None, check=True):
        words = [str(word) for word in command]
        result = subprocess.run(
            words, input=stdin or "", text=True, capture_output=True, env=self._environment, timeout=LONGEST_COMMAND
        )
        if check and result.returncode:
            error = subprocess.CalledProcessError(result.returncode, words, result.stdout, result.stderr)
            error.add_note(result.stderr or result.stdout)
            raise error
        return result

    def _ctr(self, node, *args):
        return self.on(node, "ctr", "-n", "k8s.io", *args).stdout

    def _init(self, host):
        return (self.directory / host / "init").read_text().split()[0]

    def _hold(self, path):
        return self._resources.enter_context(closing(NetworkNamespace(path)))

    def _ends_of_logs(self):
        logs = sorted(self.directory.glob("log/*"))
        return "\n".join(f"--- {log.name}\n{log.read_text(errors='replace')[-1000:]}" for log in logs)


def _take_down(holder, output):
    holder.communicate()
    if holder.returncode:
        raise RuntimeError(f"the cluster did not stop:\n{_whole(output)}")


def _whole(file):
    file.seek(0)
    return file.read()


def _wait_until(condition, verb):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the API server did not {verb}")
        time.sleep(0.1)
