"""Each module here has `run(bench)`. `make bench ONLY=name` runs one."""
