"""Device profiles: what a target runs, which schemes it takes, and how it computes."""
