//! The instruction sets that the kernels are compiled for.

use std::fmt::{self, Display};
use std::str::FromStr;

use fearless_simd::Level;

use crate::problem::Error;

/// An instruction set. The best that the processor has is chosen at run time, with no build flags.
///
/// ```
/// use normkit::{Engine, SimdLevel};
///
/// for level in SimdLevel::available() {
///     assert_eq!(Engine::new().with_level(level)?.level(), level);
/// }
/// # Ok::<(), normkit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SimdLevel {
    /// 128-bit vectors that need no detection: SSE2 on x86-64, and what the compiler makes of
    /// plain arrays on processors that are neither x86-64 nor 64-bit Arm.
    Portable,
    /// 64-bit Arm's 128-bit vectors.
    Neon,
    /// x86-64's 256-bit vectors, with FMA and F16C.
    Avx2,
    /// x86-64's 512-bit vectors, from Ice Lake and Zen 4 on.
    Avx512,
}

impl SimdLevel {
    const ALL: [Self; 4] = [Self::Portable, Self::Neon, Self::Avx2, Self::Avx512];

    /// The levels that this processor runs, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|level| level.is_available())
    }

    pub(crate) fn best() -> Self {
        Self::available().last().unwrap_or(Self::Portable)
    }

    pub(crate) fn is_available(self) -> bool {
        match (self, Level::new()) {
            (Self::Portable, _) => cfg!(not(target_arch = "aarch64")),
            #[cfg(target_arch = "aarch64")]
            (Self::Neon, found) => found.as_neon().is_some(),
            #[cfg(target_arch = "x86_64")]
            (Self::Avx2, found) => found.as_avx2().is_some(),
            #[cfg(target_arch = "x86_64")]
            (Self::Avx512, found) => {
                super::avx512::detect_extensions();
                found.as_avx512().is_some()
            }
            _ => false,
        }
    }

    pub(crate) fn vector_bytes(self) -> usize {
        match self {
            Self::Portable | Self::Neon => 16,
            Self::Avx2 => 32,
            Self::Avx512 => 64,
        }
    }

    /// The level's name, which [`FromStr`] reads back.
    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Neon => "neon",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        }
    }
}

impl Display for SimdLevel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for SimdLevel {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let wanted = name.trim().replace('-', "").to_ascii_lowercase();
        Self::ALL.into_iter().find(|level| level.name() == wanted).ok_or_else(|| {
            Error::invalid(
                "level",
                format!("one of {}", Self::ALL.map(Self::name).join(", ")),
                format!("{name:?}"),
            )
        })
    }
}
