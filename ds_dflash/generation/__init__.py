"""Having the target write the responses that a drafter trains on.

``job`` is the way in. It reads a ``prompt_file``, takes its ``conversations`` turn by turn through
the ``backend`` that the ``generator`` provides, and records each result in the ``journal``.
"""
