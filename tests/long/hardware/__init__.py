"""`make test-gpu` and `make test-cores`: runs on a machine that has no network and little time.

`__main__`, `runner` and `build` need only the standard library, since they run before the build.
Each other stage is a program of its own.
"""
