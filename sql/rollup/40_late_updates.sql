-- What the trigger asks about an UPDATE behind the horizon.

CREATE OR REPLACE FUNCTION sketch_internal.follows_reference(relation regclass, column_number integer, is_null boolean)
  RETURNS boolean STABLE LANGUAGE sketch_definer AS $$
BEGIN
  RETURN EXISTS (
    SELECT FROM pg_constraint WHERE conrelid = relation AND contype = 'f' AND (
      (column_number = ANY (conkey) AND (is_null OR confupdtype IN ('c', 'd') OR confdeltype = 'd'))
      OR conkey && ARRAY(SELECT d.refobjsubid::smallint FROM pg_attrdef a
                         JOIN pg_depend d ON (d.classid, d.objid, d.refobjid) = (a.tableoid, a.oid, relation)
                         WHERE (a.adrelid, a.adnum) = (relation, column_number) AND d.refobjsubid <> column_number)));
END $$;
COMMENT ON FUNCTION sketch_internal.follows_reference IS
  'whether a column can have got a value by the action of a foreign key, or be generated from one that can';

CREATE OR REPLACE FUNCTION sketch_internal.was_counted(
  rollup integer, moment timestamptz, old anyelement, raises boolean
) RETURNS integer STABLE LANGUAGE sketch_definer AS $$
DECLARE
  r sketch_internal.rollup;
BEGIN
  IF EXISTS (SELECT FROM sketch_internal.reject
             WHERE (rollup_id, at) = (rollup, moment) AND digest = sketch_store.digest(old)) THEN
    RETURN -1;
  ELSIF NOT EXISTS (SELECT FROM sketch_internal.meaning WHERE (rollup_id, subject) = (rollup, 'definitions'))
        AND moment >= sketch_internal.unchanged_since(rollup) THEN
    RETURN CASE WHEN raises THEN -1 ELSE 1 END;
  END IF;
  SELECT * INTO r FROM sketch_internal.rollup known WHERE id = rollup;
  IF NOT raises THEN
    RETURN CASE WHEN sketch_internal.redefined_since_history(r) IS NULL THEN 1 ELSE 0 END;
  END IF;
  -- Unless no refresh has met it yet, it was counted under other definitions.
  RETURN (SELECT -count(*) FROM sketch_internal.query_as(sketch_internal.owner_of(r.source), format(
    'SELECT true FROM %s AND sketch_store.digest(source_row) = %L LIMIT 1',
    sketch_internal.timed_sql(r, sketch_internal.store(r, 'late'), multirange(sketch_internal.instant(moment))),
    sketch_store.digest(old))) pending(found boolean));
END $$;
COMMENT ON FUNCTION sketch_internal.was_counted IS
  '1 if an expired row was counted as the expressions now have it, -1 if it was left out, and else 0';

CREATE OR REPLACE FUNCTION sketch_internal.may_have_counted(rollup integer, moment timestamptz, places integer[])
  RETURNS boolean STABLE LANGUAGE sketch_definer AS $$
DECLARE
  view regclass := format('sketch_store.rollup_%s_late_rows', rollup);
BEGIN
  IF moment >= sketch_internal.unchanged_since(rollup, 'count', 'events') THEN
    RETURN false;
  END IF;
  RETURN NOT sketch_internal.are_uncovered(rollup, moment, ARRAY(
    SELECT input.attnum FROM pg_attribute input, pg_attribute logged
    WHERE input.attrelid = view AND input.attnum > 0 AND input.attname <> 'counted'
      AND logged.attrelid = format('sketch_store.rollup_%s_late', rollup)::regclass AND logged.attnum - 1 = ANY (places)
      AND logged.attname = ANY (sketch_internal.columns_read(view, input.attnum))));
END $$;
COMMENT ON FUNCTION sketch_internal.may_have_counted IS
  'whether, under an earlier predicate, a row of some time may have been counted by some logged columns';

CREATE OR REPLACE FUNCTION sketch_internal.is_restated(
  rollup integer, was timestamptz, becomes timestamptz, changed_inputs integer[]
) RETURNS boolean LANGUAGE sketch_definer AS $$
DECLARE
  is_restated boolean := EXISTS (SELECT FROM sketch_internal.restated WHERE (rollup_id, at) = (rollup, was))
                         OR was < sketch_internal.unchanged_since(rollup);
BEGIN
  INSERT INTO sketch_internal.restated SELECT rollup, becomes
  WHERE NOT EXISTS (SELECT FROM sketch_internal.restated WHERE (rollup_id, at) = (rollup, becomes)) AND EXISTS (
    SELECT FROM pg_attribute
    WHERE attrelid = format('sketch_store.rollup_%s_late_rows', rollup)::regclass AND attnum = ANY (changed_inputs)
      AND attname NOT IN (SELECT 'm' || number FROM sketch_internal.measure JOIN sketch_internal.measure_kind
                          USING (kind) WHERE rollup_id = rollup AND NOT adds_up));
  RETURN is_restated;
END $$;
COMMENT ON FUNCTION sketch_internal.is_restated IS
  'whether a row may be counted in another group than it shows; records that of one whose inputs change as it stays';

CREATE OR REPLACE FUNCTION sketch_internal.doubt_deleted_rows(rollup_id integer, forgets_inserted boolean DEFAULT false)
  RETURNS void STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_doubt_deleted_rows';
COMMENT ON FUNCTION sketch_internal.doubt_deleted_rows IS
  'if this transaction has deleted expired rows, has the triggers refuse new ones, which may be the same';
