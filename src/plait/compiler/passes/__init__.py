"""The passes from a program to a schedule. `plait.compiler.pipeline` has their order."""
