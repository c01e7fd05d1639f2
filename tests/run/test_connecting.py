"""A job times its links at the start, and names one that is slow or cannot connect."""

import re
import socket
import time
from functools import partial

import pytest
import torch.distributed as dist

from ds_dflash.distributed.link_timing import LinkTimer
from ds_dflash.distributed.links import Link, Links
from ds_dflash.run.rank import Rank
from tests.faults import errors, hang, on_hosts, remember, throw, together
from tests.jobs import Job, distance, final_weights, join_ranks

FIRST, SECOND = (f"{socket.gethostname()} (node {node})" for node in (0, 1))
REASON = "NCCL error: socketStartConnect: No route to host"


def test_every_link_and_the_gradient_exchange_are_timed(train):
    job = train(8)
    (line,) = re.findall(r"^links +(.*)", job.output, re.MULTILINE)
    assert re.fullmatch(r"15 within a host at [\d. to]+ GB/s; gradient exchange at [\d.]+ GB/s", line)
    assert "where the fastest" not in job.output
    log = (job.folder / "logs/rank-0.log").read_text()
    timed = re.findall(r"the link from rank (\d) .* to rank (\d) .* moves", log)
    assert sorted(timed) == [(sender, receiver) for sender in "34567" for receiver in "012"]
    assert 0 < job.metric("links/within_host_min_gb_per_s")[0] <= job.metric("links/within_host_median_gb_per_s")[0]
    assert job.metric("links/gradients_gb_per_s")[0] > 0


def test_one_rank_has_no_links_to_report(train):
    assert "GB/s" not in train(1).output


def test_ranks_that_are_placed_by_their_rails_give_the_weights_of_one_host(train, run_config, tmp_path):
    zero2 = "deepspeed={zero_optimization: {stage: 2}}"
    job = Job(run_config, tmp_path / "out", 6, ("topology.target_ranks=4", zero2), on_hosts((0, 0, 0, 1, 1, 1)))
    job.start().wait()
    assert f"{SECOND}: drafters [3], targets [4, 5]" in job.output
    assert re.search("links +4 within a host at [^;]*; gradient exchange", job.output)
    assert distance(final_weights(job.folder), final_weights(train(4, "topology.target_ranks=2", zero2).folder)) == 0


def with_given_rates(rank):
    """The links are really timed. Rank 2's then seems slow each time, and rank 3's only the first."""
    real = LinkTimer.time_links
    given = iter([{(1, 0): 2e9, (2, 0): 1e6, (3, 0): 1e6}, {(2, 0): 2e6, (3, 0): 1e9}])

    def time_links(self, key, pairs):
        rates = next(given)
        return {pair: rates[pair] for pair in real(self, key, pairs)}

    LinkTimer.time_links = time_links


def test_a_link_that_is_slow_twice_is_named_and_the_job_goes_on(train):
    job = train(4, "train.max_steps=1", hook=with_given_rates)
    host = socket.gethostname()
    assert re.findall("warning: the link.*", job.output) == [
        f"warning: the link from rank 2 on {host} to rank 0 on {host} moves 0.002 GB/s, "
        "where the fastest within a host moves 2."
    ]


def fail_unseen(rank):
    """As with an error in NCCL's own thread, the call never returns."""
    Links.nccl_error = lambda _: REASON
    time.sleep(3600)


def on_the_first_transfer(victim, action, rank):
    own_rank = remember(Rank)
    if rank == victim:
        Link.transfer = lambda *_: action(own_rank())


@pytest.mark.parametrize(
    ("action", "verb", "ending"),
    [
        (partial(throw, error=dist.DistBackendError(REASON)), "failed while", f": DistBackendError: {REASON}"),
        (fail_unseen, "failed while", f": {REASON}"),
        (hang, "is stuck:", " took over 180 s (failure.connect_timeout_s)."),
    ],
    ids=["raised", "unseen", "silent"],
)
def test_a_link_that_cannot_connect_is_named_before_any_response(run_config, tmp_path, action, verb, ending):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "a"}\n')
    hook = together(on_hosts((0, 0, 1)), partial(on_the_first_transfer, 2, action))
    job = Job(run_config, tmp_path / "out", 3, (f"data.prompts={prompts}",), hook).start()
    assert all(join_ranks([process])[0] for process in job.processes)
    link = f"the link from rank 2 on {SECOND} to rank 0 on {FIRST}"
    assert errors(job.output) == 2 * [f"Rank 2 (target) on {SECOND} {verb} connecting {link}{ending}"]
    assert not list(job.folder.glob("*responses*"))
