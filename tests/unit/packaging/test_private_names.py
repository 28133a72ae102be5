"""Frameworks' private names stay in `_compat.py`. Ruff checks attributes; this checks the rest."""

import ast
from pathlib import Path

import plait

SOURCE = Path(plait.__file__).parent
FRAMEWORKS = ("torch", "torchft", "vllm")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '') or ''}.{alias.name}".strip(".").split(".")
                if parts[0] in FRAMEWORKS and any(map(is_private, parts)):
                    yield ".".join(parts)


def test_only_compat_files_import_them():
    found = {
        path: list(private_imports(ast.parse(path.read_bytes()))) for path in SOURCE.rglob("*.py")
    }
    assert {path.name for path, names in found.items() if names} == {"_compat.py"}


def test_only_compat_files_override_them():
    import torch.distributed as dist
    from torch._C._distributed_c10d import Backend

    theirs = set(filter(is_private, [*dir(dist.ProcessGroup), *dir(Backend), *dir(dist.Work)]))
    defining = {
        path.name
        for path in SOURCE.glob("integrations/torch/**/*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if getattr(node, "name", getattr(node, "id", None)) in theirs
    }
    assert defining == {"_compat.py"}
