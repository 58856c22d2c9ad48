"""These modules share one installation. A test works in namespaces of its own, and leaves the cluster working."""

import pytest


@pytest.fixture(scope="package")
def mesh(new_mesh):
    with new_mesh() as mesh:
        mesh.install()
        yield mesh
        assert mesh.logs("not JSON") == mesh.logs("connection failed") == []
