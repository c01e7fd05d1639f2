"""From a user's files to packed rows of tokens.

The steps are ``files``, ``conversations``, ``template``, ``tokens`` and ``rows``, a package each.
``prepare`` runs them once, and keeps the result in the ``cache``.
"""
