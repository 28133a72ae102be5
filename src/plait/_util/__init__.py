"""Small helpers that know nothing of collectives. Any layer may import them cheaply."""
