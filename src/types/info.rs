//! What a stored sketch says of itself.

use super::generic::with_stored;
use crate::pg::call::jsonb;
use crate::pg::varlena::Bytes;
use pgrx::IntoDatum;
use sketch_core::bloom::Parameters;
use sketch_core::envelope::VERSION;
use sketch_core::hash::Identity;
use sketch_core::header::Layout;
use sketch_core::hll::UNSET;
use sketch_core::topk::Totals;

/// As JSON. An unset sketch has none.
fn parameters(layout: Layout) -> String {
    match layout {
        Layout::HllList { precision: UNSET, .. } | Layout::BloomList(Parameters { capacity: 0, .. }) => "{}".into(),
        Layout::Topk(Totals { k: 0, .. }) => "{}".into(),
        Layout::Topk(Totals { k, .. }) => format!(r#"{{"k": {k}}}"#),
        Layout::HllList { precision, .. } | Layout::HllDense { precision, .. } => {
            format!(r#"{{"log2m": {precision}}}"#)
        }
        Layout::BloomList(Parameters { capacity, fp_rate, .. })
        | Layout::BloomDense(Parameters { capacity, fp_rate, .. }) => {
            format!(r#"{{"capacity": {capacity}, "fp_rate": {fp_rate}}}"#)
        }
    }
}

sql_function! {
    fn info(call, sketch: Bytes) {
        let (header, len) = with_stored(sketch, |stored| Ok((stored.head.header, stored.bytes.len())))?;
        let identity = (header.identity != Identity::NONE).then_some(header.identity);
        let encoding = match header.layout {
            _ if identity.is_none() => "empty",
            Layout::HllDense { .. } | Layout::BloomDense(_) => "dense",
            _ => "list",
        };
        call.row([
            header.layout.type_name().into_datum(),
            i32::from(VERSION).into_datum(),
            jsonb(&parameters(header.layout)),
            encoding.into_datum(),
            identity.map(|identity| identity.algorithm.to_string()).into_datum(),
            identity.map(|identity| identity.class.to_string()).into_datum(),
            (len as i32).into_datum(),
        ])
    }
}
