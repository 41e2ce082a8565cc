import ast
import re
from pathlib import Path

import sandbox

SQL = re.compile(
    r"\b(SELECT .+ FROM|INSERT INTO|UPDATE \w+ SET|DELETE FROM|ORDER BY|CREATE TABLE|PRAGMA)\b"
    r"|\b\w+ (=|<|>|<=|>=|IN) \(?\?"
)


def holds_sql(path):
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    texts = (node.value for node in nodes if isinstance(node, ast.Constant))
    return any(isinstance(text, str) and SQL.search(text) for text in texts)


def test_all_sql_is_in_the_store():
    package = Path(sandbox.__file__).parent
    found = {path.relative_to(package) for path in package.rglob("*.py") if holds_sql(path)}
    assert {path.parts[0] for path in found} == {"store"}, found
