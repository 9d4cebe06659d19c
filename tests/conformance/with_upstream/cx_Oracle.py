"""As much of an Oracle driver as crabserver uses, over SQLite, with Oracle's LOBs, lengths and '' = NULL."""

import re
import sqlite3
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace


class IntegrityError(Exception): ...


class OperationalError(Exception): ...


class InterfaceError(Exception): ...


class LOB:
    def __init__(self, raw):
        self.text = raw.decode()

    def read(self):
        return self.text

    __str__ = read


sqlite3.register_converter("CLOB", LOB)
sqlite3.register_converter("TIMESTAMP", lambda raw: datetime.fromisoformat(raw.decode()))
DIALECT = {
    r"SYS_EXTRACT_UTC\(\w+\)": "utc_now()",
    r"ADD_MONTHS\(\w+, -(:\w+)\)": r"datetime('now', -\1 || ' months')",
    r"TO_TIMESTAMP\((:\w+), '[^']*'\)": r"\1",
    r"(\w+) IN \(SELECT REGEXP_SUBSTR\((:\w+).*\+ 1\)": r"instr(',' || \2 || ',', ',' || \1 || ',')",
    r"= DEFAULT": "= '[]'",
    r"ORDER BY rownum": "",
}
CODES = {"UNIQUE": 1, "NOT NULL": 1400, "CHECK": 2290, "FOREIGN": 2291}


def translate(sql):
    sql = " ".join(sql.split())
    for oracle, sqlite in DIALECT.items():
        sql = re.sub(oracle, sqlite, sql, flags=re.I)
    if cap := re.search(r"AND rownum (<=|<|=) (CASE .*? END|:?\w+)", sql, re.I):
        sql, limit = sql.replace(cap[0], ""), cap[2] + (" - 1" if cap[1] == "<" else "")
        if update := re.match(r"(UPDATE (\w+) .*?) WHERE (.*)", sql, re.I):
            return (
                f"{update[1]} WHERE rowid IN (SELECT rowid FROM {update[2]} WHERE {update[3]} LIMIT {limit})"
            )
        return f"{sql} LIMIT {limit}"
    return sql


def create_tables(path, databases):
    """The table definitions are read from upstream's checkout."""
    db = sqlite3.connect(path)
    db.executescript("PRAGMA journal_mode=WAL; CREATE TABLE dual(x); INSERT INTO dual VALUES (1);")
    for source in Path(databases).glob("*/Oracle/Create.py"):
        table = re.search(r"CREATE TABLE.*?(?=PARTITION by)", source.read_text(), re.S)[0]
        table = re.sub(r"(\w+) VARCHAR\((\d+)\)", r"\1 TEXT CHECK (length(CAST(\1 AS BLOB)) <= \2)", table)
        db.execute(re.sub(r"NUMBER\(\d+,\d+\)", "REAL", table))
    db.close()


class Cursor(sqlite3.Cursor):
    def prepare(self, sql):
        self.sql = sql

    def execute(self, sql, binds=None, **more):
        return self.run(super().execute, sql, self.nulled(binds or more))

    def executemany(self, sql, rows):
        return self.run(super().executemany, sql, [self.nulled(row) for row in rows])

    def nulled(self, binds):
        return {name: None if value == "" else value for name, value in binds.items()}

    def run(self, call, sql, binds):
        try:
            return call(translate(sql or self.sql), binds)
        except sqlite3.IntegrityError as error:
            code = next(code for words, code in CODES.items() if words in str(error))
            raise IntegrityError(SimpleNamespace(code=code, message=str(error))) from None


class Connection(sqlite3.Connection):
    version = "0"

    def cursor(self):
        return super().cursor(Cursor)

    def ping(self): ...

    def close(self):
        """Oracle rolls back here. SQLite keeps its write lock while a failed statement's cursor lives."""
        self.rollback()
        super().close()


def clientversion():
    return (0,)


def connect(user, password, dsn, threaded):
    db = sqlite3.connect(dsn, 30, sqlite3.PARSE_DECLTYPES, check_same_thread=False, factory=Connection)
    db.create_function("utc_now", 0, lambda: datetime.utcnow().isoformat(" ", "microseconds"))
    sqlite3.Cursor(db).execute("PRAGMA foreign_keys=ON")
    return db
