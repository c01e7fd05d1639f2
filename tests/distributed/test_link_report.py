"""The verdict on the links, from given rates."""

import pytest

from ds_dflash.distributed.link_report import LinkReport
from ds_dflash.distributed.verdict import Member

MEMBERS = [Member(rank // 4, f"gpu-{'abc'[rank // 4]}", 0, "") for rank in range(12)]
HEALTHY = {(2, 0): 80, (3, 1): 74, (4, 0): 3, (5, 1): 2.5, (6, 0): 2.8}


def report_of(gb_per_s, device="cuda", shares_gpu=False):
    report = LinkReport(MEMBERS, device, shares_gpu)
    report.add({pair: rate * 1e9 for pair, rate in gb_per_s.items()})
    return report


@pytest.mark.parametrize(
    ("rates", "slow"),
    [
        ({}, []),
        ({(3, 1): 3}, [(3, 1)]),
        ({(5, 1): 0.11}, [(5, 1)]),
        ({(5, 1): 1}, []),
        ({(2, 0): 300, (3, 1): 20}, []),
        ({(8, 0): 0.4, (8, 1): 0.1, (9, 0): 0.3, (9, 1): 0.2}, [(8, 1), (9, 1), (9, 0), (8, 0)]),
    ],
    ids=["slower across hosts", "within", "across", "a little slower", "fast enough", "most links of a bad host"],
)
def test_a_link_is_slow_only_against_its_like(rates, slow):
    report = report_of(HEALTHY | rates)
    assert report.slow(list(report.rates)) == slow


@pytest.mark.parametrize(("device", "shares_gpu", "rate"), [("cuda", True, 0.001), ("cpu", False, 0.1)])
def test_ranks_that_take_turns_on_a_gpu_or_on_cores_raise_no_alarm(device, shares_gpu, rate):
    report = report_of({(2, 0): 4, (3, 1): rate}, device, shares_gpu)
    assert report.slow(list(report.rates)) == []


def test_a_link_keeps_its_best_timing():
    report = report_of(HEALTHY | {(3, 1): 1})
    report.add({(3, 1): 70e9, (2, 0): 1e9})
    assert report.slow(list(report.rates)) == []


def test_the_report_names_both_ends_of_a_slow_link():
    report = report_of(HEALTHY | {(3, 1): 123.4, (5, 1): 0.1149})
    report.gradient_rate = 41e9
    assert report.summary() == (
        "2 within a host at 80 to 120 GB/s; 3 across hosts at 0.11 to 3 GB/s; gradient exchange at 41 GB/s"
    )
    assert report.warnings(report.slow(list(report.rates))) == [
        "the link from rank 5 on gpu-b to rank 1 on gpu-a moves 0.11 GB/s, where the fastest across hosts moves 3."
    ]
    assert report.metrics() == pytest.approx(
        {
            "links/within_host_min_gb_per_s": 80,
            "links/within_host_median_gb_per_s": 101.7,
            "links/across_hosts_min_gb_per_s": 0.1149,
            "links/across_hosts_median_gb_per_s": 2.8,
            "links/gradients_gb_per_s": 41,
        }
    )


def test_of_many_slow_links_only_the_slowest_are_named():
    report = report_of(HEALTHY | {(sender, receiver): 0.1 for sender in range(8, 12) for receiver in range(2)})
    warnings = report.warnings(report.slow(list(report.rates)))
    assert len(warnings) == 4
    assert "8 links are slow in all" in warnings[-1]
