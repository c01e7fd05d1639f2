"""Images: the form in which they travel, and what the target's own processor makes of them."""
