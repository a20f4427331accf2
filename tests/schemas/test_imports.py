import ast
import sys
from pathlib import Path

import headrace_schemas


def test_package_imports_nothing_but_pydantic():
    imported = set()
    for path in Path(headrace_schemas.__file__).parent.rglob("*.py"):
        for statement in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(statement, ast.Import):
                imported.update(alias.name for alias in statement.names)
            elif isinstance(statement, ast.ImportFrom) and not statement.level:
                imported.add(statement.module)

    packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    assert packages == {"headrace_schemas", "pydantic"}
