"""The one error that bad input raises."""


class InputError(ValueError):
    """A model, data set, option or file cannot be used. The message names it and the cause."""
