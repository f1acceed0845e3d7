//! The arguments of one kernel call.

use crate::problem::Activation;

/// How a tile's rows and columns relate to statistics and parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Walk {
    /// Statistics and parameters belong to rows: channels first.
    Planes,
    /// Both belong to columns: channels last.
    Columns,
    /// Statistics belong to rows and parameters to columns: layer norm.
    Rows,
}

/// Where one operand's part of a tile lies, counted in elements or, for bit maps, in bits.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// Null if the call has no such operand.
    pub base: *mut u8,
    pub origin: usize,
    pub layer_stride: usize,
    pub row_stride: usize,
}

impl Grid {
    pub const ABSENT: Self =
        Self { base: std::ptr::null_mut(), origin: 0, layer_stride: 0, row_stride: 0 };

    #[inline(always)]
    pub fn is_present(&self) -> bool {
        !self.base.is_null()
    }

    #[inline(always)]
    pub fn distance(&self, [layers, rows, columns]: [usize; 3]) -> usize {
        layers * self.layer_stride + rows * self.row_stride + columns
    }
}

/// Tables with an entry for each row or column of the tile, as its [`Walk`] has it.
///
/// The activation's input is `c * weight + bias`. In the rows walk `c` is `xh`. In the others it is
/// just `x - mean`, since there the statistics can be folded into `weight` and `bias` beforehand.
#[derive(Clone, Copy, Debug)]
pub struct Coefficients<F> {
    /// When measuring, this is the pivot that the sums are taken about.
    pub mean: *const F,
    /// `xh = (x - mean) * scale + shift`, where `shift` makes up for the rounding of the mean.
    pub scale: *const F,
    pub shift: *const F,
    /// The gradient that flows through the statistics is `scale * (c * tilt + lift)`.
    pub tilt: *const F,
    pub lift: *const F,
    /// The parameters; the others are statistics.
    pub weight: *const F,
    pub bias: *const F,
    pub slope: *const F,
}

/// How many sums a reducing kernel can keep.
pub const SUMS: usize = 3;

/// Where a reducing kernel adds its sums.
#[derive(Clone, Copy, Debug)]
pub struct Sums<F> {
    /// Whether the last sum is wanted: the count of live values, or the gradient of PReLU's slope.
    pub third: bool,
    /// For each row, in the planes and rows walks.
    pub rows: [*mut f64; SUMS],
    /// For each column, in the columns walk and, unless null, in the rows walk.
    pub columns: [*mut f64; SUMS],
    /// Zeros, one for each column and up to the end of a cache line. A few rows are summed here
    /// before they go into `columns`.
    pub recent: [*mut F; SUMS],
}

/// A tile of `layers` by `rows` by `width` elements. Only the planes walk has several layers.
#[derive(Clone, Copy, Debug)]
pub struct Job<F> {
    pub walk: Walk,
    pub layers: usize,
    pub rows: usize,
    pub width: usize,
    pub x: Grid,
    pub dy: Grid,
    pub residual: Grid,
    /// `y` or `dx`.
    pub output: Grid,
    pub dresidual: Grid,
    /// A bit map of the values that count. Bit maps are followed by four readable bytes.
    pub live: Grid,
    /// A bit map of where the activation has its second slope. The forward pass writes it, and then
    /// each row must start on a byte and own its last one.
    pub signs: Grid,
    pub coefficients: Coefficients<F>,
    pub sums: Sums<F>,
    pub activation: Activation,
    /// The activation's settings, converted once.
    pub settings: [F; 2],
    /// Whether the statistics are constants to the gradient, as they never are in the rows walk.
    pub frozen: bool,
    /// Whether to bypass the cache. There must then be an output, and any `dresidual` must be
    /// aligned like it.
    pub stream: bool,
    /// Whether that also goes for the parts of lines at the ends of a row.
    pub stream_ends: bool,
    /// Whether a kernel that writes takes turns at several far parts of the tile. When writing
    /// signs, a streamed output's rows must then start on cache lines.
    pub interleave: bool,
    /// If not 0, a kernel that writes prefetches `x` (forward) or `dy` (backward) this far ahead.
    pub ahead: usize,
    /// If not 0, every input is prefetched this far ahead, on the instruction sets that gain by it.
    pub near: usize,
}
