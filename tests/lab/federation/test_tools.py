"""The commands that have to do with both a lab and federation."""

import json

import pytest
from click.testing import CliRunner

from identity.bundle_text import read_bundle
from identity.svid import named_identity
from tests import manifests as m
from tests.federated import partner
from watchword.cli.main import main
from watchword.errors import WatchwordError
from watchword.lab.client import Lab
from watchword.lab.protocol import LabOptions


def watchword(*arguments, stdin=None):
    return CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)


def test_a_live_run_names_the_rows_that_it_cannot_probe():
    result = watchword("verify", "--live", m.ROOT / "examples/federation", "-o", "json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["rows"], report["mismatches"]) == (0, 10, [])
    assert [each["line"] for each in report["notProbed"]] == list(range(2, 9))
    assert result.stderr.count("cannot play a foreign identity") == 7


def test_a_lab_shows_its_root_and_refuses_ambient_pods_under_another_name():
    ambient = partner()
    ambient["spec"]["ambient"] = True
    with Lab.temporary(LabOptions("ours.example", 3600)) as lab:
        [root] = read_bundle("ours.example", watchword("ca", "bundle", "--lab", lab.name).stdout_bytes).roots
        assert named_identity(root).trust_domain == "ours.example"
        result = watchword("lab", "apply", "--name", lab.name, "-f", "-", stdin=json.dumps(ambient))
        assert (result.exit_code, "metadata.name" in result.stderr, lab.describe().documents) == (2, True, [])

        # Past the command, it is the agents that refuse, and they keep what they had.
        lab.apply([m.node("a"), partner()])
        with pytest.raises(WatchwordError, match=r"metadata\.name"):
            lab.apply([m.node("a"), ambient])
        assert "partner.example   198.51.100.0/24" in watchword("status", "--lab", lab.name).stdout
