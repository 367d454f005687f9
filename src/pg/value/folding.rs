//! citext, whose equality is that of the database's locale.

use super::scalar::server_text_is_utf8;
use pgrx::pg_sys;
use sketch_core::class::Folding;
use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

unsafe extern "C-unwind" {
    fn str_tolower(text: *const c_char, len: usize, collation: pg_sys::Oid) -> *mut c_char;
}

/// citext folds case under the default collation, whatever the column's is. The result is in the current context.
pub fn lower<'a>(mixed: &[u8]) -> &'a [u8] {
    // SAFETY: it reads `len` bytes and returns a new C string.
    unsafe {
        let lower = pg_sys::ffi::pg_guard_ffi_boundary(|| {
            str_tolower(mixed.as_ptr().cast(), mixed.len(), pg_sys::DEFAULT_COLLATION_OID)
        });
        CStr::from_ptr(lower).to_bytes()
    }
}

/// What text that folded to `lower` depends on. All but the Turkic locales fold ASCII alike.
pub fn behind(lower: &[u8]) -> Folding {
    static OF_DATABASE: OnceLock<Folding> = OnceLock::new();
    match *OF_DATABASE.get_or_init(of_database) {
        turkic @ (Folding::Turkic | Folding::TurkicInContext) => turkic,
        _ if lower.is_ascii() => Folding::Any,
        folding => folding,
    }
}

/// Locales are told apart by what they do, since hundreds of names stand for the same few rules.
fn of_database() -> Folding {
    // SAFETY: it only reads a global.
    let (is_utf8, is_single_byte) = (server_text_is_utf8(), unsafe { pg_sys::pg_database_encoding_max_length() } == 1);
    let is_utf8 = is_utf8 && !is_single_byte;
    let folds = |mixed: &str, to: &str| is_utf8 && lower(mixed.as_bytes()) == to.as_bytes();
    let upper_half: Vec<u8> = (0x80..=0xFF).collect();
    // In the other multibyte encodings, which are the EUC family, those bytes are a full-width A.
    let capitals = if is_single_byte {
        &upper_half[..]
    } else if is_utf8 {
        "É".as_bytes()
    } else {
        b"\xA3\xC1"
    };
    match (lower(b"I") != b"i", folds("ΟΣ", "ος")) {
        (true, true) => Folding::TurkicInContext,
        (true, false) => Folding::Turkic,
        _ if folds("Ì", "i\u{307}\u{300}") => Folding::Lithuanian,
        (_, true) => Folding::InContext,
        _ if lower(capitals) == capitals => Folding::Ascii,
        _ => Folding::ByLetter,
    }
}
