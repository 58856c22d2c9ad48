from contextlib import ExitStack

import pytest

from kernel.descriptors import allow_most_descriptors
from tests.lab.site import Site
from watchword.lab.client import Lab
from watchword.lab.protocol import Options

allow_most_descriptors()


@pytest.fixture
def new_site():
    """Starts labs. Afterwards every agent must still be alive and ready, with only JSON and no error in its log."""
    sites = []
    with ExitStack() as stack:

        def start(*, bridged=False, certificate_seconds=3600, observing=False, relays=(), arguments=()):
            options = Options(
                "cluster.local",
                certificate_seconds,
                bridged,
                observing,
                dict(zip(("node-a", "node-b"), relays, strict=False)),
                arguments,
            )
            site = Site(stack.enter_context(Lab.temporary(options)))
            stack.enter_context(site.resources)
            sites.append(site)
            return site

        yield start
        for site in sites:
            if not site.expects_errors:
                assert site.logs(level="error") == []
                for node in site.lab.describe().agent_directories:
                    site.status(node)


@pytest.fixture
def site(new_site):
    return new_site()
