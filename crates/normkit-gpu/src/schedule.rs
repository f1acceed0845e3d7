//! How a problem is cut into units and teams: a pure function of its sizes and the device's limits.

use normkit::DType;
use normkit::backend::Problem;

use crate::kernel::{Arguments, Job, Size, Variant, Walk};
use crate::launch::Limits;

/// Planes of fewer bytes are read as columns.
const SHORT_PLANE: usize = 128;

/// Threads in a cube for planes, where a large team can take a whole channel, and for the others.
const PLANE_THREADS: usize = 512;
const THREADS: usize = 256;

/// The 16-byte vectors of each tensor that a thread has in flight, forward and backward.
const FORWARD_DEPTH: usize = 4;
const BACKWARD_DEPTH: usize = 4;

/// The threads that must fit on a multiprocessor, likewise.
const FORWARD_RESIDENT: usize = 512;
const BACKWARD_RESIDENT: usize = 512;

/// A split sweep aims at this many cubes of [`THREADS`] for each multiprocessor, but gives each
/// thread at least these batches of vectors while that fills the device.
const CUBES: usize = 12;
const FEWEST_BATCHES: usize = 2;

/// The bytes of a row that a split sweep's cube reads together.
const SPAN: usize = 256;

/// How many times its fair share of the device's rate a cube reaches alone, in tenths.
const LONE_CUBE_RATE: usize = 18;

/// The most vectors that one thread sums, which bounds its rounding error.
const MOST_PER_THREAD: usize = 256;

/// The walk for a problem whose planes could be read `plane_width` values at a time.
pub fn walk(problem: &Problem, plane_width: usize) -> Walk {
    let (axes, size) = (problem.view.axes, problem.dtype.size());
    // Short planes would waste most of each memory transaction, so their positions become columns.
    let short = axes.inner * size < SHORT_PLANE || (plane_width * size < 8 && axes.inner < 1024);
    let stacked = !problem.per_sample && problem.mask.is_none() && axes.total_outer >= 32;
    match axes.inner {
        _ if axes.parameter_strides.inner != 0 => Walk::Rows,
        1 => Walk::Columns,
        _ if short && stacked => Walk::Columns,
        _ => Walk::Planes,
    }
}

/// Gives a sweep its threads, the vectors that each keeps in flight, and its share of registers.
pub fn shape_cube(v: &mut Variant, dtype: DType) {
    let threads = if v.walk == Walk::Planes && !v.portable { PLANE_THREADS } else { THREADS };
    let (depth, resident) = match v.job {
        Job::Backward => (BACKWARD_DEPTH, BACKWARD_RESIDENT),
        _ => (FORWARD_DEPTH, FORWARD_RESIDENT),
    };
    let narrow = v.width * dtype.size() < 16 && !v.portable;
    v.depth = if narrow { 2 * depth } else { depth } as u32;
    (v.threads, v.resident) = (threads as u32, (resident / threads).max(1) as u32);
}

/// Teams of threads, and how many share a cube.
#[derive(Clone, Copy, Debug, Default)]
pub struct Teams {
    pub all: usize,
    pub in_cube: usize,
    pub members: usize,
}

impl Teams {
    /// Teams that each combine this many partials.
    pub fn for_merging(all: usize, entries: usize, threads: u32) -> Self {
        let members = entries.div_ceil(4).clamp(1, threads as usize);
        Self { all, in_cube: threads as usize / members, members }
    }

    /// Returns the cubes.
    pub fn describe(&self, arguments: &mut Arguments) -> usize {
        arguments.set(Size::AllTeams, self.all);
        arguments.set(Size::Teams, self.in_cube);
        arguments.set(Size::Members, self.members);
        self.all.div_ceil(self.in_cube.max(1))
    }
}

/// A sweep over the matrix. A *line* is a unit's place across a tile: a vector of columns, a
/// channel or a row. Each sample is cut into tiles, and each tile has a unit on every line.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tiling {
    pub teams: Teams,
    pub lines: usize,
    pub slots: usize,
    /// The slots that one channel has in a tile.
    pub repeats: usize,
    pub tile_rows: usize,
    pub tile_columns: usize,
    pub column_tiles: usize,
    pub sample_tiles: usize,
    pub tiles: usize,
    /// Whether each slot is all of its channel in its sample.
    pub whole: bool,
}

/// The sizes that the tilings of all walks start from.
struct Extent {
    threads: usize,
    depth: usize,
    vector_bytes: usize,
    /// The vectors in the matrix.
    vectors: usize,
    samples: usize,
    /// The rows in a sample; on average, if they are packed.
    outer: usize,
    limits: Limits,
    /// Whether it would save launches if each slot were whole.
    wants_whole: bool,
}

impl Extent {
    /// Whether one cube would be done with this many vectors before a split sweep was with all.
    fn suits_one_cube(&self, vectors: usize) -> bool {
        let share = self.vectors * LONE_CUBE_RATE / (10 * self.limits.processors);
        self.wants_whole && vectors <= share + self.limits.launch_bytes / self.vector_bytes
    }

    /// The vectors for one thread of a split sweep.
    fn per_thread(&self) -> usize {
        let threads = self.limits.processors * CUBES * THREADS;
        let least = self.depth * FEWEST_BATCHES;
        let few = self.vectors < least * self.limits.processors * 2 * THREADS;
        self.vectors.div_ceil(threads).clamp(if few { self.depth } else { least }, MOST_PER_THREAD)
    }
}

impl Tiling {
    /// With `wants_whole`, a team that measures a whole statistic can go on to apply it.
    pub fn new(problem: &Problem, v: &Variant, limits: Limits, wants_whole: bool) -> Self {
        let ([rows, row_len], axes) =
            ([problem.view.rows(), problem.view.row_len()], problem.view.axes);
        let columns = row_len / v.width;
        let packed = problem.offsets.is_some();
        if rows * columns * axes.samples.min(1) == 0 {
            return Self { repeats: 1, tile_rows: 1, ..Self::default() };
        }
        let repeats = if v.walk == Walk::Columns { axes.inner } else { 1 };
        let alone = v.is_row_wise() || (axes.groups == axes.channels && repeats == 1);
        let extent = Extent {
            threads: v.threads as usize,
            depth: v.depth as usize,
            vector_bytes: v.width * problem.dtype.size(),
            vectors: rows * columns,
            samples: axes.samples,
            outer: if v.walk == Walk::Rows { 1 } else { rows.div_ceil(axes.samples) },
            limits,
            wants_whole: wants_whole && alone && !packed,
        };
        let mut tiling = match v.walk {
            Walk::Columns | Walk::Across => Self::columns(&extent, columns, v.width),
            Walk::Planes | Walk::Rows => Self::planes(&extent, axes.channels, axes.inner / v.width),
        };
        tiling.sample_tiles = extent.outer.div_ceil(tiling.tile_rows) * tiling.column_tiles;
        tiling.tiles = match packed {
            true => rows / tiling.tile_rows + axes.samples,
            false => tiling.sample_tiles * axes.samples,
        };
        tiling.teams.all = tiling.tiles * tiling.lines;
        let whole = extent.wants_whole && tiling.sample_tiles == 1;
        Self { slots: tiling.lines * v.lanes(), repeats, whole, ..tiling }
    }

    /// A table of partials with a tile for each rank.
    pub fn of_ranks(ranks: usize, channels: usize) -> Self {
        Self { slots: channels, repeats: 1, sample_tiles: ranks, tiles: ranks, ..Self::default() }
    }

    fn columns(extent: &Extent, lines: usize, width: usize) -> Self {
        let Extent { threads, depth, outer, samples, .. } = *extent;
        // Each slot needs a thread, and a member with no rows is wasted.
        let most = threads / width;
        let fewest = (threads / outer.div_ceil(depth)).clamp(1, most);
        let tiling = |in_cube: usize, tile_rows| Self {
            teams: Teams {
                all: 0,
                in_cube,
                members: (threads / in_cube).min(outer.div_ceil(depth)),
            },
            lines,
            tile_rows,
            tile_columns: 1,
            column_tiles: 1,
            ..Self::default()
        };
        let spanning = |bytes: usize| (bytes / extent.vector_bytes).min(lines).clamp(fewest, most);

        let spread = (lines * samples / extent.limits.processors).max(1);
        let narrow = spanning((extent.vector_bytes << spread.ilog2()).clamp(32, 256));
        if extent.suits_one_cube(outer * narrow) && outer <= threads / narrow * MOST_PER_THREAD {
            return tiling(narrow, outer);
        }
        let wide = spanning(SPAN);
        let in_cube = if lines <= most && lines < 2 * wide { lines.max(fewest) } else { wide };
        let batch = threads / in_cube * depth;
        let tiles = outer.div_ceil(threads / in_cube * extent.per_thread());
        tiling(in_cube, outer.div_ceil(tiles).next_multiple_of(batch))
    }

    fn planes(extent: &Extent, lines: usize, plane: usize) -> Self {
        let Extent { threads, depth, outer, .. } = *extent;
        let whole = extent.suits_one_cube(outer * plane);
        let most = threads * if whole { MOST_PER_THREAD } else { extent.per_thread() };
        let column_tiles = plane.div_ceil(most);
        let tile_columns = plane.div_ceil(column_tiles).next_multiple_of(8).min(plane);
        let tile_rows = outer.div_ceil(outer.div_ceil((most / tile_columns).max(1)));

        // The fewest batches that leave few of a cube's threads without a team.
        let count = tile_rows * tile_columns;
        let team_for = |batches: usize| match count.div_ceil(batches * depth) {
            few @ ..=8 => few,
            many => many.next_multiple_of(8),
        };
        let least = count.div_ceil(threads * depth);
        let mut sizes = (least..least + 3).map(team_for);
        let fills = |members: &usize| threads % members <= threads / 4;
        let members = sizes.find(fills).unwrap_or(team_for(least));
        Self {
            teams: Teams { all: 0, in_cube: threads / members, members },
            lines,
            tile_rows,
            tile_columns,
            column_tiles: plane.div_ceil(tile_columns),
            ..Self::default()
        }
    }

    pub fn describe(&self, arguments: &mut Arguments) {
        for (name, value) in [
            (Size::Lines, self.lines),
            (Size::Slots, self.slots),
            (Size::Repeats, self.repeats),
            (Size::TileRows, self.tile_rows),
            (Size::TileColumns, self.tile_columns),
            (Size::ColumnTiles, self.column_tiles),
            (Size::SampleTiles, self.sample_tiles),
            (Size::Tiles, self.tiles),
        ] {
            arguments.set(name, value);
        }
    }
}
