"""Having the target write the responses that a drafter trains on.

A *job* here is a generation job: the work of answering one file of prompts, however many launches
that takes. The module ``job`` is the way in. It reads a ``prompt_file``, takes its
``conversations`` turn by turn through the ``backend`` that the ``generator`` provides, and records
each result in the ``journal``.
"""
