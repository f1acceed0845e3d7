//! How a problem is cut into units and teams: a pure function of its sizes and the device's limits.

use normkit::backend::{Axes, Problem, Span};

use crate::kernel::{Arguments, Focus, Size, Source, Variant, Walk};
use crate::launch::Limits;

const THREADS: usize = Variant::THREADS as usize;

/// Planes of fewer bytes are read as columns.
const SHORT_PLANE: usize = 128;

/// The cubes that each multiprocessor must get, and hold at once, so that one loads while another
/// computes.
const FEWEST_CUBES: usize = 2;

/// A split sweep aims at this many cubes for each multiprocessor, but gives each thread at least
/// these batches of vectors while that fills the device.
const CUBES: usize = 12;
const FEWEST_BATCHES: usize = 2;

/// The bytes of a row that a split sweep's cube reads together.
const SPAN: usize = 256;

/// The most vectors that one thread sums, which bounds its rounding error.
const MOST_PER_THREAD: usize = 256;
const _: () = assert!(THREADS * MOST_PER_THREAD <= 1 << 16, "kernels rely on it to divide");

/// The most rounds in a band, likewise: its tallies are plain chains of additions.
const MOST_ROUNDS: usize = 128;

/// A team that merges bands is sized for no more, so that a cube reads whole sectors of their rows.
pub const BANDS_FOR_A_TEAM: usize = 128;

/// The walk for a problem whose planes could be read `plane_width` values at a time.
pub fn walk(problem: &Problem, plane_width: usize) -> (Walk, Focus) {
    let (axes, size) = (problem.view.axes, problem.dtype.size());
    // Short planes would waste most of each memory transaction, so their positions become columns.
    let short = axes.inner * size < SHORT_PLANE || (plane_width * size < 8 && axes.inner < 1024);
    let stacked = !problem.per_sample && problem.mask.is_none() && axes.total_outer >= 32;
    match axes.inner {
        _ if axes.parameter_strides.inner != 0 => (Walk::Rows, Focus::Statistic),
        _ if axes.parameter_strides.outer != 0 => (Walk::Stacks, Focus::Statistic),
        1 => (Walk::Columns, Focus::Both),
        _ if short && stacked => (Walk::Columns, Focus::Both),
        _ => (Walk::Planes, Focus::Both),
    }
}

/// The samples whose parameters' sums stay apart in a layer or RMS norm.
fn samples_apart(problem: &Problem) -> usize {
    let mut modulations = [problem.scale, problem.shift, problem.gate].into_iter().flatten();
    if modulations.any(|at| at.span == Span::Sample) { problem.view.axes.samples } else { 1 }
}

/// The vectors in one statistic of such a norm, and how many statistics or stacks a sample has.
fn units(v: &Variant, axes: Axes) -> (usize, usize) {
    match v.walk {
        Walk::Rows => (axes.inner / v.width, axes.channels),
        _ => (axes.parameters, axes.channels / v.width),
    }
}

/// The vectors that each thread of a band holds, if one team can hold a whole statistic.
pub fn band_depth(v: &Variant, axes: Axes) -> Option<u32> {
    let vectors = units(v, axes).0;
    // Rows have a tally for each value, and stacks coefficients for each lane. Two stacks side by
    // side fill a sector of memory.
    let (depth, members) = match v.walk {
        Walk::Rows => (vectors.div_ceil(THREADS).clamp(2, (16 / v.width).min(4)), THREADS),
        _ if v.width < 8 => (6, THREADS / 2),
        _ => (if v.centred { 2 } else { 3 }, THREADS / 2),
    };
    (vectors <= depth * members).then_some(depth as u32)
}

/// The kernel and the view that make each parameter of a layer or RMS norm a channel.
pub fn across(v: Variant, problem: &Problem) -> (Variant, Axes) {
    let (axes, samples) = (problem.view.axes, samples_apart(problem));
    let axes_with = |total_outer, inner| {
        let (channels, groups) = (axes.parameters, axes.parameters);
        Axes { samples, total_outer, channels, inner, groups, ..axes }
    };
    let v = Variant { focus: Focus::Parameter, source: Source::Given, ..v };
    if v.walk == Walk::Rows {
        return (
            Variant { walk: Walk::Columns, ..v },
            axes_with(axes.total_outer * axes.channels, 1),
        );
    }
    // Each vector comes with vectors of coefficients, which need the registers.
    let depth = (v.depth / 2).max(2);
    (Variant { walk: Walk::Planes, depth, ..v }, axes_with(axes.samples, axes.channels))
}

/// Gives a sweep the vectors that each thread keeps in flight, and its share of registers. Its
/// tensors have `read` bytes of input for each value of x, which has `size`.
pub fn shape_cube(v: &mut Variant, size: usize, read: usize) {
    let depth = if read <= 2 * size { 4 } else { 2 };
    v.depth = if v.width * size < 16 && !v.portable { 2 * depth } else { depth };
    v.resident = FEWEST_CUBES as u32;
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
    pub fn for_merging(all: usize, entries: usize) -> Self {
        let members = entries.div_ceil(4).clamp(1, THREADS);
        Self { all, in_cube: THREADS / members, members }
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
    /// The most vectors that a cube can have without leaving the device short of cubes.
    fn share(&self) -> usize {
        self.vectors / (FEWEST_CUBES * self.limits.processors)
    }

    /// Whether a cube may have this many vectors: it leaves enough cubes, or the tensor is so small
    /// that the launches of a split would cost more.
    fn suits_one_cube(&self, vectors: usize) -> bool {
        let launch = self.limits.launch_bytes / self.vector_bytes;
        let is_small = self.vectors <= launch * self.limits.processors;
        self.wants_whole && vectors <= self.share() + if is_small { 2 * launch } else { 0 }
    }

    /// The vectors for one thread of a split sweep.
    fn per_thread(&self) -> usize {
        let threads = self.limits.processors * CUBES * THREADS;
        let least = self.depth * FEWEST_BATCHES;
        let few = self.share() < 2 * least * THREADS;
        self.vectors.div_ceil(threads).clamp(if few { self.depth } else { least }, MOST_PER_THREAD)
    }
}

impl Tiling {
    /// With `wants_whole`, a team that measures a whole statistic can go on to apply it.
    pub fn new(
        axes: Axes,
        problem: &Problem,
        v: &Variant,
        limits: Limits,
        wants_whole: bool,
    ) -> Self {
        let (rows, columns) = (axes.total_outer, axes.channels * axes.inner / v.width);
        let packed = problem.offsets.is_some();
        if rows * columns * axes.samples.min(1) == 0 {
            return Self { repeats: 1, tile_rows: 1, ..Self::default() };
        }
        let repeats = if v.walk == Walk::Columns { axes.inner } else { 1 };
        let alone = axes.groups == axes.channels && repeats == 1;
        let extent = Extent {
            depth: v.depth as usize,
            vector_bytes: v.width * problem.dtype.size(),
            vectors: rows * columns,
            samples: axes.samples,
            outer: rows.div_ceil(axes.samples),
            limits,
            wants_whole: wants_whole && alone && !packed,
        };
        let mut tiling = match v.walks_down() {
            true => Self::columns(&extent, columns, v.width),
            false => Self::planes(&extent, axes.channels, axes.inner / v.width),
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

    /// Each tile is a band, and has a cube. The bands of a sample, or of all samples if their sums
    /// need not stay apart, take turns at its `tile_rows` units.
    pub fn bands(axes: Axes, problem: &Problem, v: &Variant, limits: Limits) -> Self {
        let ((vectors, lines), runs) = (units(v, axes), samples_apart(problem));
        let empty = Self { repeats: 1, tile_rows: 1, whole: true, ..Self::default() };
        if vectors * lines * axes.samples == 0 {
            return empty;
        }
        let (members, tile_rows) =
            (vectors.div_ceil(v.depth as usize), lines * axes.samples / runs);
        let in_cube = THREADS / members.max(v.lanes());
        // Each band costs a row of partials, so they are as few as fill the device.
        let (rounds, wave) =
            (tile_rows.div_ceil(in_cube), (FEWEST_CUBES * limits.processors).div_ceil(runs));
        let sample_tiles = rounds.min(wave * rounds.div_ceil(wave * MOST_ROUNDS));
        let tiles = sample_tiles * runs;
        let teams = Teams { all: tiles * in_cube, in_cube, members };
        Self { teams, lines, slots: axes.parameters, tile_rows, sample_tiles, tiles, ..empty }
    }

    /// A table of partials with a tile for each rank.
    pub fn of_ranks(ranks: usize, channels: usize) -> Self {
        Self { slots: channels, repeats: 1, sample_tiles: ranks, tiles: ranks, ..Self::default() }
    }

    fn columns(extent: &Extent, lines: usize, width: usize) -> Self {
        let Extent { depth, outer, samples, .. } = *extent;
        // Each slot needs a thread, and a member with no rows is wasted.
        let most = THREADS / width;
        let fewest = (THREADS / outer.div_ceil(depth)).clamp(1, most);
        let tiling = |in_cube: usize, tile_rows| Self {
            teams: Teams {
                all: 0,
                in_cube,
                members: (THREADS / in_cube).min(outer.div_ceil(depth)),
            },
            lines,
            tile_rows,
            tile_columns: 1,
            column_tiles: 1,
            ..Self::default()
        };
        let spanning = |bytes: usize| (bytes / extent.vector_bytes).min(lines).clamp(fewest, most);

        let spread = (lines * samples / (FEWEST_CUBES * extent.limits.processors)).max(1);
        let narrow = spanning((extent.vector_bytes << spread.ilog2()).clamp(32, 2 * SPAN));
        if extent.suits_one_cube(outer * narrow) && outer <= THREADS / narrow * MOST_PER_THREAD {
            return tiling(narrow, outer);
        }
        let wide = spanning(SPAN);
        let in_cube = if lines <= most && lines < 2 * wide { lines.max(fewest) } else { wide };
        let batch = THREADS / in_cube * depth;
        let tiles = outer.div_ceil(THREADS / in_cube * extent.per_thread());
        tiling(in_cube, outer.div_ceil(tiles).next_multiple_of(batch))
    }

    fn planes(extent: &Extent, lines: usize, plane: usize) -> Self {
        let Extent { depth, outer, .. } = *extent;
        let whole = extent.suits_one_cube(outer * plane);
        let most = THREADS * if whole { MOST_PER_THREAD } else { extent.per_thread() };
        let column_tiles = plane.div_ceil(most);
        let tile_columns = plane.div_ceil(column_tiles).next_multiple_of(8).min(plane);
        let tile_rows = outer.div_ceil(outer.div_ceil((most / tile_columns).max(1)));

        // The fewest batches that leave few of a cube's threads without a team.
        let count = tile_rows * tile_columns;
        let team_for = |batches: usize| match count.div_ceil(batches * depth) {
            few @ ..=8 => few,
            many => many.next_multiple_of(8),
        };
        let least = count.div_ceil(THREADS * depth);
        let mut sizes = (least..least + 3).map(team_for);
        let fills = |members: &usize| {
            let is_shared_out = THREADS / members * count <= extent.share().max(THREADS * depth);
            THREADS % members <= THREADS / 4 && is_shared_out
        };
        let members = sizes.find(fills).unwrap_or(team_for(least));
        Self {
            teams: Teams { all: 0, in_cube: THREADS / members, members },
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
