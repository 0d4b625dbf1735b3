"""The one kind of error that users are meant to see."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the file, line or key, and the remedy."""
