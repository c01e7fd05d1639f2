"""The error for mistakes that the user can put right."""


class UserError(ValueError):
    """Shown as one message with no traceback, so it must name the cause and the remedy."""
