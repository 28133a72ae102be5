"""On PYTHONPATH, this has every Python take plait._native from the same folder."""

import sys
from importlib.machinery import PathFinder
from os.path import dirname


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, [dirname(__file__)]) if name == "plait._native" else None


sys.meta_path.insert(0, _Finder)
