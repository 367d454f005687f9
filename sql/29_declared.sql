DROP PROCEDURE sketch.declare_aggregate, sketch.declare_type, sketch.declare_support;
