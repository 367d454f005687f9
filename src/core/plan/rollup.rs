//! What planning knows of a rollup, and what can be asked of one. Levels and dimensions are numbered from 1.

use super::times::{Grid, Times};
use crate::calendar::{ALL_TIME, Unit, Width, Zone};
use std::rc::Rc;

/// The dimension by which notes, indexes and overflows go.
pub const TENANT: usize = 1;

/// The value of a dimension as its type spells it, or NULL.
pub type Label = Option<String>;

pub struct Rollup {
    pub id: i32,
    /// That of the extension, quoted.
    pub schema: String,
    pub zone: Box<dyn Zone>,
    /// That of its calendar: see `WeekStart::calendar`.
    pub zone_name: String,
    /// The source has a `timestamp` or a `date`.
    pub has_wall_clock_times: bool,
    /// The source has integers that count these.
    pub time_unit: Option<Unit>,
    pub horizon: i64,
    pub watermark: i64,
    pub levels: Vec<Level>,
    pub dimensions: Vec<Dimension>,
    /// In the order of their columns.
    pub measures: Vec<Measure>,
    /// When each key starts to apply, in order.
    pub keys: Vec<i64>,
    /// How many columns the late log has.
    pub logged_columns: usize,
}

pub struct Level {
    pub name: String,
    pub width: Width,
    pub kept: Times,
    /// Its rows of these times await a refresh after a change: a group may repeat, or a sketch be too precise.
    pub outdated: Times,
}

#[derive(Clone, Default)]
pub struct Type {
    pub id: u32,
    pub name: String,
}

#[derive(Default)]
pub struct Dimension {
    pub name: String,
    pub has_formula: bool,
    pub value: Type,
    /// An array has no type for a list of them.
    pub list: Option<Type>,
    /// The type's own `=` and `>`.
    pub equals: String,
    pub follows: String,
    /// Whether a value can be too long for an index.
    pub can_be_wide: bool,
    /// The times that were counted without it.
    pub missing: Times,
}

/// In the templates, `%1$s` is a column, `%2$L` the parameter and `%3$s` the extension's schema.
#[derive(Default)]
pub struct Measure {
    pub number: i32,
    pub name: String,
    pub kind: String,
    pub has_formula: bool,
    pub parameter: String,
    pub build_sql: String,
    pub merge_sql: String,
    pub number_sql: String,
    pub number_shows_values: bool,
    pub sketch_shows_values: bool,
    pub is_keyed: bool,
    pub adds_up: bool,
    /// The built-in aggregate with which a query merges it.
    pub merged_by: Option<String>,
    /// Brings a stored value to a lower parameter.
    pub lower_sql: Option<String>,
    /// The times that were counted without it.
    pub missing: Times,
}

impl Rollup {
    pub fn level(&self, number: usize) -> &Level {
        &self.levels[number - 1]
    }

    pub fn dimension(&self, number: usize) -> &Dimension {
        &self.dimensions[number - 1]
    }

    pub fn measure(&self, number: i32) -> &Measure {
        self.measures.iter().find(|measure| measure.number == number).expect("the rollup has this measure")
    }

    pub fn grid(&self, width: Width) -> Grid<'_> {
        Grid { width, zone: &*self.zone }
    }

    pub fn grid_of(&self, level: usize) -> Grid<'_> {
        self.grid(self.level(level).width)
    }

    /// The times behind the horizon.
    pub fn expired(&self) -> Times {
        (ALL_TIME.start..self.horizon).into()
    }

    /// The levels from which buckets of a width can be made, finest first.
    pub fn levels_dividing(&self, width: Option<Width>) -> Vec<usize> {
        (1..=self.levels.len()).filter(|&n| width.is_none_or(|whole| self.level(n).width.divides(whole))).collect()
    }

    /// The name of each column that a question needs, with the times that were counted without it.
    pub fn gaps<'a>(&'a self, question: &'a Question) -> impl Iterator<Item = (&'a str, &'a Times)> {
        let needed = question.grouped.iter().filter(|number| !question.unseen.contains(number));
        let needed = needed.chain(question.conditions.iter().flat_map(Condition::dimensions));
        let dimensions = needed.map(|&number| self.dimension(number)).map(|it| (&*it.name, &it.missing));
        let measures = question.measures.iter().map(|&number| self.measure(number)).map(|it| (&*it.name, &it.missing));
        dimensions.chain(measures).filter(|(_, missing)| !missing.is_empty())
    }

    /// The name of one of the rollup's own tables or views.
    pub fn store(&self, part: &str) -> String {
        format!("sketch_store.rollup_{}_{part}", self.id)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Condition {
    Among(usize, Vec<Label>),
    /// An expression over these dimensions. One that can raise is tried only on rows that pass every `Among`.
    Sql {
        dimensions: Vec<usize>,
        text: String,
        can_raise: bool,
    },
}

impl Condition {
    pub fn among(dimension: usize, mut labels: Vec<Label>) -> Self {
        labels.sort_unstable();
        labels.dedup();
        Self::Among(dimension, labels)
    }

    pub fn dimensions(&self) -> &[usize] {
        match self {
            Self::Among(dimension, _) => std::slice::from_ref(dimension),
            Self::Sql { dimensions, .. } => dimensions,
        }
    }

    pub fn is_on_tenant(&self) -> bool {
        self.dimensions() == [TENANT]
    }
}

/// A zone, or a start of the week, that is not the rollup's.
pub struct Calendar {
    pub name: String,
    pub zone: Box<dyn Zone>,
}

#[derive(Clone, Default)]
pub struct Question {
    pub times: Times,
    /// Without one, all the times are one bucket, which is NULL.
    pub width: Option<Width>,
    /// That of the buckets, if it is not the rollup's. The times are then finite.
    pub calendar: Option<Rc<Calendar>>,
    pub grouped: Vec<usize>,
    /// Those of `grouped` whose values no one looks at.
    pub unseen: Vec<usize>,
    pub measures: Vec<i32>,
    pub conditions: Vec<Condition>,
    /// A group may come as several rows, which whoever asks will merge.
    pub may_split: bool,
    /// The conditions come from a query on a view, and are tested again on its rows.
    pub is_of_view: bool,
}

impl Question {
    /// Its width, if its buckets are those that the rollup would make.
    pub fn own_width(&self) -> Option<Width> {
        self.width.filter(|_| self.calendar.is_none())
    }

    fn dimensions(&self) -> impl Iterator<Item = usize> {
        self.grouped.iter().chain(self.conditions.iter().flat_map(Condition::dimensions)).copied()
    }

    pub fn names_tenant(&self) -> bool {
        self.dimensions().any(|dimension| dimension == TENANT)
    }

    /// Whether it takes more than the total of a tenant.
    pub fn names_labels(&self) -> bool {
        self.dimensions().any(|dimension| dimension != TENANT)
    }

    /// How many tenants it lists, if it does.
    pub fn listed_tenants(&self) -> Option<usize> {
        let listed = |condition: &Condition| match condition {
            Condition::Among(TENANT, tenants) => Some(tenants.len()),
            _ => None,
        };
        self.conditions.iter().filter_map(listed).min()
    }
}
