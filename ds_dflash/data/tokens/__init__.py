"""From records to token ids, with a flag on each token that the target wrote."""
