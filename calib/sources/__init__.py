"""The places that samples come from, one kind to a file."""
