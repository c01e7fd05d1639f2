"""``eval --endpoint``: measuring a running vLLM, SGLang or llama.cpp.

``client`` speaks HTTP, ``engines`` knows each server's forms, and ``counters`` checks its metrics
against our requests. ``load`` sends the traffic. ``causes`` compares the outcome with that of
``decoder``, our own. ``runner`` puts these together, into the figures of ``report``.
"""
