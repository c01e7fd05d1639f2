"""Reading a source's files as records. A new file format is added in ``formats.py``."""
