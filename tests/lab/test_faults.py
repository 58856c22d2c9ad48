"""The faults that a lab can inflict, beside those of its agents."""

import select

from identity.authority import CertificateAuthority
from tests.lab.site import eventually, is_cut, read, two_pods


def test_a_partition_loses_packets_until_it_heals_and_a_replaced_root_reaches_every_agent(site):
    site.apply(*two_pods())
    client, server = site.connect()
    site.lab.partition("node-a")
    client.sendall(b"late")
    assert not select.select([server], [], [], 0.3)[0]
    site.lab.partition()
    assert read(server, 4) == b"late"

    site.lab.replace_authority(CertificateAuthority.generate("cluster.local").to_pem())
    eventually(lambda: len(site.logs("CA changed")) == 2)
    assert site.works()
    assert is_cut(client)
