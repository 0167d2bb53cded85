"""Decides: placement, ranges, weights and float fallback, all gathered in one Plan."""
