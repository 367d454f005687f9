-- The planner calls a support function before it plans an aggregate, which loads the library that offers SketchScan.
CALL sketch.declare_support('hll', 'load_for_planning', 'internal', 'internal', 'load_for_planning');
ALTER FUNCTION hll_add_step(internal, anycompatible) SUPPORT hll_load_for_planning;
ALTER FUNCTION hll_add_step(internal, anycompatible, integer) SUPPORT hll_load_for_planning;
