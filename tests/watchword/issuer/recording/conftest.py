import pytest

from tests.watchword.issuer.recording.server import Server


@pytest.fixture
def server():
    server = Server()
    server.add_pods("a", "shop/web", "lab/probe")
    server.add_pods("b", "shop/db", "pay/api")
    return server
