"""Times the extension through SQL, beside its peers and the floor that PostgreSQL sets."""
