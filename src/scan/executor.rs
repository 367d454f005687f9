//! SketchScan as a node of the executor.

use super::job::Job;
use super::work::Work;
use crate::pg::error::raise;
use crate::pg::memory::{Context, hash_memory_limit};
use pgrx::pg_guard;
use pgrx::pg_sys::ffi::pg_guard_ffi_boundary;
use pgrx::pg_sys::{self, CustomScanState, ScanOptions, TupleTableSlot};
use sketch_core::Vec;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;

pub const NAME: &std::ffi::CStr = c"SketchScan";

/// The executor sees only the first field. Every callback gets a pointer to the whole, from `create`.
#[repr(C)]
struct State {
    node: CustomScanState,
    scan: pg_sys::TableScanDesc,
    /// One pass. A rescan starts it anew, since its bounds may have changed.
    work: Option<Work>,
    /// The groups that are still to be handed on.
    ready: Range<usize>,
    is_at_end: bool,
    /// The bounds of conditions, kept across passes, since each compiling may call the JIT.
    compiled: Vec<*mut pg_sys::ExprState, Context>,
}

static mut METHODS: pg_sys::CustomExecMethods = pg_sys::CustomExecMethods {
    CustomName: NAME.as_ptr(),
    BeginCustomScan: Some(begin),
    ExecCustomScan: Some(execute),
    EndCustomScan: Some(end),
    ReScanCustomScan: Some(rescan),
    MarkPosCustomScan: None,
    RestrPosCustomScan: None,
    EstimateDSMCustomScan: Some(shared_size),
    InitializeDSMCustomScan: Some(share),
    ReInitializeDSMCustomScan: Some(share_again),
    InitializeWorkerCustomScan: Some(join),
    ShutdownCustomScan: None,
    ExplainCustomScan: None,
};

#[pg_guard]
pub unsafe extern "C-unwind" fn create(_plan: *mut pg_sys::CustomScan) -> *mut pg_sys::Node {
    let mut node = CustomScanState { methods: &raw const METHODS, ..Default::default() };
    node.ss.ps.type_ = pg_sys::NodeTag::T_CustomScanState;
    let memory = Context::current();
    let state =
        State { node, scan: null_mut(), work: None, ready: 0..0, is_at_end: false, compiled: Vec::new_in(memory) };
    memory.keep(state).cast()
}

#[pg_guard]
unsafe extern "C-unwind" fn begin(node: *mut CustomScanState, _executor: *mut pg_sys::EState, _flags: i32) {
    // SAFETY: the node is live. Its conditions are for the table's rows, which the loop tests, not for its results.
    unsafe { (*node).ss.ps.qual = null_mut() };
}

#[pg_guard]
unsafe extern "C-unwind" fn execute(node: *mut CustomScanState) -> *mut TupleTableSlot {
    unsafe extern "C-unwind" fn still_passes(_: *mut pg_sys::ScanState, _: *mut TupleTableSlot) -> bool {
        true
    }
    // SAFETY: the node is live.
    unsafe { pg_sys::ExecScan(node.cast(), Some(next_group), Some(still_passes)) }
}

#[pg_guard]
unsafe extern "C-unwind" fn next_group(node: *mut pg_sys::ScanState) -> *mut TupleTableSlot {
    // SAFETY: the node is a `State`, and its slot is virtual, with a column for each output.
    unsafe {
        let state = &mut *node.cast::<State>();
        let slot = state.node.ss.ss_ScanTupleSlot;
        let clear = (*(*slot).tts_ops).clear.expect("every slot can be cleared");
        pg_guard_ffi_boundary(|| clear(slot));
        if state.ready.is_empty() && !state.is_at_end {
            state.read_table();
        }
        let (Some(group), Some(work)) = (state.ready.next(), &mut state.work) else {
            // A table may have thousands of partitions, each with a node of its own.
            state.end_work();
            return slot;
        };
        let mut column = 0;
        let put = |value: Option<pg_sys::Datum>| {
            *(*slot).tts_values.add(column) = value.unwrap_or(pg_sys::Datum::null());
            *(*slot).tts_isnull.add(column) = value.is_none();
            column += 1;
        };
        let row_memory = Context::from_raw((*state.node.ss.ps.ps_ExprContext).ecxt_per_tuple_memory);
        row_memory.enter(|| work.hand_on(group, put)).unwrap_or_else(|error| raise(error));
        pg_sys::ExecStoreVirtualTuple(slot)
    }
}

impl State {
    /// Reads to the end of the table, or until the groups fill their memory. A group may then be handed on again.
    unsafe fn read_table(&mut self) {
        // SAFETY: the node is live, and has its table open.
        unsafe {
            let (table, executor) = (self.node.ss.ss_currentRelation, self.node.ss.ps.state);
            if self.scan.is_null() {
                let allowed = ScanOptions::SO_ALLOW_STRAT | ScanOptions::SO_ALLOW_SYNC | ScanOptions::SO_ALLOW_PAGEMODE;
                let flags = ScanOptions::SO_TYPE_SEQSCAN | allowed;
                self.scan = pg_sys::heap_beginscan(table, (*executor).es_snapshot, 0, null_mut(), null_mut(), flags);
            }
            let mut work = match self.work.take() {
                Some(mut work) => {
                    work.forget_groups();
                    work
                }
                None => self.start_work(),
            };
            let (limit, memory) = (hash_memory_limit(), work.memory());
            while work.groups() <= 1 || work.group_bytes() <= limit {
                pgrx::check_for_interrupts!();
                let taken = work.take_page(self.scan, |bound| self.evaluate(bound, memory));
                let Some(removed) = taken.unwrap_or_else(|error| raise(error)) else {
                    self.is_at_end = true;
                    break;
                };
                if let Some(instruments) = self.node.ss.ps.instrument.as_mut() {
                    instruments.nfiltered1 += removed as f64;
                }
            }
            self.ready = 0..work.groups();
            self.work = Some(work);
        }
    }

    unsafe fn start_work(&self) -> Work {
        // SAFETY: the plan is the one that the planner read. The work is kept in this node, whose memory is its parent.
        unsafe {
            let plan = &*self.node.ss.ps.plan.cast::<pg_sys::CustomScan>();
            let job = Job::read(plan.custom_scan_tlist, plan.scan.plan.qual).expect("the planner has read this job");
            Work::new(job, (*self.node.ss.ss_currentRelation).rd_att, *self.compiled.allocator())
        }
    }

    fn end_work(&mut self) {
        (self.work, self.ready) = (None, 0..0);
    }

    /// `bound` is an expression of an integer-like type, from this node's plan.
    unsafe fn evaluate(&mut self, bound: *mut pg_sys::Node, memory: Context) -> Option<i64> {
        let (node, mut is_null) = (&raw mut self.node.ss.ps, false);
        // SAFETY: the expression is compiled for this node, in memory that lasts as long as it does.
        unsafe {
            let known = self.compiled.iter().copied().find(|&it| (*it).expr == bound.cast());
            let expression = known.unwrap_or_else(|| {
                let expression = self.compiled.allocator().enter(|| pg_sys::ExecInitExpr(bound.cast(), node));
                self.compiled.push(expression);
                expression
            });
            let (run, context) = ((*expression).evalfunc.expect("the expression is ready"), (*node).ps_ExprContext);
            let value = memory.enter(|| pg_guard_ffi_boundary(|| run(expression, context, &mut is_null))).value();
            (!is_null).then(|| match pg_sys::get_typlen(pg_sys::exprType(bound)) {
                2 => (value as i16).into(),
                4 => (value as i32).into(),
                _ => value as i64,
            })
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn rescan(node: *mut CustomScanState) {
    // SAFETY: the node is a `State`.
    unsafe {
        let state = &mut *node.cast::<State>();
        state.end_work();
        state.is_at_end = false;
        pg_sys::ReScanExprContext(state.node.ss.ps.ps_ExprContext);
        if !state.scan.is_null() {
            pg_sys::heap_rescan(state.scan, null_mut(), false, false, false, false);
        }
        pg_sys::ExecScanReScan(node.cast());
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn end(node: *mut CustomScanState) {
    // SAFETY: the node is a `State`.
    unsafe {
        let scan = (*node.cast::<State>()).scan;
        if !scan.is_null() {
            pg_sys::heap_endscan(scan);
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn shared_size(node: *mut CustomScanState, _workers: *mut pg_sys::ParallelContext) -> usize {
    // SAFETY: the node is live, and has its table open.
    unsafe { pg_sys::table_parallelscan_estimate((*node).ss.ss_currentRelation, (*(*node).ss.ps.state).es_snapshot) }
}

#[pg_guard]
unsafe extern "C-unwind" fn share(
    node: *mut CustomScanState,
    _workers: *mut pg_sys::ParallelContext,
    shared: *mut c_void,
) {
    // SAFETY: `shared` has the size that `shared_size` asked for.
    unsafe {
        let (table, snapshot) = ((*node).ss.ss_currentRelation, (*(*node).ss.ps.state).es_snapshot);
        pg_sys::table_parallelscan_initialize(table, shared.cast(), snapshot);
        (*node.cast::<State>()).scan = pg_sys::table_beginscan_parallel(table, shared.cast());
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn share_again(
    node: *mut CustomScanState,
    _workers: *mut pg_sys::ParallelContext,
    shared: *mut c_void,
) {
    // SAFETY: `share` has set `shared` up, for a heap table.
    unsafe { pg_sys::table_block_parallelscan_reinitialize((*node).ss.ss_currentRelation, shared.cast()) }
}

#[pg_guard]
unsafe extern "C-unwind" fn join(node: *mut CustomScanState, _contents: *mut pg_sys::shm_toc, shared: *mut c_void) {
    // SAFETY: the node is a `State`, and the leader has set `shared` up.
    unsafe {
        (*node.cast::<State>()).scan = pg_sys::table_beginscan_parallel((*node).ss.ss_currentRelation, shared.cast())
    }
}
