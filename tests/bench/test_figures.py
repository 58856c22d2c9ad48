import re
from xml.etree import ElementTree

import pytest

from bench import docs, report
from bench.chart import chart
from bench.errors import BenchError
from bench.figures import FIGURES, completed
from bench.ratios import Ratio, every_ratio, paired
from bench.ratios import over_haproxy as ratios
from bench.result import Machine, Result
from bench.targets import HAPROXY_TARGETS, ZTUNNEL_TARGETS
from bench.verdicts import against_ztunnel


def cells(markdown, title):
    [row] = (line for line in markdown.splitlines() if line.startswith(f"| {title}"))
    return [cell.strip() for cell in row.split("|")[2:-1]]


def test_a_ratio_is_the_median_of_the_rounds_own_ratios():
    samples = completed({"throughput": {"none": [20, 20, 20], "haproxy": [4, 5, 100], "watchword": [12, 1, 50]}})
    assert paired(samples, "throughput", "watchword", "haproxy") == Ratio(0.5, 0.2, 3, rounds=3)
    assert ratios(samples) == {"throughput": 0.5}  # the ratio of the medians would be 2.4


def test_a_round_that_noise_swamped_is_left_out_and_the_report_says_so():
    samples = completed({"paced_latency": {"none": [10, 90, 10], "ztunnel": [50, 100, 30], "watchword": [20, 85, 25]}})
    row = cells(report.ztunnel_targets(samples), "added latency")
    assert row == ["0.50 (0.25 to 0.75, in 2 of 3 rounds)", "≤ 0.6", "yes"]


def test_a_target_gets_no_verdict_from_noise():
    samples = completed({"paced_latency": {"none": [10, 90], "ztunnel": [50, 100], "watchword": [20, 85]}})
    assert cells(report.ztunnel_targets(samples), "added latency") == ["lost in noise", "≤ 0.6", ""]


def test_the_kernels_memory_counts_only_beyond_that_with_no_mesh():
    taken = {"idle_memory": {"none": [0], "watchword": [7]}, "idle_slab": {"none": [8], "watchword": [28]}}
    assert completed(taken)["idle_memory_with_kernel"] == {"watchword": [27]}


def test_each_target_against_ztunnel_is_judged_on_its_own_contender_and_direction():
    samples = completed(
        {
            "throughput": {"ztunnel": [10], "watchword": [16], "hbone": [11]},
            "first_reply": {"ztunnel": [10], "watchword": [16]},
            "node_memory": {"ztunnel": [20], "watchword": [65]},
        }
    )
    table = report.ztunnel_targets(samples)
    assert cells(table, "one bulk stream") == ["1.60", "≥ 1.5", "yes"]
    assert cells(table, "over HBONE: one bulk stream") == ["1.10", "≥ 1.2", "no"]
    assert cells(table, "from connect") == ["1.60", "≤ 0.8", "no"]
    assert cells(table, "a node's base memory") == ["65.0 MiB", "≤ 71 MiB", "yes"]
    assert cells(table, "warm connections") == ["not measured", "≥ 1.5", ""]


def test_a_whole_run_judges_every_target_against_ztunnel():
    by_contender = {"none": [1], "ztunnel": [2], "watchword": [3], "hbone": [4]}
    samples = completed({name: by_contender for name in FIGURES if "added" not in name})
    assert [title for title, verdict in against_ztunnel(samples).items() if verdict.met is not None] == [
        *ZTUNNEL_TARGETS
    ]
    assert ratios(samples) == {}


def test_no_handshake_at_all_is_a_figure_and_has_no_ratio():
    samples = completed({"cold_handshakes": {"ztunnel": [9], "watchword": [0]}})
    versions, contenders = {"python": "1", "ztunnel": "1"}, {"ztunnel": {}, "watchword": {}}
    result = Result(Machine("any", 2, "6.1", 0), versions, 1, 2, 0, contenders, samples)
    assert cells(report.table(result), "Handshakes") == ["9.00", "0.00", ""]
    assert every_ratio(samples, "watchword") == {}


def test_added_latency_is_over_no_mesh_in_the_same_round():
    samples = completed({"latency": {"none": [10, 50, 20], "haproxy": [110, 150, 120], "watchword": [60, 100, 90]}})
    assert samples["added_latency"] == {"haproxy": [100, 100, 100], "watchword": [50, 50, 70]}
    assert ratios(samples) == {"added_latency": 0.5}


def test_a_whole_run_has_exactly_the_six_ratios():
    taken = {name: {"none": [1], "haproxy": [2], "watchword": [3]} for name in FIGURES if "added" not in name}
    assert list(ratios(completed(taken))) == [
        *("throughput", "cpu_per_byte", "added_latency", "requests", "connections", "idle_memory")
    ]


def test_there_is_no_ratio_without_the_contenders_that_it_needs():
    assert ratios(completed({"requests": {"watchword": [1]}, "latency": {"haproxy": [2], "watchword": [3]}})) == {}


def test_noise_that_makes_a_cost_negative_does_not_meet_a_target():
    with pytest.raises(BenchError, match="too busy"):
        ratios(completed({"latency": {"none": [90], "haproxy": [100], "watchword": [80]}}))


@pytest.mark.parametrize("ours", [[27, 28, 26], [30, 31, 30]])
def test_a_round_trip_no_slower_than_with_no_mesh_is_reported_as_adding_nothing(ours):
    samples = completed({"latency": {"none": [30, 31, 30], "haproxy": [80, 82, 81], "watchword": ours}})
    assert ratios(samples) == {"added_latency": 0}
    versions = dict.fromkeys(("python", "haproxy", "haproxy_openssl"), "1")
    contenders = {name: {} for name in samples["latency"]}
    result = Result(Machine("any", 2, "6.1", 0), versions, 3, 2, 0, contenders, samples, ratios(samples))
    assert cells(report.table(result), "Added latency")[-2:] == ["0.00 (0.00 to 0.00)", "≤ 0.7, met"]
    assert "busy poll" in " ".join(report.table(result).split())
    assert "0.00\nahead" in "".join(ElementTree.fromstring(chart(result.ratios)).itertext())


@pytest.mark.parametrize(
    "taken",
    [
        {"latency": {"none": [90], "haproxy": [85], "watchword": [95]}},
        {"idle_memory": {"haproxy": [50], "watchword": [-1]}},
    ],
)
def test_no_other_cost_may_be_negative(taken):
    with pytest.raises(BenchError, match="too busy"):
        ratios(completed(taken))


def test_the_chart_judges_each_ratio_in_its_own_direction():
    words = "".join(ElementTree.fromstring(chart(dict.fromkeys(HAPROXY_TARGETS, 1.5))).itertext())
    assert re.findall("ahead|behind", words) == ["ahead", "behind", "behind", "ahead", "ahead", "behind"]


def test_hbone_has_ratios_of_its_own_and_no_verdict():
    samples = completed({"requests": {"haproxy": [10], "watchword": [20], "hbone": [3]}})
    assert (ratios(samples), ratios(samples, "hbone")) == ({"requests": 2}, {"requests": 0.3})
    words = "".join(ElementTree.fromstring(chart(ratios(samples), ratios(samples, "hbone"))).itertext())
    assert [words.count(each) for each in ("0.30", "ahead", "behind")] == [1, 1, 0]


def test_the_docs_get_the_figures_without_the_targets():
    printed = "| what | target | figure | met |\n|---|---|---|---|\n| a | ≤ 5 | 7 | no |\n\nNotes."
    assert docs.without_targets(printed) == "| what | figure |\n|---|---|\n| a | 7 |\n\nNotes."


def test_only_the_marked_part_of_a_page_is_rewritten(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("above\n<!-- table -->\nold\n<!-- end of table -->\nbelow\n")
    docs.rewrite_section(page, "table", "new")
    assert page.read_text() == "above\n<!-- table -->\n\nnew\n\n<!-- end of table -->\nbelow\n"
    with pytest.raises(BenchError):
        docs.rewrite_section(page, "other", "new")
