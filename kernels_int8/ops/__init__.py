"""The ops that the simulator runs itself. Each builder takes a node and returns the function to run."""
