//! The buffers that a kernel may take, and the scalars that all take.

macro_rules! listed {
    ($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $member:ident,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name { $($(#[$doc])* $member,)* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$member,)*];
        }
    };
}

listed! {
    /// A buffer.
    Role {
        X,
        Dy,
        Residual,
        /// `y` or `dx`.
        Output,
        Dresidual,
        /// `x` again, value by value, for DataNorm's show counts.
        Shows,
        /// A byte for each of the forward pass's vectors, with a bit for each value in it.
        Signs,
        Mask,
        Offsets,
        Weight,
        Bias,
        Slopes,
        Dweight,
        Dbias,
        Dslopes,
        /// Each statistic's count, mean (high and low part) and variance.
        Statistics,
        /// The caller's, likewise.
        Measured,
        /// Each slot's moments or gradient sums, tile by tile.
        Partials,
        /// Each statistic's two sums that pull on the input's gradient.
        Pulls,
        Mean,
        Variance,
        Counter,
        BatchSize,
        BatchSum,
        BatchSquareSum,
        Increment,
    }
}

impl Role {
    /// Whether it has the input's shape, and is read or written in vectors.
    pub fn is_tensor(self) -> bool {
        self as usize <= Self::Dresidual as usize
    }
}

listed! {
    /// A whole number or a flag. Columns and pitches are counted in vectors.
    Size {
        /// The tensors' row pitches, in the order of their roles.
        XPitch,
        DyPitch,
        ResidualPitch,
        OutputPitch,
        DresidualPitch,
        Rows,
        Columns,
        /// Rows in a sample, unless offsets say.
        Outer,
        /// Values in a plane.
        Inner,
        Samples,
        Channels,
        Groups,
        GroupChannels,
        StridedGroups,
        /// Units side by side in a tile.
        Lines,
        /// Slots in a tile, and those that one channel has.
        Slots,
        Repeats,
        TileRows,
        TileColumns,
        ColumnTiles,
        /// Tiles in a sample, unless offsets say, and in all.
        SampleTiles,
        Tiles,
        /// Teams in a cube, threads in a team, and teams in all.
        Teams,
        Members,
        AllTeams,
        /// The part of the matrix that is bound, its number, and how many there are.
        FirstRow,
        EndRow,
        FirstColumn,
        EndColumn,
        Window,
        Windows,
        /// Whether a sweep sums its units, and whether it writes them.
        Reduces,
        Applies,
        /// Whether those sums are whole statistics; are whole parameter gradients; go to partials.
        Concludes,
        Delivers,
        Spills,
        /// Whether each partial takes its own channel's weight.
        Weighs,
        Saves,
        Tracks,
        Counts,
        /// Whether the counter decides the momentum.
        Cumulative,
        Unbiased,
        TracksUnbiased,
        /// Whether a DataNorm increment counts rows; whether the summary absorbs it.
        CountsRows,
        Absorbs,
        SlotDim,
        /// Whether a sweep leaves out the show counts, or everything else.
        SkipsShows,
        SkipsOthers,
        /// How many of this pass's vectors one of the forward pass's holds, as a power of two.
        SignShift,
        SeedLow,
        SeedHigh,
        /// Always 0, which the compiler cannot know.
        Zero,
        /// The sizes and strides of a mask's axes, innermost first.
        MaskSize0,
        MaskSize1,
        MaskSize2,
        MaskSize3,
        MaskSize4,
        MaskStride0,
        MaskStride1,
        MaskStride2,
        MaskStride3,
        MaskStride4,
    }
}

impl Size {
    /// The member `steps` further on.
    pub fn after(self, steps: usize) -> Self {
        Self::ALL[self as usize + steps]
    }
}

listed! {
    /// A real number.
    Number {
        Eps,
        /// The activation's settings.
        Alpha,
        Beta,
        Noise,
        /// The weights of a running value and of the batch's.
        OldWeight,
        NewWeight,
        /// One minus DataNorm's decay, its increment's eps, and its rows as a high and a low part.
        Forgetting,
        IncrementEps,
        BatchHigh,
        BatchLow,
        /// WGSL has no constant for it.
        NaN,
    }
}

/// The scalars of one launch. A kernel reads them as one list of words: the sizes, the numbers and,
/// in WGSL, where each buffer starts in its binding.
#[derive(Clone)]
pub struct Arguments {
    sizes: [u64; Size::ALL.len()],
    numbers: [f64; Number::ALL.len()],
}

impl Arguments {
    pub const FIRST_NUMBER: usize = Size::ALL.len();
    pub const FIRST_ORIGIN: usize = Self::FIRST_NUMBER + Number::ALL.len();
    pub const WORDS: usize = Self::FIRST_ORIGIN + Role::ALL.len();

    pub fn new() -> Self {
        let mut arguments = Self { sizes: [0; Size::ALL.len()], numbers: [0.0; Number::ALL.len()] };
        arguments.set_number(Number::NaN, f64::NAN);
        arguments
    }

    pub fn set(&mut self, size: Size, value: impl Into<usize>) {
        self.sizes[size as usize] = value.into() as u64;
    }

    pub fn set_number(&mut self, number: Number, value: f64) {
        self.numbers[number as usize] = value;
    }

    /// Fills the start of `words`, through a conversion for each kind.
    pub fn write<W>(&self, words: &mut [W], size: impl Fn(u64) -> W, number: impl Fn(f64) -> W) {
        let values = self.sizes.into_iter().map(size).chain(self.numbers.into_iter().map(number));
        words.iter_mut().zip(values).for_each(|(word, value)| *word = value);
    }
}
