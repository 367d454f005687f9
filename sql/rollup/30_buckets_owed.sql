CREATE OR REPLACE FUNCTION sketch_internal.note_owed_rebuild(r sketch_internal.rollup) RETURNS void
  LANGUAGE plpgsql AS $$
BEGIN
  DELETE FROM sketch_internal.owed_rebuild WHERE rollup_id = r.id;
  IF FOUND THEN
    PERFORM sketch_internal.request_rebuild(r, sketch_internal.span('-infinity', 'infinity'));
  END IF;
END $$;
COMMENT ON FUNCTION sketch_internal.note_owed_rebuild IS 'notes every bucket of a rollup that a restore found wrong';
