"""Who is blamed, given what each rank last said."""

from ds_dflash.distributed.verdict import Member, Status, judge, judge_broken_link

MEMBERS = [Member(node, host, 0, "127.0.0.1") for node, host in ((0, "a"), (0, "a"), (1, "b"))]
LIMITS = {"failure.timeout_s": 100, "failure.silence_timeout_s": 10, "warmup.timeout_s": 1000}


def working(age, limit="failure.timeout_s"):
    return Status("target", "working", limit, age)


def waiting(age):
    return Status("drafter", "waiting", None, age)


def verdict(*statuses, dead=(), silences=(0, 0, 0)):
    return judge(MEMBERS, statuses, dead, silences, LIMITS)


def test_ranks_may_wait_for_as_long_as_another_works_within_its_own_limit():
    assert verdict(waiting(900), waiting(900), working(900, "warmup.timeout_s")) is None


def test_the_rank_that_works_is_blamed_and_not_those_that_have_waited_longer():
    outcome = verdict(waiting(500), waiting(500), working(101))
    assert outcome.message == "Rank 2 (target) on b is stuck: working took over 100 s (failure.timeout_s)."
    assert not outcome.lost


def test_of_two_late_ranks_the_first_to_be_late_is_blamed():
    assert verdict(working(101), working(150), waiting(200)).culprit == 1


def test_a_deadlock_needs_every_rank_to_have_waited_too_long():
    assert verdict(waiting(500), waiting(500), waiting(99)) is None
    assert "no rank has moved for 100 s" in verdict(waiting(500), waiting(500), waiting(101)).message


def test_death_explains_silence_and_silence_explains_lateness():
    statuses = working(500), waiting(1), waiting(1)
    silent, dead = verdict(*statuses, silences=(0, 11, 0)), verdict(*statuses, silences=(0, 11, 0), dead=[2])
    assert (silent.culprit, silent.lost, dead.culprit, dead.lost) == (1, True, 2, True)


def test_a_broken_link_is_blamed_once_all_ranks_are_known_to_have_outlived_it():
    def broken(age, silences):
        return judge_broken_link(MEMBERS, [waiting(1)] * 3, silences, "the reason", age)

    assert broken(0.3, (0, 0, 0)) is None
    assert broken(1, (0, 0.2, 0.2)).message == "the reason"
    assert broken(3, (0, 0.2, 2.9)) is None
    outcome = broken(6, (0, 0.2, 5.9))
    assert outcome.message == "Rank 2 (drafter) on b died or was cut off while waiting.\nthe reason"
    assert (outcome.culprit, outcome.lost) == (2, True)
