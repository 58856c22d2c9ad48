"""`watchword status` and `watchword quarantine`, on the agents' real reports."""

import json

from tests.cluster.mesh import SLOW, pod
from tests.lab.site import eventually, is_cut, talks

SUSPECT, SERVER, NEIGHBOUR = "jail/suspect", "jail/server", "jail/neighbour"


def as_json(mesh, *arguments):
    result = mesh.watchword(*arguments, "-o", "json", check=False)
    assert result.stderr == ""
    return result.returncode, json.loads(result.stdout)


def test_a_quarantine_cuts_and_denies_one_account_counts_the_nodes_and_is_lifted(mesh):
    mesh.start("jail", "audit", *pod(SUSPECT, "a"), *pod(NEIGHBOUR, "a"), *pod(SERVER, "b"))
    eventually(lambda: all(mesh.logs("pod enrolled", pod=each) for each in (SUSPECT, NEIGHBOUR, SERVER)))
    mesh.kubectl("label", "pod", "-n", "jail", "neighbour", "watchword.dev/mesh=enforce")
    outward, inward, bystander = (
        mesh.connect(*ends) for ends in ((SUSPECT, SERVER), (SERVER, SUSPECT), (NEIGHBOUR, SERVER))
    )
    assert all(talks(*each) for each in (outward, inward, bystander))

    with mesh.agent_frozen("a"):
        code, found = as_json(mesh, "quarantine", SUSPECT, "--timeout", "3s")
        assert (code, found["changed"], "a" in found["awaited"]) == (1, True, True)
        # The suspect's own node has done nothing, and its peers shut it out all the same.
        eventually(lambda: mesh.logs("connection", outcome="cut", node="b", policy="quarantine.peers.jail.suspect"))
        assert is_cut(outward[1])
        assert is_cut(inward[0])

    said = mesh.watchword("quarantine", SUSPECT, "--timeout", f"{SLOW}s").stdout
    assert "was already written. It is enforced on 2 of 2 nodes." in said
    assert "API token still works" in said
    assert is_cut(outward[0])
    assert is_cut(inward[1])
    assert mesh.is_refused(SUSPECT, SERVER)
    assert mesh.is_refused(SERVER, SUSPECT)
    assert mesh.dial(SUSPECT, "10.99.0.1", 6443) == "refused"
    assert talks(*bystander)
    assert mesh.works(NEIGHBOUR, SERVER)

    def status_once_ready():
        _, found = as_json(mesh, "status")
        return all(each["ready"] for each in found["nodes"]) and found

    found = eventually(status_once_ready, SLOW)
    assert [(each["name"], each["condition"]["relay"]) for each in found["nodes"]] == [("a", "native"), ("b", "native")]
    assert [(each["serviceAccount"], each["confirmed"]) for each in found["quarantines"]] == [(SUSPECT, ["a", "b"])]
    assert [NEIGHBOUR] in [each["cases"] for each in found["findings"] if "nothing on a pod" in each["problem"]]
    assert not [each for each in found["findings"] if "issuer" in each["problem"] or "quarantine" in each["problem"]]

    weakened = ("clusteridentitypolicy", "quarantine.pods.jail.suspect")
    mesh.kubectl("patch", *weakened, "--type=merge", '--patch={"spec": {"mode": "Audit"}}')
    _, on_host = pod("jail/on-host", "b")
    mesh.kubernetes.apply(on_host | {"spec": on_host["spec"] | {"hostNetwork": True, "serviceAccountName": "suspect"}})
    code, found = as_json(mesh, "quarantine", SUSPECT, "--timeout", f"{SLOW}s")
    assert (code, found["changed"], mesh.kubernetes.get(*weakened)["spec"]["mode"]) == (0, True, "Enforce")
    assert "are not covered: jail/on-host." in " ".join(found["limits"])

    code, found = as_json(mesh, "quarantine", SUSPECT, "--undo", "--timeout", f"{SLOW}s")
    assert (code, found["confirmed"], found["awaited"]) == (0, ["a", "b"], {})
    assert mesh.works(SUSPECT, SERVER)
    assert mesh.works(SERVER, SUSPECT)
    assert mesh.dial(SUSPECT, "10.99.0.1", 6443) == "connected"
    mesh.kubectl("delete", "namespace", "jail", "--wait=false")


def test_a_wrong_name_a_wrong_namespace_and_no_permission_are_each_named(mesh):
    def complaint(*arguments):
        result = mesh.watchword(*arguments, check=False)
        [sentence] = result.stderr.splitlines()
        assert (result.returncode, result.stdout) == (2, "")
        return sentence

    assert complaint("quarantine", "default/defualt").endswith("default/defualt; the nearest is default/default")

    code, found = as_json(mesh, "status", "--system-namespace", "default")
    assert (code, found["findings"][0]["problem"]) == (1, "Watchword is not installed in namespace default")

    config = json.loads(mesh.kubectl("config", "view", "--raw", "--flatten", "-o", "json").stdout)
    config["users"][0]["user"] = {"token": mesh.kubectl("create", "token", "default").stdout.strip()}
    (nobody := mesh.kubernetes.directory / "nobody.conf").write_text(json.dumps(config))
    assert complaint("quarantine", "default/default", "--kubeconfig", nobody).startswith("error: permission is lacking")
