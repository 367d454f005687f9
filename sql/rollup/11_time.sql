-- Buckets, and sets of them. A set of times is a tstzmultirange whose open ends are the values -infinity and infinity.

CREATE OR REPLACE FUNCTION sketch.bucket_start(moment timestamptz, width interval, time_zone text) RETURNS timestamptz
  IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_bucket_start';
COMMENT ON FUNCTION sketch.bucket_start IS 'the start of the bucket of that width that holds a moment';

CREATE OR REPLACE FUNCTION sketch.bucket_end(moment timestamptz, width interval, time_zone text) RETURNS timestamptz
  IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_bucket_end';
COMMENT ON FUNCTION sketch.bucket_end IS 'the end of the bucket of that width that holds a moment';

-- AT TIME ZONE would read a zone such as CET as an abbreviation, without its summer time.
CREATE OR REPLACE FUNCTION sketch_store.instant(wall_clock timestamp, time_zone text) RETURNS timestamptz
  IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_timestamp_instant';
COMMENT ON FUNCTION sketch_store.instant(timestamp, text) IS 'the moment at which the clocks of a zone show a time';

CREATE OR REPLACE FUNCTION sketch_store.instant(wall_clock date, time_zone text) RETURNS timestamptz
  IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_date_instant';
COMMENT ON FUNCTION sketch_store.instant(date, text) IS
  'the moment at which the clocks of a zone show midnight on a date';

CREATE OR REPLACE FUNCTION sketch_store.epoch_instant(count bigint, microseconds_each integer) RETURNS timestamptz
  IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_epoch_instant';
COMMENT ON FUNCTION sketch_store.epoch_instant IS 'the moment so many units after 1970 began, or NULL if out of range';

CREATE OR REPLACE FUNCTION sketch_internal.is_wall_clock(time_type regtype) RETURNS boolean IMMUTABLE LANGUAGE sql
  RETURN time_type IN ('timestamp'::regtype, 'date'::regtype);
COMMENT ON FUNCTION sketch_internal.is_wall_clock IS 'whether the moment of a time column''s value depends on the zone';

CREATE OR REPLACE FUNCTION sketch_internal.calendar(zone text, week_start text) RETURNS text
  IMMUTABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_calendar';
COMMENT ON FUNCTION sketch_internal.calendar IS
  'a name, such as sunday,UTC, that serves as any time_zone here; with weeks from Monday it is the zone''s';

CREATE OR REPLACE FUNCTION sketch_internal.zone_of(calendar text) RETURNS text IMMUTABLE LANGUAGE sql
  RETURN split_part(calendar, ',', -1);
COMMENT ON FUNCTION sketch_internal.zone_of IS 'the time zone of a calendar';

CREATE OR REPLACE FUNCTION sketch_internal.week_start_of(calendar text) RETURNS text IMMUTABLE LANGUAGE sql
  RETURN split_part('monday,' || calendar, ',', -2);
COMMENT ON FUNCTION sketch_internal.week_start_of IS 'the day on which the weeks of a calendar start';

CREATE OR REPLACE FUNCTION sketch_internal.wall_clock(moment timestamptz, time_zone text) RETURNS timestamp
  IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_wall_clock';
COMMENT ON FUNCTION sketch_internal.wall_clock IS 'what the clocks of a zone show at a moment';

CREATE OR REPLACE FUNCTION sketch_internal.bucket_ceiling(moment timestamptz, width interval, time_zone text)
  RETURNS timestamptz IMMUTABLE LANGUAGE sql
  RETURN CASE sketch.bucket_start(moment, width, time_zone) WHEN moment THEN moment
         ELSE sketch.bucket_end(moment, width, time_zone) END;
COMMENT ON FUNCTION sketch_internal.bucket_ceiling IS 'the first bucket boundary at or after a moment';

CREATE OR REPLACE FUNCTION sketch_internal.span(starts timestamptz, ends timestamptz) RETURNS tstzmultirange
  IMMUTABLE LANGUAGE sql
  RETURN CASE WHEN starts < ends THEN tstzmultirange(tstzrange(starts, ends)) ELSE tstzmultirange() END;
COMMENT ON FUNCTION sketch_internal.span IS 'the times from starts up to ends, if any';

CREATE OR REPLACE FUNCTION sketch_internal.minus(moment timestamptz, age interval) RETURNS timestamptz
  IMMUTABLE LANGUAGE sql
  RETURN (moment AT TIME ZONE 'UTC' - age) AT TIME ZONE 'UTC';
COMMENT ON FUNCTION sketch_internal.minus IS 'a moment less an interval, whatever the TimeZone of the connection';

CREATE OR REPLACE FUNCTION sketch_internal.buckets_around(ranges tstzmultirange, width interval, time_zone text)
  RETURNS tstzmultirange IMMUTABLE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_buckets_around';
COMMENT ON FUNCTION sketch_internal.buckets_around IS 'the buckets that overlap a set of times';

CREATE OR REPLACE FUNCTION sketch_internal.buckets_within(ranges tstzmultirange, width interval, time_zone text)
  RETURNS tstzmultirange IMMUTABLE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_buckets_within';
COMMENT ON FUNCTION sketch_internal.buckets_within IS 'the buckets that lie wholly inside a set of times';

CREATE OR REPLACE FUNCTION sketch_internal.bucket_starts(
  starts timestamptz, ends timestamptz, width interval, time_zone text
) RETURNS timestamptz[]
  IMMUTABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_bucket_starts';
COMMENT ON FUNCTION sketch_internal.bucket_starts IS 'the start of each bucket that overlaps a range';

CREATE OR REPLACE FUNCTION sketch_internal.asked_range(starts timestamptz, ends timestamptz) RETURNS tstzmultirange
  STABLE LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_asked_range';
COMMENT ON FUNCTION sketch_internal.asked_range IS 'a user''s half-open range, or an error';

CREATE OR REPLACE FUNCTION sketch_internal.months_of(width interval) RETURNS bigint IMMUTABLE LANGUAGE sql
  RETURN (extract(year FROM width) * 12 + extract(month FROM width))::bigint;
COMMENT ON FUNCTION sketch_internal.months_of IS 'the months of an interval';

CREATE OR REPLACE FUNCTION sketch_internal.seconds_of(width interval) RETURNS numeric IMMUTABLE LANGUAGE sql
  RETURN extract(epoch FROM width - date_trunc('month', width));
COMMENT ON FUNCTION sketch_internal.seconds_of IS 'the rest of an interval, in seconds';

CREATE OR REPLACE FUNCTION sketch_internal.divides(fine interval, coarse interval) RETURNS boolean
  IMMUTABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_divides';
COMMENT ON FUNCTION sketch_internal.divides IS 'whether every bucket of one width is made of whole buckets of another';

CREATE OR REPLACE FUNCTION sketch_internal.width_name(width interval) RETURNS text
  IMMUTABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'pg_sketch_width_name';
COMMENT ON FUNCTION sketch_internal.width_name IS 'the one spelling of a bucket width: 60 min is 1 hour';

CREATE OR REPLACE FUNCTION sketch_internal.past_moment(before timestamptz) RETURNS timestamptz LANGUAGE plpgsql AS $$
BEGIN
  IF before IS NULL OR before > clock_timestamp() THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('before must be in the past, not %s', coalesce(before::text, 'null')),
      HINT = 'Neither the watermark nor the horizon can ever move back.';
  END IF;
  RETURN before;
END $$;
COMMENT ON FUNCTION sketch_internal.past_moment IS 'its argument, or an error if that is in the future';
