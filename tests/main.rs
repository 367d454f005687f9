//! Tests of the core crate, in one program so that they link once.

mod bloom_accuracy;
mod damage;
mod foreign;
mod golden;
mod hll_accuracy;
mod laws;
mod overlap;
mod plan;
mod plausible;
mod support;
mod topk_bounds;
mod window;
