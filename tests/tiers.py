"""Which tests are slow without a mark: those that start ranks or another program.

A new process spends seconds on importing torch, and a job of several ranks more on joining them.
"""

import functools
import inspect

STARTS_PROCESSES = {"start_ranks", "subprocess"}


def _names(code):
    """The global and attribute names that the code uses, with those of its inner functions."""
    names = set(code.co_names)
    for constant in filter(inspect.iscode, code.co_consts):
        names |= _names(constant)
    return names


def _functions(value):
    """The function, or the methods of the class, if it is defined under tests/."""
    if callable(value) and hasattr(value, "cache_info"):
        value = inspect.unwrap(value)
    if not inspect.isclass(value) and not inspect.isfunction(value):
        return []
    if not value.__module__.startswith("tests."):
        return []
    members = vars(value).values() if inspect.isclass(value) else [value]
    return [inspect.unwrap(member) for member in members if inspect.isfunction(member)]


@functools.cache
def starts_processes(function):
    """Whether the test or fixture does, itself or through the helpers under tests/ that it names."""
    seen = set()
    pending = _functions(function)
    while pending:
        current = pending.pop()
        if current in seen:
            continue
        seen.add(current)
        names = _names(current.__code__)
        if names & STARTS_PROCESSES:
            return True
        scopes = [current.__globals__]
        scopes += [vars(value) for value in map(current.__globals__.get, names) if inspect.ismodule(value)]
        for scope in scopes:
            for name in names & scope.keys():
                pending += _functions(scope[name])
    return False
