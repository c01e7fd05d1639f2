"""Prompts that the target writes itself, for ``data.synthetic_prompts``.

A *try* is one attempt at a prompt. It depends only on its method and its number, so any rank can
make any try, and the prompts are the first good tries in the order of their numbers.

    briefs.py      what a try is to be like: real examples, or a task and a topic
    methods.py     how the target is made to write a user's turn
    faults.py      why a written turn is of no use
    selection.py   which tries become prompts, and when a method has failed
    store.py       the stored tries, and prompts.jsonl
    loop.py        which tries a rank makes
    job.py         the whole work, from the config to the file
"""
