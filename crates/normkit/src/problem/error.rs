//! The one error type.

use std::fmt::Display;

/// Why a call was refused. A refused call has changed nothing.
///
/// ```
/// use normkit::{Layout, Norm};
///
/// let error = Norm::group(&[2, 6, 5], Layout::ChannelsFirst, 4).unwrap_err();
/// assert_eq!(error.to_string(), "groups: expected a divisor of the 6 channels, found 4");
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is wrong.
    #[error("{argument}: expected {expected}, found {found}")]
    Invalid {
        /// The argument's name.
        argument: &'static str,
        /// What it had to be.
        expected: String,
        /// What it was.
        found: String,
    },
    /// The request is sound, but this machine or back end cannot serve it.
    #[error("{0} is not supported here")]
    Unsupported(String),
    /// The caller's [`Collective`](crate::Collective) failed, for this reason.
    #[error("the collective failed: {0}")]
    Collective(String),
    /// A GPU, its driver or its compiler is missing or has failed.
    #[error("{0}")]
    Device(String),
    /// Memory for statistics, scratch or an output could not be had.
    #[error("cannot allocate {}", if *.bytes == 0 { "the driver's memory".into() } else { format!("{} bytes", .bytes) })]
    OutOfMemory {
        /// The size of the allocation that failed, or 0 if a GPU's driver made it.
        bytes: usize,
    },
}

impl Error {
    /// An [`Invalid`](Self::Invalid) error.
    #[cold]
    pub fn invalid(argument: &'static str, expected: impl Display, found: impl Display) -> Self {
        Self::Invalid { argument, expected: expected.to_string(), found: found.to_string() }
    }
}

/// A result whose error is [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// Returns [`Error::Invalid`] unless the condition holds. The last two arguments are format strings.
#[doc(hidden)]
#[macro_export]
macro_rules! ensure_argument {
    ($holds:expr, $argument:expr, $expected:literal, $found:literal) => {
        let holds: bool = $holds;
        if !holds {
            let (expected, found) = (format_args!($expected), format_args!($found));
            Err($crate::Error::invalid($argument, expected, found))?;
        }
    };
}
pub use ensure_argument as ensure;

/// `Vec::resize` that reports a failed allocation instead of aborting.
pub(crate) fn try_resize<T: Clone + Default>(values: &mut Vec<T>, len: usize) -> Result<()> {
    let (bytes, more) = (len.saturating_mul(size_of::<T>()), len.saturating_sub(values.len()));
    values.try_reserve_exact(more).map_err(|_| Error::OutOfMemory { bytes })?;
    values.resize(len, T::default());
    Ok(())
}
