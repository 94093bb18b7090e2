"""What a user's file shows without being run."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import warnings
from pathlib import Path

from speedtrap.core.errors import UserError
from speedtrap.core.suite import Entry

# Libraries that take seconds to import and are known to leave a process safe to fork, with the module that
# holds most of the cost.
_SLOW_IMPORTS = {"timm": "timm", "torchvision": "torchvision", "transformers": "transformers.modeling_utils"}
_Definition = ast.ClassDef | ast.FunctionDef


class WorkloadFile:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UserError(f"there is no file {path}. Check the path, or see `speedtrap list` for the suites.")
        self.path = path.absolute()
        self._tree = ast.Module([], [])
        # The Python under test may be newer than ours, so only it can say that the file is broken.
        with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._tree = ast.parse(path.read_bytes())
        self._statements_naming: dict[str, list[ast.stmt]] = {}
        self._set_up: list[ast.stmt] = []
        for statement in self._tree.body:
            self._index(statement)
        self.imported = self._imported()
        self.slow_imports = self._slow_imports()

    def _index(self, statement: ast.stmt) -> None:
        for node in ast.walk(statement):
            if isinstance(node, _Definition) and ast.get_docstring(node) is not None:
                node.body = node.body[1:] or [ast.Pass()]
        if isinstance(statement, _Definition):
            names = {statement.name}
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            return
        elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            names = {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
        elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
            return
        else:
            if not (isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)):
                self._set_up.append(statement)
            return
        for name in names:
            self._statements_naming.setdefault(name, []).append(statement)

    def _imported(self) -> set[str]:
        """Top-level modules."""
        imported = set()
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                imported.add(node.module.partition(".")[0])
        return imported

    def _slow_imports(self) -> tuple[str, ...] | None:
        """None if importing anything ahead of this file could change what it gets."""
        source = self.path.read_bytes()
        shadowed = any((self.path.parent / name).exists() for name in _SLOW_IMPORTS)
        prepares = any(word in source for word in (b"environ", b"putenv", b"sys.path"))
        libraries = tuple(module for name, module in _SLOW_IMPORTS.items() if name in self.imported)
        return None if shadowed or (prepares and libraries) else libraries

    def _other_names_of_the_decorator(self) -> set[str]:
        names = set()
        for node in ast.walk(self._tree):
            if isinstance(node, ast.ImportFrom):
                names |= {alias.asname for alias in node.names if alias.name == "workload" and alias.asname}
            elif isinstance(node, ast.Assign) and getattr(node.value, "attr", "") == "workload":
                names |= set(map(ast.unparse, node.targets))
        return names

    def apparent_names(self) -> list[str]:
        """Its workloads, as far as its text tells."""
        names: list[str] = []
        marks = self._other_names_of_the_decorator()
        for node in self._tree.body:
            if isinstance(node, ast.ClassDef):
                methods = [method.name for method in node.body if isinstance(method, ast.FunctionDef)]
                if "get_example_inputs" in methods or any(ast.unparse(base) in names for base in node.bases):
                    names.append(node.name)
            elif isinstance(node, ast.FunctionDef) and any(
                text.endswith("workload") or text in marks for text in map(ast.unparse, node.decorator_list)
            ):
                names.append(node.name)
        return [name for name in names if not name.startswith("_")]

    def _version(self, name: str) -> str:
        """A hash of the code that the workload reaches in this file. Comments and other workloads do not count."""
        if not self._tree.body:
            return hashlib.sha256(self.path.read_bytes()).hexdigest()[:16]
        reached: dict[int, ast.stmt] = {}
        waiting = [*self._set_up, *self._statements_naming.get(name, [])]
        while waiting:
            statement = waiting.pop()
            if id(statement) not in reached:
                reached[id(statement)] = statement
                used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
                waiting += [other for used_name in used for other in self._statements_naming.get(used_name, [])]
        in_order = sorted(reached.values(), key=lambda statement: statement.lineno)
        return hashlib.sha256("\n".join(map(ast.unparse, in_order)).encode()).hexdigest()[:16]

    def entry(self, name: str) -> Entry:
        return Entry(name, f"{self.path}:{name}", version=self._version(name), imports=self.slow_imports or ())
