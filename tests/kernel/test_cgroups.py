from pathlib import PurePosixPath

from kernel.cgroups import cgroups_of


def test_a_cgroups_name_cannot_forge_a_line(tmp_path):
    (tmp_path / "cgroup").write_bytes(b"3:cpu:/a\x0bb\n0::/kubepods/a\r0::/system.slice\n")
    assert cgroups_of(tmp_path) == {"cpu": PurePosixPath("/a\vb"), "": PurePosixPath("/kubepods/a\r0::/system.slice")}
