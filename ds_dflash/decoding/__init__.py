"""An inference engine for plain and speculative decoding, of one sequence or of hundreds.

``engine.Engine`` is the way in. Its ``Scheduler`` gives each running request a *batch slot* and
pages of the KV cache. Its ``ModelRunner`` prefills prompts and runs *rounds* of decoding. In a
round, each sequence gets the accepted tokens of a draft, if there is a drafter, and one more.
"""
