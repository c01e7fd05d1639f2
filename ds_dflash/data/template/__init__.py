"""The target's chat template: the prompt that it renders, and the text that the target writes."""
