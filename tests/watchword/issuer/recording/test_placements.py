"""How much the issuer remembers of the pods that have gone."""

import tracemalloc

from policy.objects import Ref
from watchword.issuer.recording.placements import PlacedPod, Placements


def come_and_go(placements, node, namespace, workload):
    ref = Ref("Pod", namespace, workload)
    placements.update({ref: PlacedPod(node, f"{namespace}/{workload} as default", "")})
    placements.update({ref: None})


async def test_a_namespace_cannot_make_the_issuer_forget_anothers_pods():
    placements = Placements()
    come_and_go(placements, "a", "shop", "job")
    for number in range(5000):
        come_and_go(placements, "a", "lab", f"w{number}")
    subjects = placements.subjects("a")
    assert (subjects[0], subjects[-1]) == ("lab/w4999 as default", "shop/job as default")
    assert "lab/w0 as default" not in subjects


async def test_pods_on_made_up_nodes_take_bounded_memory():
    placements, used = Placements(), []
    tracemalloc.start()
    try:
        for prefix in "ab":
            for number in range(5000):
                come_and_go(placements, f"{prefix}{number}", "lab", "probe")
            used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert used[1] < 1.3 * used[0]
