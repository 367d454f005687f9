-- What is known of a source's expiry, and of refreshes that failed.

CREATE TABLE sketch_internal.expiry (
  rollup_id     integer PRIMARY KEY,
  purged_before timestamptz NOT NULL
);
COMMENT ON TABLE sketch_internal.expiry IS
  'the time before which raw rows may be gone, which a rollup rounds up to its horizon; without a row, that horizon';

CREATE TABLE sketch_internal.refresh_failure (
  rollup_id  integer PRIMARY KEY,
  error_code text NOT NULL,
  message    text NOT NULL
);
-- A message can quote a row.
ALTER TABLE sketch_internal.refresh_failure ALTER message SET STATISTICS 0;
COMMENT ON TABLE sketch_internal.refresh_failure IS 'the error of each rollup whose last refresh failed';
