ALTER TABLE sketch_internal.rollup ADD time_unit text;

SELECT sketch_internal.add_arguments('sketch.series'::regproc,
                                     'time_zone text DEFAULT NULL, week_start text DEFAULT NULL');
SELECT sketch_internal.add_arguments('sketch.create_rollup'::regproc,
                                     'time_unit text DEFAULT NULL, week_start text DEFAULT ''monday''');
