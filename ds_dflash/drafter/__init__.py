"""The drafter's model and its loss. Nothing here knows of ranks.

The drafter predicts a *block* of tokens at once. A block's positions are its *slots*. The first
slot holds the *anchor*, which is the last token known, and the others hold the mask token. Each
slot attends to its own block and to the *context*: the target's hidden states at the tokens before
the anchor, taken from a few *tapped* layers.
"""
