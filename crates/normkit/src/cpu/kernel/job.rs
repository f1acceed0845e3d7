//! The arguments of one kernel call.

use crate::problem::{Activation, Element};

/// How a tile's rows and columns relate to statistics and parameters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Walk {
    /// Statistics and parameters belong to rows: channels first.
    #[default]
    Planes,
    /// Both belong to columns: channels last.
    Columns,
    /// Statistics belong to rows and parameters to columns: layer norm.
    Rows,
    /// The other way round: layer norm over the channels of a channels-first tensor.
    Positions,
}

impl Walk {
    pub const ALL: [Self; 4] = [Self::Planes, Self::Columns, Self::Rows, Self::Positions];
    /// For each of those, the one that does as well where there are no parameters.
    pub const PARALLEL: [Self; 4] = [Self::Planes, Self::Columns, Self::Planes, Self::Columns];
    /// And the one that crosses, with the same statistics.
    pub const CROSSING: [Self; 4] = [Self::Rows, Self::Positions, Self::Rows, Self::Positions];

    pub const fn statistics_by_column(self) -> bool {
        matches!(self, Self::Columns | Self::Positions)
    }

    pub const fn parameters_by_column(self) -> bool {
        matches!(self, Self::Columns | Self::Rows)
    }

    /// Whether parameters run across the statistics, so that the two cannot be folded together.
    pub const fn crosses(self) -> bool {
        self.statistics_by_column() != self.parameters_by_column()
    }
}

/// Where a buffer starts, or null if there is none. Debug builds also know where it ends, and
/// check every access.
#[derive(Debug)]
pub struct Memory<T> {
    start: *mut T,
    #[cfg(debug_assertions)]
    bytes: usize,
}

impl<T> Clone for Memory<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Memory<T> {}

impl<T> Default for Memory<T> {
    fn default() -> Self {
        Self::ABSENT
    }
}

#[cfg_attr(not(debug_assertions), expect(unused_variables))]
impl<T> Memory<T> {
    pub const ABSENT: Self = Self::new(std::ptr::null_mut(), 0);

    #[inline(always)]
    pub const fn new(start: *mut T, len: usize) -> Self {
        Self {
            start,
            #[cfg(debug_assertions)]
            bytes: len * size_of::<T>(),
        }
    }

    #[inline(always)]
    pub fn to_read(values: &[T]) -> Self {
        Self::new(values.as_ptr().cast_mut(), values.len())
    }

    #[inline(always)]
    pub fn to_write(values: &mut [T]) -> Self {
        Self::new(values.as_mut_ptr(), values.len())
    }

    #[inline(always)]
    pub fn is_present(&self) -> bool {
        !self.start.is_null()
    }

    /// Its first value's address, for arithmetic and prefetches.
    #[inline(always)]
    pub fn start(&self) -> *const T {
        self.start
    }

    /// The address of `count` values of type `U`, from the one at `index` on.
    #[inline(always)]
    pub fn at<U>(&self, index: usize, count: usize) -> *mut U {
        #[cfg(debug_assertions)]
        assert!((index + count) * size_of::<U>() <= self.bytes, "an access is out of bounds");
        self.start.cast::<U>().wrapping_add(index)
    }

    /// The same from a `column` of the row at `index`.
    #[inline(always)]
    pub fn along<U>(&self, index: usize, column: usize, count: usize) -> *mut U {
        self.at::<U>(index, column + count).wrapping_add(column)
    }

    #[inline(always)]
    pub fn cast<U>(self) -> Memory<U> {
        Memory {
            start: self.start.cast(),
            #[cfg(debug_assertions)]
            bytes: self.bytes,
        }
    }

    #[inline(always)]
    pub fn part(&self, index: usize, count: usize) -> Self {
        Self::new(self.at(index, count), count)
    }
}

/// Where one operand's part of a tile lies, counted in elements or, for bit maps, in bits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Grid {
    pub memory: Memory<u8>,
    pub origin: usize,
    pub layer_stride: usize,
    pub row_stride: usize,
}

impl Grid {
    pub const ABSENT: Self =
        Self { memory: Memory::ABSENT, origin: 0, layer_stride: 0, row_stride: 0 };

    #[inline(always)]
    pub fn is_present(&self) -> bool {
        self.memory.is_present()
    }

    #[inline(always)]
    pub fn distance(&self, [layers, rows, columns]: [usize; 3]) -> usize {
        layers * self.layer_stride + rows * self.row_stride + columns
    }
}

/// The coefficients that belong to the statistics.
#[derive(Clone, Copy)]
pub enum Statistic {
    /// When measuring, this is the pivot that the sums are taken about.
    Mean,
    /// `xh = (x - mean) * inverse_deviation + correction`, which makes up for the mean's rounding.
    InverseDeviation,
    Correction,
    /// The gradient through the statistics is `inverse_deviation * (c * via_variance + via_mean)`.
    ViaVariance,
    ViaMean,
}

#[derive(Clone, Copy)]
pub enum Affine {
    Weight,
    Bias,
}

/// Tables with an entry for each row or column of the tile, as its [`Walk`] has it.
///
/// The activation's input is `c * weight + bias`. In a walk that [crosses](Walk::crosses), `c` is
/// `xh`. In the others it is just `x - mean`, and the rest is folded into `weight` and `bias`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Coefficients<F> {
    /// One for each [`Statistic`]. The others are parameters.
    pub statistics: [Memory<F>; 5],
    /// One for each [`Affine`].
    pub affine: [Memory<F>; 2],
    pub slope: Memory<F>,
    /// Whether the weight and the bias really have the tensors' type, which only the rows walk takes.
    pub are_stored: bool,
    /// Only in a walk that crosses, and absent unless they are needed.
    pub shift: Memory<F>,
    pub gate: Memory<F>,
}

/// The tensors that only a walk that crosses has. A scale, a shift or a gate is here if it has a
/// value for each element.
#[derive(Clone, Copy, Debug, Default)]
pub struct Crossing<G> {
    pub scale: G,
    pub shift: G,
    pub gate: G,
    pub branch: G,
    pub total: G,
    pub dtotal: G,
    pub dscale: G,
    pub dshift: G,
    pub dgate: G,
    pub dbranch: G,
}

impl<G: Copy> Crossing<G> {
    #[inline(always)]
    pub const fn from_array(all: [G; 10]) -> Self {
        let [scale, shift, gate, branch, total, dtotal, dscale, dshift, dgate, dbranch] = all;
        Self { scale, shift, gate, branch, total, dtotal, dscale, dshift, dgate, dbranch }
    }

    #[inline]
    pub fn each(&self) -> [&G; 10] {
        let Self { scale, shift, gate, branch, total, dtotal, dscale, dshift, dgate, dbranch } =
            self;
        [scale, shift, gate, branch, total, dtotal, dscale, dshift, dgate, dbranch]
    }

    #[inline]
    pub fn each_mut(&mut self) -> [&mut G; 10] {
        let Self { scale, shift, gate, branch, total, dtotal, dscale, dshift, dgate, dbranch } =
            self;
        [scale, shift, gate, branch, total, dtotal, dscale, dshift, dgate, dbranch]
    }

    pub fn outputs(&self) -> [&G; 5] {
        [&self.total, &self.dscale, &self.dshift, &self.dgate, &self.dbranch]
    }
}

/// How many sums a kernel can keep.
pub const SUMS: usize = 3;

/// Where a kernel adds its sums.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sums<F> {
    /// Whether the last sum is wanted: the count of live values, or the gradient of PReLU's slope.
    pub third: bool,
    /// Each sum for each row, and for each column. In a walk that crosses, those that are not
    /// wanted are absent.
    pub rows: [Memory<f64>; SUMS],
    pub columns: [Memory<f64>; SUMS],
    /// Zeros, one for each column and up to the end of a cache line. A few rows are summed here
    /// before they go into `columns`.
    pub recent: [Memory<F>; SUMS],
}

/// A tile of `layers` by `rows` by `width` elements.
///
/// Each layer has its own run of entries in a table that belongs to columns, but for the recent sums.
/// The layers share a table that belongs to rows, except in the rows walk.
#[derive(Clone, Copy, Debug, Default)]
pub struct Job<F> {
    pub walk: Walk,
    pub layers: usize,
    pub rows: usize,
    pub width: usize,
    /// The distance from one layer's entries to the next one's.
    pub layer_entries: usize,
    /// In a table that belongs to rows, the distance from one layer to the next and from one row.
    pub row_entries: [usize; 2],
    /// Whether a walk by column may go down its rows. That changes the order of its sums, so it does
    /// not follow from `width`, which may depend on the threads.
    pub is_narrow: bool,
    pub x: Grid,
    pub dy: Grid,
    pub residual: Grid,
    /// `y` or `dx`.
    pub output: Grid,
    pub dresidual: Grid,
    /// `g` in the arithmetic type, which the first backward kernel keeps so that the second need
    /// not evaluate a smooth activation again. The second's job then has none.
    pub kept: Grid,
    pub crossing: Crossing<Grid>,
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
    /// Whether the statistics are constants to the gradient. They never are in a walk that crosses.
    pub frozen: bool,
    /// Whether to bypass the cache. There must then be an output, and any other must be aligned
    /// like it.
    pub stream: bool,
    /// Whether that also goes for the parts of lines at the ends of a row.
    pub stream_ends: bool,
    /// Whether each row of such an output is whole, aligned vectors.
    pub stream_is_aligned: bool,
    /// Whether a kernel that writes takes turns at several far parts of the tile. When writing
    /// signs, a streamed output's rows must then start on cache lines.
    pub interleave: bool,
    /// If not 0, every input is prefetched this far ahead, on the instruction sets that gain by it.
    pub near: usize,
    /// Whether the outputs are too.
    pub prefetches_outputs: bool,
    /// If neither is 0, a kernel that writes prefetches `x` (forward) or `dy` (backward) this far ahead.
    pub ahead: usize,
}

impl<F: Element> Job<F> {
    /// One with no memory.
    #[inline(always)]
    pub fn new(walk: Walk, activation: Activation) -> Self {
        use Activation::{ClampedRelu, Elu, HardSigmoid, LeakyRelu};
        let settings = match activation {
            LeakyRelu(value) | ClampedRelu(value) | Elu(value) => [value, 0.0],
            HardSigmoid { alpha, beta } => [alpha, beta],
            _ => [0.0; 2],
        };
        Self { walk, activation, settings: settings.map(F::from_f64), ..Self::default() }
    }
}
