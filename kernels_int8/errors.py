"""The package's error."""


class ModelError(ValueError):
    """A model that cannot be run, or feeds that do not suit it. The message names the cause."""
