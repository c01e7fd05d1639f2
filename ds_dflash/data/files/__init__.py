"""From the name of a source to its records, whatever the file format."""
