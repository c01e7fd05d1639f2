"""From conversations to packed rows of tokens, and the order in which they are trained on."""
