"""Runs the same publishes and restores on kvtier and on its peers. See docs/reference/peers.md."""
