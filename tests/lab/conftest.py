import pytest

from kernel.descriptors import allow_most_descriptors
from tests.lab.site import sites

allow_most_descriptors()


@pytest.fixture
def new_site():
    with sites() as start:
        yield start


@pytest.fixture
def site(new_site):
    return new_site()
