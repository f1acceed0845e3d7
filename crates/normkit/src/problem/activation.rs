//! The activations that fuse with a norm.

use std::str::FromStr;

use super::{Error, Result, ensure};

/// The function applied last, to `z = weight * xh + bias + residual`.
///
/// Slopes at kinks are PyTorch's, and NaN in gives NaN out. [`FromStr`] reads the names of
/// PyTorch's functions, with their default settings, and also `none` and `gelu_tanh`.
///
/// ```
/// use normkit::Activation;
///
/// assert_eq!("leaky_relu".parse(), Ok(Activation::LeakyRelu(0.01)));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `z`.
    #[default]
    Identity,
    /// `max(z, 0)`.
    Relu,
    /// `z` above 0, and `slope * z` elsewhere.
    LeakyRelu(f64),
    /// `min(max(z, 0), max)`.
    ClampedRelu(f64),
    /// Leaky ReLU with learned slopes, which [`Norm::prelu`](crate::Norm::prelu) supplies.
    Prelu,
    /// `z` above 0, and `alpha * (exp(z) - 1)` elsewhere.
    Elu(f64),
    /// `1 / (1 + exp(-z))`.
    Sigmoid,
    /// `tanh(z)`.
    Tanh,
    /// `min(max(alpha * z + beta, 0), 1)`.
    HardSigmoid {
        /// The slope of the middle part.
        alpha: f64,
        /// The value at 0.
        beta: f64,
    },
    /// `z * min(max(z / 6 + 1 / 2, 0), 1)`.
    HardSwish,
    /// `z * sigmoid(z)`.
    Silu,
    /// `z * (1 + erf(z / sqrt(2))) / 2`.
    Gelu,
    /// `z * (1 + tanh(sqrt(2 / pi) * (z + 0.044715 * z^3))) / 2`.
    GeluTanh,
}

impl Activation {
    /// ReLU clamped at 6.
    pub const RELU6: Self = Self::ClampedRelu(6.0);

    /// PyTorch's hard sigmoid.
    pub const HARD_SIGMOID: Self = Self::HardSigmoid { alpha: 1.0 / 6.0, beta: 0.5 };

    const NAMED: [(&str, Self); 14] = [
        ("none", Self::Identity),
        ("identity", Self::Identity),
        ("relu", Self::Relu),
        ("leaky_relu", Self::LeakyRelu(0.01)),
        ("relu6", Self::RELU6),
        ("elu", Self::Elu(1.0)),
        ("sigmoid", Self::Sigmoid),
        ("tanh", Self::Tanh),
        ("hardsigmoid", Self::HARD_SIGMOID),
        ("hardswish", Self::HardSwish),
        ("silu", Self::Silu),
        ("swish", Self::Silu),
        ("gelu", Self::Gelu),
        ("gelu_tanh", Self::GeluTanh),
    ];

    /// SparseConvNet's `leakiness`, from 0 (ReLU) to 1 (no activation).
    pub fn from_leakiness(leakiness: f64) -> Result<Self> {
        ensure!((0.0..=1.0).contains(&leakiness), "leakiness", "0 to 1", "{leakiness}");
        Ok(match leakiness {
            0.0 => Self::Relu,
            1.0 => Self::Identity,
            slope => Self::LeakyRelu(slope),
        })
    }

    /// The activation of a name that [parses](FromStr), or of `"prelu"` or `"clamped_relu"`. It takes
    /// as many of the settings as it has, and keeps its default where one is `None`.
    pub fn named(name: &str, [first, second]: [Option<f64>; 2]) -> Result<Self> {
        let exact = Self::NAMED
            .iter()
            .chain(&[("prelu", Self::Prelu), ("clamped_relu", Self::RELU6)])
            .find(|at| at.0 == name);
        Ok(match exact.map_or_else(|| name.parse(), |at| Ok(at.1))? {
            Self::LeakyRelu(slope) => Self::LeakyRelu(first.unwrap_or(slope)),
            Self::ClampedRelu(max) => Self::ClampedRelu(first.unwrap_or(max)),
            Self::Elu(alpha) => Self::Elu(first.unwrap_or(alpha)),
            Self::HardSigmoid { alpha, beta } => {
                Self::HardSigmoid { alpha: first.unwrap_or(alpha), beta: second.unwrap_or(beta) }
            }
            plain => plain,
        })
    }

    /// Whether a backward pass must be given the residual again. For the other activations a bit
    /// an element, kept in [`Saved`](crate::Saved), is enough.
    pub fn backward_needs_residual(self) -> bool {
        self != Self::Identity && !self.has_two_slopes()
    }

    pub(crate) fn has_two_slopes(self) -> bool {
        matches!(self, Self::Relu | Self::LeakyRelu(_) | Self::ClampedRelu(_))
    }

    pub(crate) fn check(self) -> Result<()> {
        if let Self::ClampedRelu(max) = self {
            ensure!(max >= 0.0, "activation", "a maximum of at least 0", "{self:?}");
        }
        let finite = match self {
            Self::LeakyRelu(value) | Self::Elu(value) => value.is_finite(),
            Self::HardSigmoid { alpha, beta } => alpha.is_finite() && beta.is_finite(),
            _ => true,
        };
        ensure!(finite, "activation", "finite settings", "{self:?}");
        Ok(())
    }
}

impl FromStr for Activation {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let letters = |name: &str| name.trim().replace(['_', '-'], "").to_ascii_lowercase();
        let wanted = letters(name);
        let known = Self::NAMED.iter().find(|(name, _)| letters(name) == wanted);
        known.map(|&(_, activation)| activation).ok_or_else(|| {
            Error::invalid(
                "activation",
                format!("one of {}", Self::NAMED.map(|(name, _)| name).join(", ")),
                format!("{name:?}"),
            )
        })
    }
}
