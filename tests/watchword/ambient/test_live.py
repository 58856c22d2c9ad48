"""`verify --live` beside Istio, in a lab that runs no ztunnel."""

import json
from pathlib import Path

from tests.federated import local_domain
from tests.platforms import every_platform
from tests.watchword.ambient.meshes import CACHE, DB, JOB, WEB, meshes


@every_platform
def test_only_the_rows_that_need_ztunnel_are_not_probed(watchword):
    offline = [f"{WEB} {DB} TCP 5432 allow yes", f"{DB} {WEB} TCP 8080 allow yes", f"{CACHE} {DB} TCP 5432 allow"]
    probed = [f"{JOB} {WEB} TCP 8080 allow yes", f"{JOB} {WEB} TCP 15008 deny", f"{WEB} {DB} UDP 53 allow no"]
    Path("expect.tsv").write_text("\n".join(["from to protocol port verdict mtls", *offline, *probed]))
    Path("all.json").write_text(json.dumps([*meshes(old="audit"), local_domain()]))
    result = watchword("verify", "--live", ".", "-o", "json")
    report = json.loads(result.stdout)
    assert (report["mismatches"], [row["line"] for row in report["notProbed"]]) == ([], [2, 3, 4])
    assert result.stderr.count("a lab runs no ztunnel") == len(offline)
