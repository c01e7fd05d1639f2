"""The files that serving engines load, and the model card."""
