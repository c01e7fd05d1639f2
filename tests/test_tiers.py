"""The rule by which a test is slow without a mark."""

from tests import jobs, tiers
from tests.launches import Launched


def through_a_module(config):
    return jobs.Job(config, config.parent).start()


def in_a_comprehension(configs):
    return [Launched(config, config.parent, [1]) for config in configs]


def only_reading(folder):
    return jobs.final_weights(folder)


def test_processes_are_found_through_helpers():
    assert tiers.starts_processes(through_a_module)
    assert tiers.starts_processes(in_a_comprehension)
    assert not tiers.starts_processes(only_reading)
