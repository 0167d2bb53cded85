"""Clean-up passes, one to a file. Each takes an `Editor` and changes its model in place."""
