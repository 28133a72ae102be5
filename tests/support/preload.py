"""The last import of a fork server: what nearly every rank would otherwise import for itself."""

import gc

import ml_dtypes  # noqa: F401
import numpy.random  # noqa: F401
import pytest  # noqa: F401

import plait.runtime.startup  # noqa: F401
import tests.support.job  # noqa: F401

gc.freeze()  # A collection in a rank would visit all of this, and so copy its pages.
