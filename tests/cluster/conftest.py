import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests import manifests as m
from tests.cluster.harness.cluster import Cluster
from tests.cluster.harness.tools import require_cluster
from tests.cluster.mesh import Mesh


@pytest.fixture(scope="session")
def new_mesh():
    """Starts a cluster that has the image, with Watchword not yet installed."""
    require_cluster()
    subprocess.run([m.ROOT / "scripts/image"], check=True)

    @contextmanager
    def start(**options):
        with Cluster(**options) as kubernetes:
            kubernetes.import_image(m.ROOT / "dist/watchword-image.tar")
            mesh = Mesh(kubernetes)
            with mesh.resources:
                yield mesh

    return start


@pytest.fixture(autouse=True)
def _close_sockets(request):
    """A cluster outlasts each test, and its sockets must not."""
    mesh = request.getfixturevalue("mesh") if "mesh" in request.fixturenames else None
    yield
    if mesh:
        mesh.resources.close()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two groups of about equal length run side by side, each with one cluster at a time."""
    here = Path(__file__).parent
    for item in items:
        if item.path.is_relative_to(here):
            item.add_marker(pytest.mark.xdist_group("operation" if item.path.parent.name == "operation" else "others"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and (mesh := getattr(item, "funcargs", {}).get("mesh")):
        notable = [line for line in mesh.logs() if line.get("level") != "info"]
        report.sections.append(("Watchword's warnings and errors", "\n".join(map(str, notable[-12:]))))
    return report
