"""From a user's files to packed rows of tokens.

The steps are ``files``, ``conversations``, ``template``, ``tokens`` and ``rows``, a package each.
``prepare.py`` runs them once, and ``cache.py`` keeps the rows on disk for later jobs.
"""
