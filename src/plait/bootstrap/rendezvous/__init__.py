"""Every rank connects to rank 0, at a known address or at one that it learns from a store."""
