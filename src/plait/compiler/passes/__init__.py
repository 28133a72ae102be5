"""The passes from a program to a schedule. `pipeline` has their order."""
