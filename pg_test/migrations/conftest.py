import pytest

from harness import Installation
from harness.cluster import ROOT

RELEASES = sorted(path.name.removeprefix("from_") for path in ROOT.glob("sql/migrations/from_*"))


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def old_cluster(release):
    installation = Installation(bare=True)
    yield installation.cluster()
    installation.remove()


@pytest.fixture
def old(old_cluster, release):
    """A database on a server that has an earlier release installed, as built from its commit."""
    old_cluster.installation.install(release)
    db = old_cluster.database()
    assert db.value("SELECT extversion FROM pg_extension WHERE extname = 'pg_sketch'") == release
    yield db
    db.close()
