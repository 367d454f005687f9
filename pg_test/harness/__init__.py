"""Private PostgreSQL servers with the built extension, for tests and benchmarks."""

from .cluster import Cluster, Installation, wait_until
from .database import Database

__all__ = ["Cluster", "Database", "Installation", "wait_until"]
