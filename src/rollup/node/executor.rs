//! RollupScan as a node of the executor.

use super::batches::Batches;
use super::inputs::{Inputs, is_fixed};
use super::planner::Use;
use crate::filter::snapshot::Kept;
use crate::pg::call::Word;
use crate::pg::error::guard;
use crate::pg::expression::{columns_in, evaluate};
use crate::pg::list::{downcast, list_of, pointers, slice};
use crate::pg::memory::{Arena, Context};
use crate::pg::spi::Sink;
use pgrx::pg_sys::{self, CustomScanState, Datum, List, Node, NodeTag, PlanState, ScanState, TupleTableSlot};
use pgrx::{PgMemoryContexts, pg_guard};
use std::ptr::null_mut;

pub const NAME: &std::ffi::CStr = c"RollupScan";

/// The executor sees only the first field. Every callback gets a pointer to the whole, from `create`.
#[repr(C)]
struct State {
    node: CustomScanState,
    /// Lasts as long as the node, though the node's memory drops it.
    reader: *mut Reader,
}

struct Reader {
    /// One pass, with its memory and that of its batch, which go with the node's.
    pass: Option<Batches>,
    memory: std::mem::ManuallyDrop<[Arena; 2]>,
    snapshot: Option<Kept>,
    /// The rows of a batch, and how many batches the pass has had.
    rows: *mut pg_sys::Tuplestorestate,
    batches: usize,
    has_shown_a_row: bool,
    stored: *mut TupleTableSlot,
    used: Use,
    inputs: Inputs,
    /// The last bucket and its verdict. Conditions on the bucket alone are tested once for each run of its rows.
    on_bucket: *mut pg_sys::ExprState,
    last_bucket: Option<(Datum, bool)>,
    /// The place in the view of each column of the scan. If the last is 0, it is the whole row.
    places: Vec<usize>,
}

static mut METHODS: pg_sys::CustomExecMethods = pg_sys::CustomExecMethods {
    CustomName: NAME.as_ptr(),
    BeginCustomScan: Some(begin),
    ExecCustomScan: Some(execute),
    EndCustomScan: Some(end),
    ReScanCustomScan: Some(rescan),
    MarkPosCustomScan: None,
    RestrPosCustomScan: None,
    EstimateDSMCustomScan: None,
    InitializeDSMCustomScan: None,
    ReInitializeDSMCustomScan: None,
    InitializeWorkerCustomScan: None,
    ShutdownCustomScan: None,
    ExplainCustomScan: Some(explain),
};

// These go without pgrx's guard, which would keep only a part of an error.
unsafe extern "C-unwind" {
    fn ExecScan(
        node: *mut ScanState,
        next: pg_sys::ExecScanAccessMtd,
        recheck: pg_sys::ExecScanRecheckMtd,
    ) -> *mut TupleTableSlot;
}

#[pg_guard]
pub unsafe extern "C-unwind" fn create(_plan: *mut pg_sys::CustomScan) -> *mut Node {
    let mut node = CustomScanState { methods: &raw const METHODS, ..Default::default() };
    node.ss.ps.type_ = NodeTag::T_CustomScanState;
    Context::current().keep(State { node, reader: null_mut() }).cast()
}

/// # Safety
/// The node is a RollupScan's.
pub unsafe fn plan_of<'a>(node: *mut CustomScanState) -> &'a pg_sys::CustomScan {
    // SAFETY: the node is live, and so is its plan.
    unsafe { &*(*node).ss.ps.plan.cast() }
}

unsafe fn reader_of<'a>(node: *mut CustomScanState) -> &'a mut Reader {
    // SAFETY: the node is a `State` that has begun.
    unsafe { &mut *(*node.cast::<State>()).reader }
}

#[pg_guard]
unsafe extern "C-unwind" fn begin(node: *mut CustomScanState, executor: *mut pg_sys::EState, flags: i32) {
    // SAFETY: the node is live, and its plan is as `planner::plan` made it. The current context is the query's.
    unsafe {
        let (plan, parent) = (plan_of(node), node.cast::<PlanState>());
        let children = pointers::<pg_sys::Plan>(plan.custom_plans).iter();
        let only_explains = flags & pg_sys::EXEC_FLAG_EXPLAIN_ONLY as i32;
        (*node).custom_ps = list_of(children.map(|&child| pg_sys::ExecInitNode(child, executor, only_explains)));

        let columns = pointers::<pg_sys::TargetEntry>(plan.custom_scan_tlist);
        let places: Vec<_> =
            columns.iter().map(|&column| (*(*column).expr.cast::<pg_sys::Var>()).varattno as usize).collect();
        let stored = list_of(columns.iter().zip(&places).filter(|&(_, &place)| place > 0).map(|(&column, _)| column));
        let shape = pg_sys::BlessTupleDesc(pg_sys::ExecTypeFromTL(stored));
        let is_on_bucket = |it: &*mut Node| places[0] == 1 && is_fixed(*it) && columns_in(*it) == [1];
        let (on_bucket, others): (Vec<_>, _) = pointers(plan.scan.plan.qual).iter().copied().partition(is_on_bucket);
        // A subplan belongs to the node that first compiles it.
        let is_split = !on_bucket.is_empty() && !pg_sys::contain_subplans(plan.scan.plan.qual.cast());
        if is_split {
            (*parent).qual = pg_sys::ExecInitQual(list_of(others), parent);
        }
        let reader = Reader {
            on_bucket: if is_split { pg_sys::ExecInitQual(list_of(on_bucket), parent) } else { null_mut() },
            last_bucket: None,
            pass: None,
            memory: std::mem::ManuallyDrop::new([(); 2].map(|()| Arena::under(Context::current()))),
            snapshot: None,
            rows: pg_sys::tuplestore_begin_heap(false, false, pg_sys::work_mem),
            batches: 0,
            has_shown_a_row: false,
            stored: pg_sys::ExecInitExtraTupleSlot(executor, shape, &pg_sys::TTSOpsMinimalTuple),
            used: Use::from_list(plan.custom_private),
            inputs: Inputs::new(node),
            places,
        };
        (*node.cast::<State>()).reader = PgMemoryContexts::CurrentMemoryContext.leak_and_drop_on_delete(reader);
    }
}

/// # Safety
/// The slot holds a row.
pub unsafe fn values_of(row: *mut TupleTableSlot) -> impl Iterator<Item = (Datum, bool)> {
    // SAFETY: the slot holds a row, and keeps its values until it is cleared.
    unsafe {
        let count = (*(*row).tts_tupleDescriptor).natts;
        if i32::from((*row).tts_nvalid) < count {
            pg_sys::slot_getsomeattrs_int(row, count);
        }
        slice((*row).tts_values, count as usize)
            .iter()
            .copied()
            .zip(slice((*row).tts_isnull, count as usize).iter().copied())
    }
}

impl Reader {
    fn types(&self) -> Vec<pg_sys::Oid> {
        // SAFETY: the slot is the node's.
        let shape = unsafe { pgrx::PgTupleDesc::from_pg_unchecked((*self.stored).tts_tupleDescriptor) };
        shape.iter().map(|column| column.atttypid).collect()
    }

    /// Fills the scan's slot with the next row of a bucket that passes, if there is one.
    unsafe fn show_next(&mut self, node: *mut CustomScanState) -> bool {
        // SAFETY: the node is this reader's.
        unsafe {
            loop {
                cleared(node);
                if self.used.needs_one_row && self.has_shown_a_row || !self.advance(node) {
                    return false;
                }
                self.show(node);
                if self.bucket_passes(node) {
                    return true;
                }
            }
        }
    }

    /// Puts the next row into `stored`, if there is one.
    unsafe fn advance(&mut self, node: *mut CustomScanState) -> bool {
        // SAFETY: the store and the slot are the node's. What a batch leaves in its memory is not used again.
        unsafe {
            while !pg_sys::tuplestore_gettupleslot(self.rows, true, false, self.stored) {
                if self.pass.is_none() {
                    let places = self.places.iter().copied().filter(|&place| place > 0).collect();
                    let request = || self.inputs.request(node, self.used.clone(), places, self.types());
                    self.pass = Some(Batches::new(self.memory[0].enter(request)));
                }
                let types = self.types();
                let Some(pass) = self.pass.as_mut().filter(|pass| !pass.is_done()) else { return false };
                let sink = Sink::new(self.rows, types);
                self.memory[1].reset();
                self.memory[1].enter(|| pass.read(&mut self.snapshot, &sink));
                self.batches += 1;
            }
            true
        }
    }

    unsafe fn bucket_passes(&mut self, node: *mut CustomScanState) -> bool {
        // SAFETY: the scan's slot holds a row, whose first column is the bucket if there are such conditions.
        unsafe {
            let (slot, context) = ((*node).ss.ss_ScanTupleSlot, (*node).ss.ps.ps_ExprContext);
            let bucket = *(*slot).tts_values;
            if !self.on_bucket.is_null() && self.last_bucket.is_none_or(|(last, _)| last != bucket) {
                (*context).ecxt_scantuple = slot;
                self.last_bucket = Some((bucket, evaluate(self.on_bucket, context).is_some_and(bool::of)));
            }
            self.last_bucket.is_none_or(|(_, passes)| passes)
        }
    }

    /// Fills the scan's slot with the columns of `stored`, and with the whole row if that is wanted.
    unsafe fn show(&self, node: *mut CustomScanState) {
        // SAFETY: the scan's slot is virtual and empty, and has the columns of `stored` first.
        unsafe {
            let slot = (*node).ss.ss_ScanTupleSlot;
            let memory = Context::from_raw((*(*node).ss.ps.ps_ExprContext).ecxt_per_tuple_memory);
            let whole = (self.places.last() == Some(&0))
                .then(|| memory.enter(|| pg_sys::ExecFetchSlotHeapTupleDatum(self.stored)));
            for (place, (value, is_null)) in values_of(self.stored).chain(whole.map(|row| (row, false))).enumerate() {
                (*(*slot).tts_values.add(place), *(*slot).tts_isnull.add(place)) = (value, is_null);
            }
            ((*slot).tts_flags, (*slot).tts_nvalid) =
                ((*slot).tts_flags & !(pg_sys::TTS_FLAG_EMPTY as u16), self.places.len() as i16);
        }
    }
}

unsafe fn cleared(node: *mut CustomScanState) {
    // SAFETY: the node is live, and clearing a virtual slot raises no error.
    unsafe {
        let slot = (*node).ss.ss_ScanTupleSlot;
        (*(*slot).tts_ops).clear.expect("every slot can be cleared")(slot);
    }
}

unsafe extern "C-unwind" fn next_row(node: *mut ScanState) -> *mut TupleTableSlot {
    let node = node.cast::<CustomScanState>();
    // SAFETY: the executor calls this with the node.
    unsafe {
        guard(|| reader_of(node).show_next(node));
        (*node).ss.ss_ScanTupleSlot
    }
}

/// When a row of another table has been updated under the query, it is tried again with the row that it had from here.
unsafe extern "C-unwind" fn same_row(node: *mut ScanState, _slot: *mut TupleTableSlot) -> bool {
    let node = node.cast::<CustomScanState>();
    // SAFETY: the executor calls this while it does so. It then keeps whole rows, and so every column is scanned.
    unsafe {
        guard(|| {
            let (retry, reader) = ((*(*node).ss.ps.state).es_epq_active, reader_of(node));
            let place = pg_sys::bms_next_member(plan_of(node).custom_relids, -1) as usize - 1;
            if (*(*retry).relsubs_rowmark.add(place)).is_null() {
                return reader.show_next(node);
            }
            cleared(node);
            let has_row = !(*retry).relsubs_done.add(place).replace(true)
                && pg_sys::EvalPlanQualFetchRowMark(retry, place as u32 + 1, reader.stored);
            has_row.then(|| reader.show(node)).is_some() && reader.bucket_passes(node)
        })
    }
}

unsafe extern "C-unwind" fn execute(node: *mut CustomScanState) -> *mut TupleTableSlot {
    // SAFETY: the node is live. An error jumps over this frame, which holds nothing to drop.
    unsafe {
        let row = ExecScan(node.cast(), Some(next_row), Some(same_row));
        reader_of(node).has_shown_a_row = true;
        row
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn rescan(node: *mut CustomScanState) {
    // SAFETY: the node is live. The pass is dropped before its memory is reset.
    unsafe {
        let (reader, changed) = (reader_of(node), (*node).ss.ps.chgParam);
        (reader.has_shown_a_row, reader.last_bucket) = (false, None);
        if changed.is_null() && reader.batches <= 1 {
            pg_sys::tuplestore_rescan(reader.rows);
        } else {
            (reader.pass, reader.batches) = (None, 0);
            reader.memory[0].reset();
            pg_sys::tuplestore_clear(reader.rows);
            for &child in pointers::<PlanState>((*node).custom_ps) {
                pg_sys::UpdateChangedParamSet(child, changed);
                pg_sys::ExecReScan(child);
            }
        }
        pg_sys::ExecScanReScan(node.cast());
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn end(node: *mut CustomScanState) {
    // SAFETY: the node is live, and is not used again.
    unsafe {
        pg_sys::tuplestore_end(reader_of(node).rows);
        pointers::<PlanState>((*node).custom_ps).iter().for_each(|&child| pg_sys::ExecEndNode(child));
    }
}

/// It tells nothing that the query does not.
#[pg_guard]
unsafe extern "C-unwind" fn explain(node: *mut CustomScanState, _above: *mut List, output: *mut pg_sys::ExplainState) {
    // SAFETY: the first argument is the name, a text.
    unsafe {
        let name = pointers::<Node>(pointers(plan_of(node).custom_exprs)[0])[0];
        if let Some(name) = downcast::<pg_sys::Const>(name, NodeTag::T_Const).filter(|it| !it.constisnull) {
            let name = pg_sys::text_to_cstring(name.constvalue.cast_mut_ptr());
            pg_sys::ExplainPropertyText(c"Rollup".as_ptr(), name, output);
        }
    }
}
