//! A rollup as the catalog has it under the active snapshot.

use crate::pg::error::Refusal;
use crate::pg::field::Field;
use crate::pg::function::Value;
use crate::pg::names::cached;
use crate::pg::relation::Relation;
use crate::pg::spi::{self, Row};
use crate::pg::text::{c_string, operator_sql, qualified, type_sql};
use crate::pg::tuple::{Tuple, composite};
use crate::rollup::layout::stored_relation;
use crate::rollup::relation::find_relation;
use crate::rollup::roles;
use crate::rollup::time::{TimeZone, width_of};
use pgrx::PgSqlErrorCode::{ERRCODE_UNDEFINED_OBJECT, ERRCODE_UNDEFINED_TABLE};
use pgrx::pg_sys::{self, Datum, Oid};
use sketch_core::Result;
use sketch_core::calendar::Unit;
use sketch_core::plan::{Dimension, Level, Measure, Query, Rollup, Times, Type, multirange};
use std::cell::Cell;
use std::ffi::CStr;
use std::ops::ControlFlow;

pub struct Definition {
    pub rollup: Rollup,
    pub name: String,
    pub source: Oid,
    pub is_arriving: bool,
    /// Whether working out the inputs of a row can raise.
    pub has_formulas: bool,
    /// The role that called into the extension.
    pub caller: Oid,
    is_entered: Cell<bool>,
}

/// An argument of a function in `sketch_internal`.
pub enum Given<'a> {
    Text(&'a str),
    Times(&'a Times),
}

pub fn catalog(name: &CStr) -> Relation {
    Relation::open(find_relation(c"sketch_internal", name).expect("the catalog is whole"), pg_sys::AccessShareLock)
}

/// The rows that a table of the catalog has for a rollup, whose id is the first column of the table and of `index`.
pub fn entries<T>(table: &CStr, index: &CStr, id: i32, most: usize, read: impl FnMut(Tuple) -> T) -> Vec<T> {
    // SAFETY: the column is an integer.
    unsafe { catalog(table).find(index, &[(pg_sys::BTEqualStrategyNumber, pg_sys::F_INT4EQ, id.into())], most, read) }
}

/// Those of a table with a column `number`, in its order.
fn numbered<T>(table: &CStr, index: &CStr, id: i32, mut read: impl FnMut(Tuple) -> T) -> Vec<T> {
    let mut rows = entries(table, index, id, usize::MAX, |row| (row.field::<i32>(c"number"), read(row)));
    rows.sort_by_key(|&(number, _)| (number == 0, number));
    rows.into_iter().map(|(_, row)| row).collect()
}

fn as_keeper<R>(work: impl FnOnce() -> R) -> R {
    let keeper = catalog(c"rollup").class().relowner;
    roles::as_definer(keeper, work)
}

fn answer<T: Field>(query: Query) -> Option<T> {
    let mut answer = None;
    spi::select(query, |row| answer = row.tuple().maybe(c"answer")).unwrap_or_else(|error| error.raise());
    answer
}

/// A dimension's type, which is asked of the system catalogs so that no table is locked.
fn dimension(level: Option<Oid>, row: Tuple) -> Dimension {
    let (name, has_formula) = (row.field(c"name"), row.maybe::<String>(c"expression").is_some());
    let column = c_string(&format!("d{}", row.field::<i32>(c"number")));
    let known = |id: Oid| (id != Oid::INVALID).then(|| Type { id: id.to_u32(), name: type_sql(id) });
    // SAFETY: these only read the catalogs.
    unsafe {
        let id =
            level.map_or(Oid::INVALID, |level| pg_sys::get_atttype(level, pg_sys::get_attnum(level, column.as_ptr())));
        let Some(value) = known(id) else { return Dimension { name, has_formula, ..Dimension::default() } };
        let described = &*pg_sys::lookup_type_cache(id, (pg_sys::TYPECACHE_EQ_OPR | pg_sys::TYPECACHE_GT_OPR) as i32);
        let (list, equals) = (known(pg_sys::get_array_type(id)), operator_sql(described.eq_opr));
        Dimension {
            name,
            has_formula,
            value,
            list,
            equals,
            follows: operator_sql(described.gt_opr),
            can_be_wide: described.typlen < 0,
            missing: Times::default(),
        }
    }
}

fn measures(id: i32) -> (String, Vec<Measure>, bool) {
    let mut is_parsed = false;
    let mut measures = numbered(c"measure", c"measure_pkey", id, |row| {
        is_parsed |= row.maybe::<String>(c"parsed_by").is_some();
        Measure {
            number: row.field(c"number"),
            name: row.field(c"name"),
            kind: row.field(c"kind"),
            has_formula: row.maybe::<String>(c"expression").is_some(),
            parameter: row.maybe(c"parameter").unwrap_or_default(),
            ..Measure::default()
        }
    });
    let mut schema = String::new();
    let describe = |row: Tuple| {
        let (kind, stored_type): (String, String) = (row.field(c"kind"), row.field(c"stored_type"));
        schema.extend(stored_type.strip_suffix(".hll"));
        for measure in measures.iter_mut().filter(|measure| measure.kind == kind) {
            (measure.build_sql, measure.merge_sql) = (row.field(c"build_sql"), row.field(c"merge_sql"));
            measure.number_sql = row.field(c"number_sql");
            (measure.number_shows_values, measure.sketch_shows_values) =
                (row.field(c"number_shows_values"), row.field(c"sketch_shows_values"));
            (measure.is_keyed, measure.adds_up) = (row.field(c"is_keyed"), row.field(c"adds_up"));
            (measure.merged_by, measure.lower_sql) = (row.maybe(c"merged_by"), row.maybe(c"lower_sql"));
        }
        ControlFlow::Continue(())
    };
    // The kinds are code, which a snapshot from before an update must not turn back.
    catalog(c"measure_kind").scan_committed(describe);
    (schema, measures, is_parsed)
}

impl Definition {
    fn of(row: Tuple, caller: Oid) -> Result<Self> {
        let (id, zone_name): (i32, String) = (row.field(c"id"), row.field(c"time_zone"));
        let owed = |row: Tuple| (row.field::<i32>(c"level"), row.field::<Times>(c"times"));
        let owed = entries(c"owed_buckets", c"owed_buckets_pkey", id, usize::MAX, owed);
        let level = |row: Tuple| {
            let (number, kept): (i32, Times) = (row.field(c"number"), row.field(c"kept"));
            let outdated = owed.iter().find(|it| it.0 == number).map(|(_, owed)| owed & &kept).unwrap_or_default();
            Ok(Level { name: row.field(c"name"), width: width_of(row.field(c"width"))?, kept, outdated })
        };
        let finest = stored_relation(id.into(), "level_1");
        let mut dimensions = numbered(c"dimension", c"dimension_pkey", id, |row| dimension(finest, row));
        let (schema, mut measures, is_parsed) = measures(id);
        entries(c"coverage", c"coverage_pkey", id, usize::MAX, |row| {
            let (kind, name): (String, String) = (row.field(c"kind"), row.field(c"name"));
            let dimension = dimensions.iter_mut().find(|it| kind == "dimension" && it.name == name);
            let measure = measures.iter_mut().find(|it| it.kind == kind && it.name == name);
            if let Some(missing) = dimension.map(|it| &mut it.missing).or(measure.map(|it| &mut it.missing)) {
                *missing = row.field(c"missing");
            }
        });
        let mut keys = entries(c"hash_key", c"hash_key_pkey", id, usize::MAX, |row| row.field(c"starts"));
        keys.sort_unstable();
        let late = stored_relation(id.into(), "late").and_then(cached::<pg_sys::FormData_pg_class>);
        Ok(Self {
            name: row.field(c"name"),
            source: row.field(c"source"),
            // A snapshot from before the update to this release has none.
            is_arriving: row.maybe(c"is_arriving") == Some(true),
            has_formulas: is_parsed
                || row.maybe::<String>(c"predicate").is_some()
                || dimensions.iter().any(|dimension| dimension.has_formula)
                || measures.iter().any(|measure| measure.has_formula),
            caller,
            is_entered: Cell::new(false),
            rollup: Rollup {
                id,
                schema,
                zone: Box::new(TimeZone::named(c_string(&zone_name).as_bytes())?),
                zone_name,
                has_wall_clock_times: matches!(row.field(c"time_type"), pg_sys::TIMESTAMPOID | pg_sys::DATEOID),
                time_unit: row.maybe::<String>(c"time_unit").and_then(|name| Unit::named(name.as_bytes())),
                horizon: row.field(c"horizon"),
                watermark: row.field(c"watermark"),
                levels: numbered(c"level", c"level_pkey", id, level).into_iter().collect::<Result<_>>()?,
                dimensions,
                measures,
                keys,
                logged_columns: late.map_or(0, |late| late.relnatts as usize),
            },
        })
    }

    /// The whole rollup that the current user means by a name. It checks no rights.
    pub fn find(name: &str) -> Result<Self> {
        let stored = |name: &str| {
            // SAFETY: it only reads the backend's state, and the key is of the column's type.
            unsafe {
                let key =
                    (pg_sys::BTEqualStrategyNumber, pg_sys::F_TEXTEQ, crate::pg::text::parse(pg_sys::TEXTOID, name));
                let read = |row: Tuple| Self::of(row, pg_sys::GetUserId());
                catalog(c"rollup").find_by(2, c"rollup_name_key", &[key], 1, read).pop().transpose()
            }
        };
        let has_timescaledb = find_relation(c"_timescaledb_catalog", c"hypertable").is_some();
        if let Some(found) = stored(name)?.filter(|it| !it.is_arriving && !has_timescaledb && !it.has_seen_renames()) {
            return Ok(found);
        }
        let text = "SELECT name AS answer FROM sketch_internal.find_rollup($1)".into();
        let query = Query { text, values: Some(vec![(pg_sys::TEXTOID.to_u32(), name.into())]) };
        let name: String = as_keeper(|| answer(query)).expect("it raises if there is none");
        Ok(stored(&name)?.expect("the snapshot has this rollup"))
    }

    /// Whether the source, or a column that the rollup reads, has had another name.
    fn has_seen_renames(&self) -> bool {
        let source = self.source();
        // SAFETY: a catalog look-up by value, and a name ends in NUL.
        let present = unsafe { qualified(source.relnamespace, source.relname.data.as_ptr()) };
        let differs = |row: Tuple| match &row.field::<Vec<Option<String>>>(c"names")[..] {
            [only] => row.field::<i32>(c"place") == 0 && only.as_ref() != Some(&present),
            _ => row.field::<i32>(c"place") >= 0,
        };
        entries(c"known_name", c"known_name_pkey", self.rollup.id, usize::MAX, differs).contains(&true)
    }

    /// Runs `work` as a function of language `sketch_definer` would be.
    pub fn enter<R>(&self, work: impl FnOnce() -> R) -> R {
        if self.is_entered.replace(true) {
            return work();
        }
        let result = as_keeper(work);
        self.is_entered.set(false);
        result
    }

    /// The value of an expression over the rollup's row `r`, and over the arguments from `$2` on.
    pub fn ask<T: Field>(&self, expression: &str, arguments: &[Given]) -> Option<T> {
        let given = arguments.iter().map(|argument| match argument {
            Given::Text(text) => (pg_sys::TEXTOID.to_u32(), text.to_string()),
            Given::Times(times) => (pg_sys::TSTZMULTIRANGEOID.to_u32(), multirange(times)),
        });
        let values = [(pg_sys::INT4OID.to_u32(), self.rollup.id.to_string())].into_iter().chain(given).collect();
        let text = format!("SELECT {expression} AS answer FROM sketch_internal.rollup r WHERE id = $1");
        self.enter(|| answer(Query { text, values: Some(values) }))
    }

    pub fn source(&self) -> pg_sys::FormData_pg_class {
        cached(self.source).unwrap_or_else(|| {
            Refusal::new(ERRCODE_UNDEFINED_OBJECT, format!("rollup \"{}\" does not exist", self.name))
                .hint("It was dropped after this transaction began.")
                .raise()
        })
    }

    /// One of the rollup's own tables or views.
    pub fn part(&self, name: &str) -> Oid {
        stored_relation(self.rollup.id.into(), name).unwrap_or_else(|| {
            Refusal::new(ERRCODE_UNDEFINED_TABLE, format!("rollup \"{}\" has lost one of its parts", self.name))
                .hint("Unless it has just been dropped, see problem in sketch.rollups.")
                .raise()
        })
    }

    /// Runs a query as the rollup's owner.
    pub fn select(&self, query: Query, take: impl FnMut(Row)) -> std::result::Result<(), crate::pg::error::Raised> {
        self.enter(|| roles::as_owner(self.source().relowner, || spi::select(query, take)))
    }

    pub fn dimension_number(&self, name: &str) -> usize {
        let spelled = self.rollup.dimensions.iter().position(|dimension| dimension.name == name).map(|place| place + 1);
        let matched = || self.ask::<i32>("sketch_internal.dimension_number(r, $2)", &[Given::Text(name)]);
        spelled.or_else(|| Some(matched()? as usize)).expect("it raises if there is none")
    }

    pub fn measure_number(&self, name: &str, kind: &str) -> i32 {
        let spelled = self.rollup.measures.iter().find(|measure| measure.name == name && measure.kind == kind);
        let matched = || self.ask("sketch_internal.measure_number(r, $2, $3)", &[Given::Text(name), Given::Text(kind)]);
        spelled.map(|measure| measure.number).or_else(matched).expect("it raises if there is none")
    }
}

/// A row of `sketch_internal.rollup`, which a function that runs as the extension's owner has passed.
impl Value<'_> for Definition {
    unsafe fn of(datum: Datum) -> Self {
        // SAFETY: it is a composite value, which names its type.
        let row = unsafe {
            let (header, (type_oid, modifier)) = composite(datum);
            Tuple::new(header, pg_sys::lookup_rowtype_tupdesc_copy(type_oid, modifier))
        };
        let definition = Self::of(row, roles::caller()).unwrap_or_else(|error| crate::pg::error::raise(error));
        definition.is_entered.set(true);
        definition
    }
}
