//! The query for a plan. Each part of it has the columns `bucket`, `d1`..., `overflow` and `m1`...

use super::rollup::{Condition, Measure, Question, Rollup, TENANT};
use super::times::Times;
use super::writer::{BY_TENANT, BY_TIME, Writer, columns, joined, literal};
use super::{Piece, Plan, Store, Tenants};
use crate::calendar::{ALL_TIME, Width, spelled};

/// Up to this many ranges of a level are each a scan of their own.
const MAX_SCANS: usize = 4;
/// A longer list of tenants is tested against the rows of a range, and not looked up.
const MAX_LOOK_UPS: usize = 2000;

#[derive(Clone, Copy)]
pub enum Step {
    Build,
    Merge,
}

/// A column of a view.
#[derive(Clone, Copy, PartialEq)]
pub enum Column {
    Bucket,
    Dimension(usize),
    Stored(i32),
    Number(i32),
    IsFinal,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Any,
    Oldest,
    Newest,
}

/// What a grant hides, besides the rows that fail its filter.
#[derive(Clone, Default, PartialEq)]
pub struct Hidden {
    /// The fewest distinct values that a group may have, in each of some measures.
    pub min_size: Option<(i32, Vec<i32>)>,
    pub top_values: bool,
}

impl Hidden {
    pub fn sized_by(&self) -> &[i32] {
        self.min_size.as_ref().map_or(&[], |(_, measures)| measures)
    }

    /// Conditions, each after an AND, that a group may be seen.
    pub(super) fn large_enough(&self, size: impl Fn(i32) -> String) -> String {
        let least = self.min_size.as_ref().map_or(0, |&(least, _)| least);
        self.sized_by().iter().map(|&measure| format!(" AND {} >= {least}", size(measure))).collect()
    }
}

impl Plan {
    /// A writer for this plan. Only a query on a few ranges of stored rows is worth keeping.
    pub fn writer<'a>(&self, rollup: &'a Rollup, question: &Question) -> Writer<'a> {
        let is_plain = |piece: &Piece| piece.store != Store::Source && piece.times.parts().len() <= MAX_SCANS;
        match self.late.is_empty() && self.classes.is_empty() && self.pieces.iter().all(is_plain) {
            true => Writer::reusable(rollup, &question.conditions),
            false => Writer::new(rollup),
        }
    }
}

impl Writer<'_> {
    fn filled(&self, template: &str, measure: &Measure, column: &str) -> String {
        let parameter = literal(&measure.parameter);
        template.replace("%2$L", &parameter).replace("%3$s", &self.rollup.schema).replace("%1$s", column)
    }

    /// A NULL of the type in which a measure is stored.
    fn nothing(&self, number: i32) -> String {
        format!("(NULL::{}).m{number}", self.rollup.store("level_1"))
    }

    /// Under keys, each row is hashed with that of its time. A function fetches it, so that it is in no statement.
    fn built(&self, measure: &Measure) -> String {
        let (column, keys) = (format!("m{}", measure.number), &self.rollup.keys[..]);
        let keys = if measure.is_keyed { keys } else { &[] };
        let unkeyed = (keys.first() != Some(&ALL_TIME.start)).then(|| (ALL_TIME.start, column.clone()));
        let keyed = keys.iter().map(|&start| {
            let key = format!("sketch_store.hash_key({}, '{}')", self.rollup.id, spelled(start));
            (start, format!("sketch_store.sketch_keyed({column}, (SELECT {key}))"))
        });
        let periods = unkeyed.into_iter().chain(keyed).map(|(start, value)| {
            let end = keys.iter().copied().find(|&key| key > start).unwrap_or(ALL_TIME.end);
            let built = self.filled(&measure.build_sql, measure, &value);
            match start..end {
                ALL_TIME => built,
                period => format!("{built} FILTER (WHERE {})", self.in_times("at", &period.into())),
            }
        });
        joined(periods, &format!(" OPERATOR({}.||) ", self.rollup.schema))
    }

    /// A select list, after a comma, that builds measures from rows or merges them.
    pub fn measures(&self, numbers: &[i32], step: Step) -> String {
        self.each_measure(numbers, |measure| match step {
            Step::Build => self.built(measure),
            Step::Merge => self.filled(&measure.merge_sql, measure, &format!("m{}", measure.number)),
        })
    }

    fn each_measure(&self, numbers: &[i32], write: impl Fn(&Measure) -> String) -> String {
        numbers.iter().map(|&number| format!(", {} AS m{number}", write(self.rollup.measure(number)))).collect()
    }

    /// No rows give no group.
    fn grouping(question: &Question) -> String {
        match (question.width, &question.grouped[..]) {
            (None, []) => "HAVING count(*) > 0".into(),
            (width, grouped) => {
                let keys = format!("{}{}", if width.is_some() { ", 1" } else { "" }, columns("d", grouped));
                format!("GROUP BY{} HAVING true", &keys[1..])
            }
        }
    }

    fn aggregated(&self, question: &Question, rows: &str, measures: &str) -> String {
        format!(
            "SELECT {} AS bucket{}, NULL::integer AS overflow{measures} FROM {rows}{} {}",
            self.bucket_of("at", question),
            columns("d", &question.grouped),
            self.conditions(question.conditions.iter()),
            Self::grouping(question)
        )
    }

    fn raw(&self, question: &Question, rows: &str) -> String {
        // A refresh will leave out a row on which any expression raises, so it must raise here too.
        let dimensions =
            (1..).zip(&self.rollup.dimensions).filter(|(n, it)| it.has_formula && !question.grouped.contains(n));
        let measures =
            self.rollup.measures.iter().filter(|it| it.has_formula && !question.measures.contains(&it.number));
        let unasked = dimensions.map(|(n, _)| format!("d{n}")).chain(measures.map(|it| format!("m{}", it.number)));
        let aggregated = self.aggregated(question, rows, &self.measures(&question.measures, Step::Build));
        unasked.fold(aggregated, |query, input| query + &format!(" AND count({input}) >= 0"))
    }

    /// The parts for what is yet to be added to buckets behind the horizon.
    pub fn late(&self, question: &Question, times: &Times) -> Vec<String> {
        let sound = |timed: &str| format!("{} WHERE counted AND error IS NULL", self.evaluated(timed));
        // A row that has moved takes its count and its sums along. No other measure can give it up.
        let taken = self.each_measure(&question.measures, |measure| match measure.adds_up {
            true => format!("-{}", self.built(measure)),
            false => self.nothing(measure.number),
        });
        let moved = self.aggregated(question, &sound(&(self.changes(times) + " AND pg_sketch_has_moved")), &taken);
        let unlogged = self.unlogged.iter().map(|rows| self.raw(question, &sound(&self.timed(rows, times))));
        [self.raw(question, &self.rows("late_rows", times)), moved].into_iter().chain(unlogged).collect()
    }

    /// `among` lists the tenants of the piece if `listed` counts them, and is else a further condition, if any.
    fn stored(
        &self,
        question: &Question,
        store: Store,
        times: &Times,
        among: &str,
        listed: Option<usize>,
    ) -> Vec<String> {
        let (table, level, totals) = match store {
            Store::Totals(level) => ("totals".into(), level, format!(" AND level = {level}")),
            Store::Level(level) => (format!("level_{level}"), level, String::new()),
            Store::Source => unreachable!("the source is not stored"),
        };
        // Such rows may be indexed, and marked as wide, by what was the tenant.
        let is_outdated = self.rollup.level(level).outdated.overlaps(times);
        let is_looked_up =
            !is_outdated && listed.into_iter().chain(question.listed_tenants()).any(|count| count <= MAX_LOOK_UPS);
        let alias = if is_looked_up {
            BY_TENANT
        } else if self.is_reusable() {
            BY_TIME
        } else {
            "stored"
        };
        // The index on tenants leaves out the wide rows.
        let sides: &[&str] = match is_looked_up || question.conditions.iter().any(Condition::is_on_tenant) {
            _ if is_outdated => &[""],
            true if self.rollup.dimension(TENANT).can_be_wide => &[" AND NOT wide", " AND wide"],
            true => &[" AND NOT wide"],
            false => &[""],
        };
        let scans = match times.parts() {
            parts if (1..=MAX_SCANS).contains(&parts.len()) => parts.iter().cloned().map(Times::from).collect(),
            _ => vec![times.clone()],
        };
        let is_own = question.own_width() == Some(self.rollup.level(level).width);
        let select = format!(
            "SELECT {} AS bucket{}, overflow{} FROM {} {alias}",
            if is_own { "bucket".into() } else { self.bucket_of("bucket", question) },
            columns("d", &question.grouped),
            self.each_measure(&question.measures, |measure| {
                let lowered = measure.lower_sql.as_deref().filter(|_| is_outdated);
                self.filled(lowered.unwrap_or("%1$s"), measure, &format!("m{}", measure.number))
            }),
            self.rollup.store(&table)
        );
        let conditions = format!("{totals}{among}{}", self.conditions(question.conditions.iter()));
        let scans = scans.iter().map(|times| format!("{select} WHERE {}{conditions}", self.in_times("bucket", times)));
        scans.flat_map(|scan| sides.iter().map(move |side| format!("{scan}{side}"))).collect()
    }

    /// A query with a row for each group of the question. It holds only under the plan's snapshot.
    pub fn groups(&self, plan: &Plan, question: &Question) -> String {
        let has_every_dimension = question.grouped.len() == self.rollup.dimensions.len();
        self.query(plan, question, question.own_width().filter(|_| has_every_dimension))
    }

    /// The same while buckets are being written, when even a level of the question's width may repeat a group.
    pub fn rebuilt(&self, plan: &Plan, question: &Question) -> String {
        self.query(plan, question, None)
    }

    /// The rows of a level of width `own` need no merging.
    fn query(&self, plan: &Plan, question: &Question, own: Option<Width>) -> String {
        let (mut whole, mut parts) = (Vec::new(), Vec::new());
        let late = question.width.map_or(Times::all(), |width| self.rollup.grid(width).around(&plan.late));
        for &Piece { store, ref times, tenants } in &plan.pieces {
            let (among, listed) = match tenants {
                Tenants::All => (String::new(), None),
                Tenants::OfClass(class) => {
                    (format!(" AND {}", self.among(TENANT, &plan.classes[class])), Some(plan.classes[class].len()))
                }
                Tenants::OfNoClass => {
                    (format!(" AND {} IS NOT TRUE", self.among(TENANT, &plan.classes.concat())), None)
                }
            };
            let stored =
                |times: Times| (!times.is_empty()).then(|| self.stored(question, store, &times, &among, listed));
            match store {
                Store::Source => {
                    let is_alone = plan.pieces.len() == 1 && plan.late.is_empty();
                    let rows = self.rows("rows", times) + &among;
                    if is_alone { &mut whole } else { &mut parts }.push(self.raw(question, &rows));
                }
                Store::Level(level) if own == Some(self.rollup.level(level).width) => {
                    let split = &late | &self.rollup.level(level).outdated;
                    whole.extend(stored(times - &split).into_iter().flatten());
                    parts.extend(stored(times & &split).into_iter().flatten());
                }
                _ => parts.extend(stored(times.clone()).into_iter().flatten()),
            }
        }
        if !plan.late.is_empty() {
            parts.extend(self.late(question, &plan.late));
        } else if plan.pieces.is_empty() {
            parts.extend(self.stored(question, Store::Level(1), &Times::default(), "", None));
        }
        if question.may_split {
            whole.append(&mut parts);
        } else if !parts.is_empty() {
            whole.push(self.merged(question, &parts));
        }
        whole.join(" UNION ALL ")
    }

    fn merged(&self, question: &Question, parts: &[String]) -> String {
        format!(
            "SELECT {} AS bucket{}, max(overflow) AS overflow{} FROM ({}) parts {}",
            if question.width.is_some() { "bucket" } else { "NULL::timestamptz" },
            columns("d", &question.grouped),
            self.measures(&question.measures, Step::Merge),
            parts.join(" UNION ALL "),
            Self::grouping(question)
        )
    }

    /// Some columns of the groups that a grant lets its reader see.
    pub fn shown(&self, plan: &Plan, question: &Question, shown: &[Column], hidden: &Hidden, order: Order) -> String {
        let rollup = self.rollup;
        let number = |number: i32| {
            self.filled(&rollup.measure(number).number_sql, rollup.measure(number), &format!("m{number}"))
        };
        let column = |&column: &Column| match column {
            Column::Bucket => "bucket".into(),
            Column::Dimension(number) => format!("d{number}"),
            Column::Stored(it) if hidden.top_values && rollup.measure(it).sketch_shows_values => self.nothing(it),
            Column::Number(it) if hidden.top_values && rollup.measure(it).number_shows_values => {
                format!("CASE WHEN false THEN {} END", number(it))
            }
            Column::Stored(number) => format!("m{number}"),
            Column::Number(measure) => number(measure),
            Column::IsFinal => {
                let open = question.width.map_or(ALL_TIME.start, |width| rollup.grid(width).floor(rollup.watermark));
                format!("bucket < {}", self.moment(open))
            }
        };
        format!(
            "SELECT {} FROM ({}) groups WHERE true{}{}",
            joined(shown.iter().map(column), ", "),
            self.groups(plan, question),
            hidden.large_enough(number),
            match order {
                Order::Any => "",
                Order::Oldest => " ORDER BY bucket",
                Order::Newest => " ORDER BY bucket DESC",
            }
        )
    }

    /// The `n` most frequent values in the question's first measure, for each group.
    pub fn top(&self, plan: &Plan, question: &Question, hidden: &Hidden, n: Option<i32>) -> String {
        let (grouped, measure) = (&question.grouped, question.measures[0]);
        let shown: Vec<_> = grouped.iter().map(|&it| Column::Dimension(it)).chain([Column::Stored(measure)]).collect();
        format!(
            "SELECT {}, value, count, lower, upper FROM ({}) merged, {}.topk_items(m{measure}, {}::integer) \
             WITH ORDINALITY ORDER BY {}ordinality",
            self.dimensions_json(grouped),
            self.shown(plan, question, &shown, hidden, Order::Any),
            self.rollup.schema,
            n.map_or("NULL".into(), |n| format!("'{n}'")),
            grouped.iter().map(|number| format!("d{number}, ")).collect::<String>()
        )
    }
}
