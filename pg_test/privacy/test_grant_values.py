"""A grant stays with the values that it was made for, and statistics show none."""

import pytest

from checks_support import name_of, new_role
from privacy_support import SECRETS, SWAP_LABELS, TENANTS, grant, telling_statistics, users_seen


@pytest.fixture
def owner(db):
    owner = new_role(db, "owner")
    owner.run(TENANTS)
    return owner


@pytest.mark.parametrize(
    "filter", [{"started": "2024-01-01"}, {"cohort": "02/01/2024"}, {"tenant": "acme"}, {"family": [["acme"]]}]
)
def test_no_setting_rename_or_dump_moves_a_grant(db, owner, filter):
    reader = new_role(db, "reader")
    grant(owner, reader, filter)
    assert users_seen(reader) == 3
    settings = "SET timezone = 'America/New_York'; SET datestyle = 'SQL, DMY'"
    reader.run(f"{settings}; BEGIN ISOLATION LEVEL REPEATABLE READ")
    assert users_seen(reader) == 3
    owner.run(SWAP_LABELS)
    assert users_seen(reader) == 3
    reader.run("COMMIT")
    restored = db.cluster.dump_and_restore(db)
    for session in [reader, restored.connect(name_of(reader))]:
        session.run(settings)
        assert users_seen(session) == 3
    restored.close()


def test_a_grant_is_read_under_the_grantors_settings_and_shown_as_it_stands(db, owner):
    reader = new_role(db, "reader")
    owner.run("SET timezone = 'America/New_York'")
    grant(owner, reader, {"started": "2024-01-01", "tenant": ["beta", None], "family": "{beta}"})
    owner.run(SWAP_LABELS)
    assert users_seen(reader) == 50
    shown = reader.value("SELECT filter FROM sketch.readers")
    assert shown == {"started": "2024-01-01T05:00:00+00:00", "tenant": ["acme", None], "family": [["acme"]]}
    grant(owner, reader, shown)
    assert users_seen(reader) == 50
    grant(owner, reader, {"tenant": []})
    assert users_seen(reader) == 0
    owner.run(f"SELECT sketch.revoke_reader('v', '{name_of(reader)}')")
    assert db.rows("TABLE sketch_store.rollup_1_grants") == []


def test_the_values_are_private_and_a_grant_without_them_shows_nothing(db, owner):
    reader = new_role(db, "reader")
    grant(owner, reader, {"tenant": "acme"})
    reader.fails("42501", "TABLE sketch_store.rollup_1_grants")
    db.run("TRUNCATE sketch_store.rollup_1_grants")
    reader.fails("42501", "TABLE v_1_day", says="sketch.grant_reader")


def test_statistics_hold_nothing_that_row_security_hides(db):
    db.run(SECRETS)
    assert telling_statistics(db) == []
    planned = "SELECT attname FROM pg_stats WHERE tablename = 'rollup_1_level_1' ORDER BY 1"
    assert db.column(planned) == ["bucket", "overflow", "wide"]
