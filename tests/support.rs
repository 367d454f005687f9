//! Sketches of numbers, behind one trait so that a test can run against every type.

use sketch_core::bloom::{self, Parameters};
use sketch_core::class::{Class, Symbol};
use sketch_core::envelope::{Paging, Stored, page_crc};
use sketch_core::hash::{Hashed, Identity, xxh3};
use sketch_core::verify::Kind;
use sketch_core::{Append, Heap, Sketch, hll, topk};

pub type Hll = hll::Hll<Heap>;
pub type Bloom = bloom::Bloom<Heap>;
pub type Topk = topk::Topk<Heap>;

pub const NUMBERS: Identity = Identity::plain(Class::of(Symbol::Number));

pub fn number(value: u64) -> Hashed {
    Hashed { hash: xxh3(&value.to_le_bytes()), identity: NUMBERS }
}

pub trait Subject: Sketch<Heap> {
    const KIND: Kind;
    /// Each is a set of parameters, with sizes on both sides of every change in its representation.
    const CASES: &[(u32, &[u64])];

    fn empty(case: u32) -> Self;
    fn put(&mut self, value: u64);

    fn of(case: u32, values: impl IntoIterator<Item = u64>) -> Self {
        let mut sketch = Self::empty(case);
        values.into_iter().for_each(|value| sketch.put(value));
        sketch
    }

    fn before_encoding(&mut self) {}

    fn bytes(&mut self) -> Vec<u8> {
        let mut out = sketch_core::Vec::new();
        self.before_encoding();
        self.encode(&mut out).unwrap();
        out.to_vec()
    }

    fn each_size() -> impl Iterator<Item = (u32, u64)> {
        Self::CASES.iter().flat_map(|&(case, sizes)| sizes.iter().map(move |&size| (case, size)))
    }
}

impl Subject for Hll {
    const KIND: Kind = Kind::Hll;
    const CASES: &[(u32, &[u64])] = &[
        (4, &[0, 1, 2, 3, 100, 100_000]),
        (7, &[16, 17, 5000]),
        (11, &[50, 256, 257, 30_000]),
        (14, &[0, 1, 50, 256, 257, 2048, 2049, 200_000]),
        (18, &[32_700, 40_000]),
    ];

    fn empty(precision: u32) -> Self {
        Self::new(precision as u8, Heap)
    }

    fn put(&mut self, value: u64) {
        self.add(number(value)).unwrap();
    }
}

impl Subject for Bloom {
    const KIND: Kind = Kind::Bloom;
    const CASES: &[(u32, &[u64])] = &[(1, &[0, 1]), (300, &[3, 64, 100, 300]), (30_000, &[200, 4096, 4097, 30_000])];

    fn empty(capacity: u32) -> Self {
        Self::new(Parameters::new(capacity.into(), 0.01).unwrap(), Heap)
    }

    fn put(&mut self, value: u64) {
        self.add(number(value)).unwrap();
    }
}

/// Up to `k` values, where a topk is exact and so has the laws of the others but for idempotence.
impl Subject for Topk {
    const KIND: Kind = Kind::Topk;
    const CASES: &[(u32, &[u64])] = &[(1, &[0, 1]), (10, &[3, 10]), (1000, &[1000])];

    fn empty(k: u32) -> Self {
        Self::new(k, Heap)
    }

    fn put(&mut self, value: u64) {
        self.add(number(value), 1, value.to_string().as_bytes()).unwrap();
    }

    fn before_encoding(&mut self) {
        self.make_labels_text(|raw, text| text.append_slice(raw));
    }
}

/// Runs generic tests against each of the named types.
macro_rules! for_types {
    ($tests:tt: $($module:ident = $subject:ty),*) => {
        $(mod $module { $crate::support::for_types!(@each $subject, $tests); })*
    };
    (@each $subject:ty, [$($test:ident),*]) => {
        $(#[test] fn $test() { super::$test::<$subject>() })*
    };
}
pub(crate) use for_types;

pub fn open(bytes: &[u8]) -> Stored<'_> {
    Stored::open::<Heap>(bytes).unwrap()
}

/// Makes every CRC right again, as one who forges a value would.
pub fn reseal(bytes: &mut [u8]) {
    let Ok(paging) = Paging::of(bytes, bytes.len()) else { return };
    for page in 0..paging.pages() {
        if let Some((content, crc)) = bytes[paging.range(page)].split_last_chunk_mut() {
            *crc = page_crc(page, content).to_le_bytes();
        }
    }
}

/// The registers that about `count` random values would leave, without hashing them.
pub fn simulated(precision: u8, count: f64, random: &mut fastrand::Rng) -> Hll {
    let load = count / f64::from(1u32 << precision);
    let mut registers = sketch_core::Vec::new();
    registers.extend((0..1 << precision).map(|_| {
        // A register is at most k with probability exp(-load / 2^k).
        let ratio = load / -(1.0 - random.f64()).ln();
        ((ratio.to_bits() >> 52) as i64 - 1022).clamp(0, hll::max_rank(precision).into()) as u8
    }));
    Hll::from_registers(registers, NUMBERS)
}

pub fn root_mean_square(errors: &[f64]) -> f64 {
    (errors.iter().map(|error| error * error).sum::<f64>() / errors.len() as f64).sqrt()
}
