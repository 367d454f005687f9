SELECT sketch_internal.add_arguments(routine::regproc, 'snap boolean DEFAULT false')
FROM unnest('{sketch.count_distinct, sketch.series}'::text[]) routine;

DROP FUNCTION sketch_internal.authorize, sketch_internal.callers_grant, sketch_internal.cover,
  sketch_internal.cover_or_fail, sketch_internal.current_sql, sketch_internal.granted_sql, sketch_internal.group_by_sql,
  sketch_internal.keyed_template, sketch_internal.large_enough_sql, sketch_internal.merge_sql,
  sketch_internal.overflow_parts, sketch_internal.overflows_in, sketch_internal.piece_parts,
  sketch_internal.ranges_sql, sketch_internal.filters_sql, sketch_internal.read_sql, sketch_internal.require_one_key,
  sketch_internal.series_clock, sketch_internal.series_grain, sketch_internal.shown_measures_sql,
  sketch_internal.shown_rows_sql, sketch_internal.source_sql, sketch_internal.stored_sql, sketch_internal.times_sql,
  sketch_internal.top_items, sketch_internal.whole_shape, sketch_internal.with_sizes;
DROP TYPE sketch_internal.shape;
