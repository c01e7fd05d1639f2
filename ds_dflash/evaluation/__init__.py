"""Speculative decoding and the figures that it yields."""
