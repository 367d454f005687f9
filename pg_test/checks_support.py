"""Ways to put a rollup wrong, and roles to read it with."""

from rollup_support import add

HOURS, DAYS, MONTHS = (f"sketch_store.rollup_1_level_{number}" for number in (1, 2, 4))
NOTES = "sketch_store.rollup_1_notes"


def new_role(db, name):
    """A connection as a new role that may create tables and nothing else."""
    role = f"{name}_{db.name}"
    db.run(f"CREATE ROLE {role} LOGIN; GRANT CREATE ON SCHEMA public TO {role}")
    return db.connect(role)


def name_of(session):
    return session.value("SELECT current_user")


def slip_in(db, at, **row):
    """Adds a row that the rollup never hears of."""
    add(db, at, **row)
    db.run(f"DELETE FROM {NOTES}")


def flip_a_bit(db, table, column, where):
    """The cast from bytea checks the bytes, so this goes by way of a type that does not."""
    sketch = db.value(f"SELECT pg_typeof({column})::text FROM {table} LIMIT 1")
    db.run(f"""
        CREATE FUNCTION pg_temp.unchecked(bytea) RETURNS {sketch} LANGUAGE internal STRICT AS 'byteasend';
        UPDATE {table}
        SET {column} = pg_temp.unchecked(set_bit({column}::bytea, 120, 1 - get_bit({column}::bytea, 120)))
        WHERE {where};
        DROP FUNCTION pg_temp.unchecked
    """)


def problems(db, sample=None, rollup="visits"):
    return db.rows(
        """SELECT DISTINCT level, to_char(bucket, 'MM-DD HH24'), problem FROM sketch.reconcile(%s, %s)
           WHERE verdict IN ('mismatch', 'outlier') ORDER BY 1, 2, 3""",
        [rollup, sample],
    )


def is_healthy(db, rollup="visits"):
    return db.value("SELECT sketch.is_healthy(%s)", [rollup])
