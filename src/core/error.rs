//! What can go wrong, in the words that users see.

pub type Result<T> = std::result::Result<T, Error>;

/// Each kind has its own SQLSTATE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Checksum { page: usize, stored: u32, computed: u32 },
    Malformed,
    BadText,
    NewerVersion,
    BadParameter,
    Mismatch,
    Limit,
}

/// Boxed, so that a `Result` on the per-row path fits in registers.
#[derive(Debug)]
pub struct Error(Box<Report>);

#[derive(Debug)]
pub struct Report {
    pub fault: Fault,
    pub message: String,
    pub hint: String,
}

impl Error {
    #[cold]
    pub fn new(fault: Fault, message: impl Into<String>) -> Self {
        let hint = match fault {
            Fault::Checksum { .. } | Fault::Malformed => {
                "Find a stored value with sketch.scrub('table name') or sketch.scrub_rollup('name'), then repair it."
            }
            _ => "",
        };
        Self(Box::new(Report { fault, message: message.into(), hint: hint.into() }))
    }

    #[cold]
    pub fn malformed(problem: impl std::fmt::Display) -> Self {
        Self::new(Fault::Malformed, format!("invalid sketch: {problem}"))
    }

    #[cold]
    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.0.hint = hint.into();
        self
    }
}

impl std::ops::Deref for Error {
    type Target = Report;

    fn deref(&self) -> &Report {
        &self.0
    }
}
