"""Synthesis: search for a schedule that suits a topology."""
