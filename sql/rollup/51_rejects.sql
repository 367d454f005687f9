-- Rows that a rollup does not count as its source has them.

CREATE OR REPLACE FUNCTION sketch_internal.open_rejects(r sketch_internal.rollup)
  RETURNS TABLE (at timestamptz, tenant jsonb, source_row jsonb, error text) STABLE LANGUAGE plpgsql AS $$
DECLARE
  always constant tstzmultirange := sketch_internal.span('-infinity', 'infinity');
BEGIN
  IF NOT sketch_internal.has_formulas(r) THEN
    RETURN;
  ELSIF NOT sketch_internal.is_careful() THEN
    -- If this fails on a pending row, the call starts again and looks for it.
    PERFORM FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
      'SELECT count(inputs) FROM (SELECT * FROM %s UNION ALL SELECT * FROM %s) inputs',
      sketch_internal.rows_sql(r, sketch_internal.noted(r)),
      sketch_internal.rows_sql(r, sketch_internal.expired(r), part => 'late_rows'))) pending(rows bigint);
  END IF;
  PERFORM sketch_internal.watch(r.id);
  RETURN QUERY SELECT * FROM sketch_internal.bad_rows(r, sketch_internal.doubted_times(r, always)) ORDER BY 1;
END $$;
COMMENT ON FUNCTION sketch_internal.open_rejects IS 'the rows on which an expression raises, but for dismissed ones';

CREATE OR REPLACE FUNCTION sketch_internal.reject_status()
  RETURNS TABLE (rollup text, "time" timestamptz, tenant jsonb, "row" jsonb, error text)
  STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY SELECT r.name, bad.* FROM sketch_internal.readable_rollups() r, sketch_internal.open_rejects(r) bad;
END $$;
COMMENT ON FUNCTION sketch_internal.reject_status IS 'the rows of sketch.rejects';

CREATE OR REPLACE VIEW sketch.rejects AS SELECT * FROM sketch_internal.reject_status();
COMMENT ON VIEW sketch.rejects IS 'each row on which an expression or predicate raises, until it is fixed or dismissed';

CREATE OR REPLACE FUNCTION sketch.dismiss_rejects(
  rollup text, starts timestamptz DEFAULT '-infinity', ends timestamptz DEFAULT 'infinity'
) RETURNS bigint LANGUAGE sketch_definer AS $$
DECLARE
  ranges tstzmultirange := sketch_internal.asked_range(starts, ends);
  r sketch_internal.rollup := sketch_internal.catch_up(sketch_internal.lock_rollup(rollup));
  dismissed bigint;
BEGIN
  -- One statement, so that the record is of the rows that are dismissed.
  WITH marked AS (
    UPDATE sketch_internal.reject SET is_dismissed = true WHERE rollup_id = r.id AND at <@ ranges AND NOT is_dismissed)
  INSERT INTO sketch_internal.dismissal
  SELECT r.id, min(at), max(at), count(*), statement_timestamp(), pg_get_userbyid(sketch_internal.caller())
  FROM sketch_internal.bad_rows(r, sketch_internal.rejected_times(r, ranges, are_dismissed => false))
  HAVING count(*) > 0 RETURNING rows INTO dismissed;
  RETURN coalesce(dismissed, 0);
END $$;
COMMENT ON FUNCTION sketch.dismiss_rejects IS
  'leaves the rows of sketch.rejects in a range uncounted on purpose, records that, and returns how many';

CREATE OR REPLACE FUNCTION sketch_internal.dismissal_status() RETURNS TABLE (
  rollup text, first_at timestamptz, last_at timestamptz, rows bigint, dismissed_at timestamptz, dismissed_by text
) STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY SELECT r.name, d.first_at, d.last_at, d.rows, d.dismissed_at, d.dismissed_by
  FROM sketch_internal.readable_rollups() r JOIN sketch_internal.dismissal d ON d.rollup_id = r.id;
END $$;
COMMENT ON FUNCTION sketch_internal.dismissal_status IS 'the rows of sketch.dismissals';

CREATE OR REPLACE VIEW sketch.dismissals AS SELECT * FROM sketch_internal.dismissal_status();
COMMENT ON VIEW sketch.dismissals IS 'how many rows each call of sketch.dismiss_rejects has left uncounted';

CREATE OR REPLACE FUNCTION sketch_internal.late_change_status()
  RETURNS TABLE (rollup text, bucket timestamptz, rows bigint, has_moved boolean, changed_at timestamptz)
  STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN QUERY SELECT r.name, c.* FROM sketch_internal.readable_rollups() r, LATERAL (
    SELECT k.starts, k.rows, k.has_moved, k.changed_at FROM sketch_internal.late_change k WHERE k.rollup_id = r.id
    UNION ALL SELECT * FROM sketch_internal.query_as(sketch_internal.owner_of(r.source),
      sketch_internal.pending_changes_sql(r)) pending(starts timestamptz, n bigint, moved boolean, at timestamptz)) c;
END $$;
COMMENT ON FUNCTION sketch_internal.late_change_status IS 'the rows of sketch.late_changes';

CREATE OR REPLACE VIEW sketch.late_changes AS SELECT * FROM sketch_internal.late_change_status();
COMMENT ON VIEW sketch.late_changes IS 'updates behind the horizon that were let through, which sketches do not follow';
