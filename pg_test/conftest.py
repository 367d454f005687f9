from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Installation


@pytest.fixture(scope="session")
def installation():
    installation = Installation()
    yield installation
    installation.remove()


@pytest.fixture(scope="session")
def cluster(installation):
    """The server that tests share. Roles are cluster-wide, so give yours names of their own."""
    cluster = installation.cluster(max_prepared_transactions=10)
    template = cluster.connect("template1")
    template.run("CREATE DATABASE with_pg_sketch")
    template.close()
    template = cluster.connect("with_pg_sketch")
    template.run("CREATE EXTENSION pg_sketch")
    template.close()
    return cluster


@pytest.fixture
def db(cluster):
    """A fresh database with the extension, on the shared server."""
    database = cluster.database("TEMPLATE with_pg_sketch", extension=False)
    yield database
    database.close()


@pytest.fixture
def new_cluster(installation, cluster):
    """Starts private servers, to crash, copy or configure: new_cluster(wal_level="logical")."""
    before = list(installation.clusters)
    yield installation.cluster
    for made in [made for made in installation.clusters if made not in before]:
        made.remove()


@pytest.fixture
def icu(db):
    if not db.value("SELECT EXISTS (SELECT FROM pg_collation WHERE collprovider = 'i' AND collname = 'und-x-icu')"):
        pytest.skip("this PostgreSQL was built without ICU")


@pytest.fixture
def pool(db):
    """Threads for calls that wait. If the test fails, its connections are ended so that they stop waiting."""
    with ThreadPoolExecutor(40) as pool:
        yield pool
        server = db.cluster.connect()
        server.run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [db.name])
        server.close()
