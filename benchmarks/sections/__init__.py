"""The sections of compare.py. Each measures one topic, and returns its tables and figures."""
