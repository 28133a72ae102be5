"""CPython's private names, as far as tracing needs them."""

import sys

# The frame so many calls up. `inspect.currentframe` and a walk make an object of each one between.
frame_at = sys._getframe
