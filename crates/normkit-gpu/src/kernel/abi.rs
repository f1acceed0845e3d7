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
        Branch,
        Total,
        Dtotal,
        Dbranch,
        /// These six have a row for each sample, or one for all, unless they are tensors like `x`.
        Scale,
        Shift,
        Gate,
        Dscale,
        Dshift,
        Dgate,
        /// `x` again, value by value, for DataNorm's show counts.
        Shows,
        /// A byte for each of the forward pass's vectors, with a bit for each value in it.
        Signs,
        Mask,
        Offsets,
        Weight,
        Bias,
        Slopes,
        /// The bias as the forward pass read it, in its record.
        KeptBias,
        Dweight,
        Dbias,
        Dslopes,
        /// Each statistic's count, mean (high and low part) and variance.
        Statistics,
        /// The caller's, likewise.
        Measured,
        /// Each slot's moments or gradient sums, tile by tile.
        Partials,
        /// Two rows: each statistic's sum of `weight * g`, and of that times `xh`.
        Sums,
        /// Five rows: each statistic's coefficients, for a sweep that keeps parameters apart.
        Factors,
        /// This rank's moments as a collective sends them, and those of all ranks.
        Message,
        Messages,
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
    /// How many come first, and have a pitch.
    pub const PITCHED: usize = Self::Dgate as usize + 1;
    pub const PARAMETER_GRADIENTS: [Self; 3] = [Self::Dweight, Self::Dbias, Self::Dslopes];
}

listed! {
    /// A whole number or a flag. Columns and pitches are counted in what a kernel loads at once.
    Size {
        /// The row pitches, in the order of their roles.
        XPitch,
        DyPitch,
        ResidualPitch,
        OutputPitch,
        DresidualPitch,
        BranchPitch,
        TotalPitch,
        DtotalPitch,
        DbranchPitch,
        ScalePitch,
        ShiftPitch,
        GatePitch,
        DscalePitch,
        DshiftPitch,
        DgatePitch,
        Rows,
        Columns,
        /// Rows in a sample, unless offsets say.
        Outer,
        /// Vectors in a plane.
        Plane,
        Samples,
        Channels,
        Statistics,
        StridedGroups,
        /// How much of the bias a forward sweep copies.
        KeptBias,
        /// Slots in a tile, or the parameters in a band.
        Slots,
        /// Rows in a tile, or the units that a sample's bands take turns at.
        TileRows,
        TileColumns,
        Tiles,
        AllTeams,
        FirstParameterCube,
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
        Completes,
        WritesGradients,
        WritesPartials,
        /// Whether each partial takes its own channel's weight.
        WeighsPartials,
        Saves,
        Tracks,
        Unbiased,
        EpsIsFloor,
        TracksUnbiased,
        /// Whether a DataNorm increment counts rows; whether the summary absorbs it.
        CountsRows,
        Absorbs,
        /// Whether a sweep leaves out the show counts, or everything else.
        SkipsShows,
        SkipsOthers,
        /// How many of this pass's vectors one of the forward pass's holds, as a power of two.
        SignShift,
        SeedLow,
        SeedHigh,
        /// Always 0, which the compiler cannot know.
        Zero,
        /// The strides of a mask's axes, innermost first.
        MaskStride0,
        MaskStride1,
        MaskStride2,
        MaskStride3,
        MaskStride4,
        /// From here on they are divisors, which come with their reciprocals. First the mask's sizes.
        MaskSize0,
        MaskSize1,
        MaskSize2,
        MaskSize3,
        MaskSize4,
        Groups,
        GroupChannels,
        /// The slots that one channel has in a tile, and that one group has.
        Repeats,
        GroupSlots,
        /// Units side by side in a tile.
        Lines,
        ColumnTiles,
        /// Tiles in a sample, unless offsets say, and the tables of partials that they leave.
        SampleTiles,
        SampleTables,
        /// Teams in a cube, and threads in a team.
        Teams,
        Members,
        /// The same in the cubes of a merge from the first that adds up parameters.
        ParameterTeams,
        ParameterMembers,
        SlotDim,
    }
}

impl Size {
    const DIVISORS: usize = Self::ALL.len() - Self::MaskSize0 as usize;

    /// The member `steps` further on.
    pub fn after(self, steps: usize) -> Self {
        Self::ALL[self as usize + steps]
    }

    /// Which word holds `u32::MAX` divided by it, if it is a divisor.
    pub fn reciprocal(self) -> Option<usize> {
        (self as usize >= Self::MaskSize0 as usize).then_some(self as usize + Self::DIVISORS)
    }
}

listed! {
    /// A real number.
    Number {
        Eps,
        /// The weight's offset, as a high and a low part: the sum may cancel.
        OffsetHigh,
        OffsetLow,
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
        /// What follows the moments in a message.
        FirstNote,
        SecondNote,
        /// WGSL has no constant for it.
        NaN,
    }
}

/// The scalars of one launch. A kernel reads them as one list of words: the sizes, the divisors'
/// reciprocals, the numbers as bits of `f32` and then in the widest type, and in WGSL where each buffer starts in its binding.
#[derive(Clone)]
pub struct Arguments {
    sizes: [u64; Self::FIRST_NUMBER],
    numbers: [f64; Number::ALL.len()],
}

impl Arguments {
    pub const FIRST_SINGLE: usize = Size::ALL.len() + Size::DIVISORS;
    pub const FIRST_NUMBER: usize = Self::FIRST_SINGLE + Number::ALL.len();
    pub const FIRST_ORIGIN: usize = Self::FIRST_NUMBER + Number::ALL.len();
    pub const WORDS: usize = Self::FIRST_ORIGIN + Role::ALL.len();

    pub fn new() -> Self {
        let mut arguments =
            Self { sizes: [0; Self::FIRST_NUMBER], numbers: [0.0; Number::ALL.len()] };
        arguments.set_number(Number::NaN, f64::NAN);
        arguments
    }

    pub fn set(&mut self, size: Size, value: impl Into<usize>) {
        let value = value.into();
        self.sizes[size as usize] = value as u64;
        if let Some(word) = size.reciprocal() {
            self.sizes[word] = (u32::MAX / (value as u32).max(1)).into();
        }
    }

    #[cfg(test)]
    pub fn get(&self, size: Size) -> u64 {
        self.sizes[size as usize]
    }

    pub fn set_number(&mut self, number: Number, value: f64) {
        self.numbers[number as usize] = value;
        self.sizes[Self::FIRST_SINGLE + number as usize] = (value as f32).to_bits().into();
    }

    /// Fills the start of `words`, through a conversion for each kind.
    pub fn write<W>(&self, words: &mut [W], size: impl Fn(u64) -> W, number: impl Fn(f64) -> W) {
        let values = self.sizes.into_iter().map(size).chain(self.numbers.into_iter().map(number));
        words.iter_mut().zip(values).for_each(|(word, value)| *word = value);
    }
}
