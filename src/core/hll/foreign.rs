//! The values of postgresql-hll (storage specification 1.0.0), and its hash.

use super::{Hll, PRECISIONS, UNSET, max_rank};
use crate::class::{Class, Symbol};
use crate::hash::{Algorithm, Hashed, Identity};
use crate::memory::filled;
use crate::{Append, Error, Fault, Memory, Result, Vec};

/// postgresql-hll records nothing of what was hashed, so all its values are of one class.
pub const IDENTITY: Identity = Identity { algorithm: Algorithm::MURMUR3, class: Class::of(Symbol::Prehashed) };
pub const DEFAULT_PRECISION: u8 = 11;
const HIGHEST_PRECISION: u8 = 17;

const UNDEFINED: u8 = 0x10;
const EMPTY: u8 = 0x11;
const EXPLICIT: u8 = 0x12;
const SPARSE: u8 = 0x13;
const FULL: u8 = 0x14;

/// Registers this wide fill up only past 10^11 values, so their limit is not recorded.
const WIDE_ENOUGH: u8 = 5;

#[inline]
pub fn hash(bytes: &[u8], seed: i32) -> i64 {
    mur3::murmurhash3_x64_128(bytes, seed as u32).0 as i64
}

pub fn is_foreign(bytes: &[u8]) -> bool {
    matches!(bytes, [UNDEFINED..=FULL, ..])
}

/// The three parameters that postgresql-hll has besides the precision.
#[derive(Clone, Copy)]
pub struct Options {
    width: u8,
    /// The third byte of its header.
    settings: u8,
}

impl Options {
    pub fn new(regwidth: i64, expthresh: i64, sparseon: i64) -> Result<Self> {
        let refuse = |name: &str, allowed: &str, value: i64| {
            Err(Error::new(Fault::BadParameter, format!("{name} must be {allowed}, not {value}"))
                .hint("The defaults of postgresql-hll are log2m 11, regwidth 5, expthresh -1 and sparseon 1."))
        };
        let cutoff = match expthresh {
            -1 => 63,
            0 => 0,
            1..=8192 if expthresh.count_ones() == 1 => expthresh.trailing_zeros() as u8 + 1,
            _ => return refuse("expthresh", "-1, 0 or a power of two up to 8192", expthresh),
        };
        match (regwidth, sparseon) {
            (1..=7, 0 | 1) => Ok(Self { width: regwidth as u8, settings: (sparseon as u8) << 6 | cutoff }),
            (1..=7, _) => refuse("sparseon", "0 or 1", sparseon),
            _ => refuse("regwidth", "from 1 to 7", regwidth),
        }
    }
}

pub fn read<M: Memory>(bytes: &[u8], memory: M) -> Result<Hll<M>> {
    let &[kind, shape, _, ref body @ ..] = bytes else { return Err(invalid("it is cut short")) };
    let (width, precision) = ((shape >> 5) + 1, shape & 31);
    if !PRECISIONS.contains(&precision) {
        return Err(invalid(format_args!("its log2m is {precision}, not from 4 to 18")));
    }
    let (count, word_width) = (1usize << precision, usize::from(precision + width));
    let registers = match kind {
        EMPTY if body.is_empty() => return Ok(Hll::new(precision, memory)),
        EXPLICIT if body.len().is_multiple_of(8) => return read_explicit(body, Hll::new(precision, memory)),
        SPARSE if body.len() * 8 % word_width < 8 && body.len() <= (count * word_width).div_ceil(8) => {
            let mut registers = filled(0, count, memory);
            for word in words(body, word_width) {
                // Padding can read as a word of zeros, which must not undo the first register.
                let register = &mut registers[word as usize >> width];
                *register = (*register).max((word & ((1 << width) - 1)) as u8);
            }
            registers
        }
        FULL if body.len() * 8 == count * usize::from(width) => {
            let mut registers = filled(0, count, memory);
            registers.iter_mut().zip(words(body, width.into())).for_each(|(register, word)| *register = word as u8);
            registers
        }
        UNDEFINED => {
            return Err(invalid("it is UNDEFINED, so it has no count").hint("Load it as NULL, which merges skip."));
        }
        _ => return Err(invalid(format_args!("{} bytes do not fit its header", bytes.len()))),
    };
    match registers.iter().fold(0, |highest, &rank| rank.max(highest)) {
        0 => Ok(Hll::new(precision, memory)),
        highest if highest >= max_rank(precision) => {
            Err(invalid(format_args!("no hash gives a register of {highest}")))
        }
        // Registers that all fall short of their limit are exact.
        highest if width < WIDE_ENOUGH && highest == (1 << width) - 1 => {
            Ok(Hll { ceiling: Some(highest), ..Hll::from_registers(registers, IDENTITY) })
        }
        _ => Ok(Hll::from_registers(registers, IDENTITY)),
    }
}

fn read_explicit<M: Memory>(body: &[u8], mut sketch: Hll<M>) -> Result<Hll<M>> {
    let hashes = body.as_chunks().0.iter().map(|&hash| i64::from_be_bytes(hash));
    if hashes.len() > 1 << 14 || !hashes.clone().is_sorted_by(|a, b| a < b) {
        return Err(invalid("its hashes are too many, or out of order"));
    }
    for hash in hashes {
        sketch.add(Hashed { hash: hash as u64, identity: IDENTITY })?;
    }
    Ok(sketch)
}

/// Fields of up to 26 bits, highest bit first.
fn words(body: &[u8], width: usize) -> impl Iterator<Item = u32> {
    (0..body.len() * 8 / width).map(move |index| {
        let word = crate::bits::word_at(body, index * width / 8).swap_bytes();
        (word << (index * width % 8) >> (64 - width)) as u32
    })
}

fn write_words<M: Memory>(words: impl Iterator<Item = u32>, width: u8, out: &mut Vec<u8, M>) {
    let (mut bits, mut held) = (0u64, 0);
    for word in words {
        (bits, held) = (bits << width | u64::from(word), held + width);
        while held >= 8 {
            held -= 8;
            out.push((bits >> held) as u8);
        }
    }
    if held > 0 {
        out.push((bits << (8 - held)) as u8);
    }
}

/// Appends the registers, as postgresql-hll would write them. A list has no whole hashes, so it is never EXPLICIT.
pub fn write<M: Memory>(mut sketch: Hll<M>, options: Options, out: &mut Vec<u8, M>) -> Result<()> {
    let Options { width, settings } = options;
    let precision = if sketch.precision == UNSET { DEFAULT_PRECISION } else { sketch.precision };
    let highest = (1u8 << width) - 1;
    check_exportable(&sketch, highest)?;
    let header = |kind| [kind, (width - 1) << 5 | precision, settings];
    if sketch.identity == Identity::NONE {
        out.append_slice(&header(EMPTY));
        return Ok(());
    }

    sketch.settle();
    let ranks = sketch.body.registers(sketch.rule()).iter().map(|&rank| u32::from(rank.min(highest)));
    let used = (0..).zip(ranks.clone()).filter(|&(_, rank)| rank > 0);
    let word_width = precision + width;
    let is_smaller = used.clone().count() * usize::from(word_width) < usize::from(width) << precision;
    // Under eight bits a word, postgresql-hll would read the padding as one more.
    if settings >> 6 == 1 && is_smaller && word_width >= 8 {
        out.append_slice(&header(SPARSE));
        write_words(used.map(|(index, rank): (u32, u32)| index << width | rank), word_width, out);
    } else {
        out.append_slice(&header(FULL));
        write_words(ranks, width, out);
    }
    Ok(())
}

fn check_exportable<M: Memory>(sketch: &Hll<M>, highest: u8) -> Result<()> {
    let (problem, hint) = if ![Identity::NONE, IDENTITY].contains(&sketch.identity) {
        (
            format!("hashed by {}: postgresql-hll would count its values a second time", sketch.identity.algorithm),
            "Build it from the results of hll_hash_text(), hll_hash_bigint() or the like.".into(),
        )
    } else if sketch.precision > HIGHEST_PRECISION {
        (format!("of precision {}", sketch.precision), format!("Lower it with hll_fold(sketch, {HIGHEST_PRECISION})."))
    } else if let Some(ceiling) = sketch.ceiling.filter(|&ceiling| ceiling < highest) {
        (
            format!("whose registers stop at {ceiling} into wider ones"),
            format!("Give regwidth => {}.", (ceiling + 1).ilog2()),
        )
    } else {
        return Ok(());
    };
    Err(Error::new(Fault::Mismatch, format!("cannot export an hll {problem}")).hint(hint))
}

#[cold]
fn invalid(problem: impl std::fmt::Display) -> Error {
    Error::new(Fault::Malformed, format!("invalid postgresql-hll value: {problem}"))
        .hint("Check that postgresql-hll itself can estimate it, and that it was copied whole.")
}
