//! A sliding frame gives the bytes of a plain merge.

use crate::support::{Hll, Subject, open};
use fastrand::Rng;
use sketch_core::window::Window;
use sketch_core::{Heap, Sketch};
use std::collections::VecDeque;

#[test]
fn any_run_of_pushes_and_pops_equals_a_plain_merge() {
    let mut random = Rng::with_seed(6);
    for width in [1, 2, 30, 63, 64, 65, 128, 129, 300] {
        let (mut window, mut frame) = (Window::<Hll, Heap>::new(Heap), VecDeque::new());
        for step in 0..1000u64 {
            let size = [0, 1, 3, 10, 200][random.usize(..5)];
            frame.push_back((random.u8(..8) > 0).then(|| Hll::of(8, step * 50..step * 50 + size).bytes()));
            window.push(frame.back().unwrap().as_deref()).unwrap();
            let kept = if random.u16(..400) == 0 { random.usize(..=width) } else { width };
            while frame.len() > kept {
                frame.pop_front();
                window.pop().unwrap();
            }
            let mut plain = Hll::unset(Heap);
            frame.iter().flatten().for_each(|bytes| plain.merge_stored(&open(bytes)).unwrap());
            assert_eq!(window.merged(Heap).unwrap().bytes(), plain.bytes(), "width {width}, step {step}");
        }
    }
}
