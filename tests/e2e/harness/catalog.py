"""Looks into a server's catalog, and makes its writes fail."""

import contextlib
import json
import sqlite3

from . import PATIENCE


def query(server, statement, *values):
    if server.database:
        return server.database.rows(statement, *values)
    with contextlib.closing(sqlite3.connect(server.home / "catalog/catalog.sqlite", timeout=PATIENCE)) as database:
        rows = database.execute(statement, values).fetchall()
        database.commit()
        return rows


def snapshot_of(server, sandbox_id):
    """The ID of the snapshot that a sandbox is paused as, or started from."""
    return query(server, "SELECT snapshot_id FROM sandboxes WHERE id = ?", sandbox_id)[0][0]


def manifest(server, snapshot_id):
    return json.loads(query(server, "SELECT manifest FROM snapshots WHERE id = ?", snapshot_id)[0][0])


@contextlib.contextmanager
def failing(server, table, condition="1"):
    """Refuses inserts into a table while the SQL condition holds."""
    action = "BEGIN SELECT RAISE(ABORT, 'injected fault'); END"
    query(server, f"CREATE TRIGGER fault BEFORE INSERT ON {table} WHEN {condition} {action}")
    try:
        yield
    finally:
        query(server, "DROP TRIGGER fault")
