import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests import manifests as m
from watchword.kube.resources import CLUSTER_VIEW, CONTROLLERS


@pytest.fixture(name="cluster")
def mock_cluster(watchword):
    """An API server on loopback. `answers` gives the items, or the status, for a path. Other kinds are not found."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = answers.get(urlsplit(self.path).path, 404)
            self.send_response(answer if isinstance(answer, int) else 200)
            self.end_headers()
            body = {"metadata": {}, "items": answer, "resources": answer, "groups": answer}
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    answers = {resource.path(): [] for resource in (*CLUSTER_VIEW, *CONTROLLERS)}
    answers |= {"/api/v1/pods": [m.pod("shop/db")], "/api/v1/configmaps": []}
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        clusters = [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}]
        contexts = [{"name": "test", "context": {"cluster": "test"}}]
        Path("kubeconfig").write_text(
            json.dumps({"clusters": clusters, "contexts": contexts, "current-context": "test"})
        )
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield answers
        server.shutdown()
