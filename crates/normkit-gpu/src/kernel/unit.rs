//! Which part of the matrix a team has, and how its threads combine what they find.

use cubecl::prelude::*;
use normkit::backend::Stored;

use super::access::*;
use super::moments::merge;
use super::{Job, Role, Size, Variant, Walk};

/// A thread's place in its cube.
#[derive(CubeType, Clone, Copy)]
pub struct Seat {
    pub team: u32,
    pub member: u32,
    /// False for the threads that are left over.
    pub taken: bool,
}

/// Neighbouring threads read neighbouring memory: with `interleaved` that is another team's.
#[cube]
pub fn seat(#[comptime] interleaved: bool) -> Seat {
    let (teams, members) = (small(Size::Teams), small(Size::Members));
    let taken = UNIT_POS_X < teams * members;
    if interleaved {
        Seat { team: UNIT_POS_X % teams, member: UNIT_POS_X / teams, taken }
    } else {
        Seat { team: min(UNIT_POS_X / members, teams - 1), member: UNIT_POS_X % members, taken }
    }
}

/// A team's number among those of all cubes.
#[cube]
pub fn team_number(team: u32) -> u32 {
    (CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X) * small(Size::Teams) + team
}

/// One vector's place.
#[derive(CubeType, Clone, Copy)]
pub struct Site {
    pub row: usize,
    pub column: usize,
}

#[cube]
pub fn address(#[comptime] role: Role, site: &Site) -> usize {
    site.row * size(comptime![Size::XPitch.after(role as usize)]) + site.column
}

#[cube]
pub fn read(#[comptime] role: Role, site: &Site, #[comptime] v: Variant) -> Values {
    load::<Values>(role, address(role, site), v)
}

#[cube]
pub fn write(#[comptime] role: Role, site: &Site, values: Values, #[comptime] v: Variant) {
    store::<Values>(role, address(role, site), values, v);
}

#[derive(CubeType, Clone, Copy)]
pub struct Unit {
    pub exists: bool,
    pub line: u32,
    pub tile: u32,
    pub sample: u32,
    /// Whether no tile of its sample comes before it.
    pub leads: bool,
    pub row: usize,
    pub column: usize,
    pub columns: u32,
    /// The vectors in it.
    pub count: u32,
}

/// Where a packed sample starts. Whatever the offsets hold, that is within the matrix.
#[cube]
fn offset(sample: u32, #[comptime] v: Variant) -> usize {
    let (index, rows) = (sample as usize, size(Size::Rows));
    if comptime![v.portable && v.buffers[Role::Offsets as usize] == Some(Stored::Int64)] {
        min(load_halves(Role::Offsets, index, v).extract(0usize) as usize, rows)
    } else {
        min(load::<usize>(Role::Offsets, index, v), rows)
    }
}

/// A sample's first tile. A packed one gets a tile more than its share, since it starts anywhere.
#[cube]
pub fn first_tile(sample: u32, #[comptime] v: Variant) -> u32 {
    if comptime![v.has(Role::Offsets)] {
        (offset(sample, v) / size(Size::TileRows)) as u32 + sample
    } else {
        sample * small(Size::SampleTiles)
    }
}

#[cube]
fn sample_of(tile: u32, #[comptime] v: Variant) -> u32 {
    if comptime![v.has(Role::Offsets)] {
        let mut low = 0u32;
        let mut high = small(Size::Samples);
        while high - low > 1 {
            let middle = low + (high - low) / 2;
            let reached = first_tile(middle, v) <= tile;
            low = select(reached, middle, low);
            high = select(reached, high, middle);
        }
        low
    } else {
        tile / small(Size::SampleTiles)
    }
}

/// The length of the part of `first..end` that lies in `from..to`, and where that starts.
#[cube]
fn clip(first: usize, end: usize, #[comptime] from: Size, #[comptime] to: Size) -> (usize, u32) {
    let start = max(first, size(from));
    (start, (max(min(end, size(to)), start) - start) as u32)
}

#[cube]
pub fn locate(team: u32, taken: bool, #[comptime] v: Variant) -> Unit {
    let (all, ascending) = (small(Size::AllTeams), team_number(team));
    let exists = taken && ascending < all;
    let mut number = min(ascending, all - 1);
    if !flag(Size::Reduces) {
        // The cache holds what the sweep before this one read last.
        number = all - 1 - number;
    }
    let (tile, line) = (number / small(Size::Lines), number % small(Size::Lines));
    let sample = sample_of(tile, v);
    let part = tile - first_tile(sample, v);
    let (row_part, column_part) = if comptime![v.walks_down()] {
        (part as usize, 0usize.runtime())
    } else {
        ((part / small(Size::ColumnTiles)) as usize, (part % small(Size::ColumnTiles)) as usize)
    };

    let (top, bottom) = if comptime![v.walk == Walk::Rows] {
        (line as usize, line as usize + 1)
    } else if comptime![v.has(Role::Offsets)] {
        (offset(sample, v), offset(sample + 1, v))
    } else {
        (sample as usize * size(Size::Outer), (sample as usize + 1) * size(Size::Outer))
    };
    let first = top + row_part * size(Size::TileRows);
    let end = min(first + size(Size::TileRows), bottom);
    let (row, rows) = clip(first, end, Size::FirstRow, Size::EndRow);

    let plane = size(Size::Inner) / comptime![v.width];
    let (left, right) = if comptime![v.walks_down()] {
        (line as usize, line as usize + 1)
    } else if comptime![v.walk == Walk::Rows] {
        (0usize.runtime(), plane)
    } else {
        (line as usize * plane, (line as usize + 1) * plane)
    };
    let first = left + column_part * size(Size::TileColumns);
    let end = min(first + size(Size::TileColumns), right);
    let (column, columns) = clip(first, end, Size::FirstColumn, Size::EndColumn);

    let count = select(exists, rows * columns, 0);
    Unit { exists, line, tile, sample, leads: part == 0, row, column, columns, count }
}

/// The `step`-th vector of a thread's batch that starts at `index`, and whether the unit has one.
/// Where it has not, the batch's first stands in, so that no load or store needs a branch.
#[cube]
pub fn site_of(
    unit: &Unit,
    index: u32,
    step: u32,
    #[comptime] backwards: bool,
    #[comptime] v: Variant,
) -> (Site, bool) {
    let wanted = index + step * small(Size::Members);
    let exists = wanted < unit.count;
    let mut at = select(exists, wanted, index);
    if backwards {
        at = unit.count - 1 - at;
    }
    let (down, along) = if comptime![v.walks_down()] {
        (at, 0u32.runtime())
    } else if comptime![v.walk == Walk::Rows] {
        (0u32.runtime(), at)
    } else {
        (at / unit.columns, at % unit.columns)
    };
    (Site { row: unit.row + down as usize, column: unit.column + along as usize }, exists)
}

/// The slot whose scalar arithmetic this thread does, if any.
#[derive(CubeType, Clone, Copy)]
pub struct Slot {
    pub exists: bool,
    pub leads: bool,
    pub channel: u32,
    pub statistic: u32,
    /// Where its sums go among the partials.
    pub partial: usize,
}

#[cube]
pub fn slots_in_cube(#[comptime] v: Variant) -> u32 {
    small(Size::Teams) * comptime![v.lanes() as u32]
}

#[cube]
pub fn own_slot(#[comptime] v: Variant) -> Slot {
    let teams = small(Size::Teams);
    let unit = locate(UNIT_POS_X % teams, UNIT_POS_X < slots_in_cube(v), v);
    let index = unit.line * comptime![v.lanes() as u32] + UNIT_POS_X / teams;
    let (channel, groups) = (index / small(Size::Repeats), small(Size::Groups));
    let group =
        select(flag(Size::StridedGroups), channel % groups, channel / small(Size::GroupChannels));
    let table = unit.tile as usize * size(Size::Windows) + size(Size::Window);
    Slot {
        exists: unit.exists,
        leads: unit.leads,
        channel,
        statistic: unit.sample * groups + group,
        partial: table * size(Size::Slots) + index as usize,
    }
}

/// Room for every thread's findings and, at other times, for two entries a slot.
#[cube]
pub fn new_board(#[comptime] v: Variant) -> Shared<[Four]> {
    Shared::<[Four]>::new_slice(comptime![v.threads as usize * v.lanes().max(2)])
}

/// Sums a vector's lanes, unless each is a slot of its own.
#[cube]
pub fn pool(values: Values, #[comptime] v: Variant) -> Pooled {
    if comptime![v.lanes() == v.width] {
        Pooled::cast_from(values)
    } else {
        Pooled::new(values.vector_sum())
    }
}

/// Merges moments, or adds sums.
#[cube]
pub fn combine(a: Four, b: Four, #[comptime] v: Variant) -> Four {
    if comptime![matches!(v.job, Job::Forward | Job::MergeMoments)] {
        merge(a, b, v)
    } else {
        a + b
    }
}

/// Pins up a thread's finding for one lane.
#[cube]
pub fn post(
    board: &mut Shared<[Four]>,
    seat: &Seat,
    lane: u32,
    finding: Four,
    #[comptime] v: Variant,
) {
    if seat.taken {
        let index = seat.member * slots_in_cube(v) + lane * small(Size::Teams) + seat.team;
        board[index as usize] = finding;
    }
}

/// Combines the findings pairwise, in an order that the sizes alone decide. Returns the total of
/// this thread's slot.
#[cube]
pub fn settle(board: &mut Shared<[Four]>, #[comptime] v: Variant) -> Four {
    let slots = slots_in_cube(v);
    let mut members = small(Size::Members);
    sync_cube();
    while members > 1 {
        let staying = members - members / 2;
        let mut index = UNIT_POS_X;
        while index < members / 2 * slots {
            let (ours, theirs) = (index as usize, (index + staying * slots) as usize);
            board[ours] = combine(board[ours], board[theirs], v);
            index += comptime![v.threads];
        }
        members = staying;
        sync_cube();
    }
    let mut total = Four::new(real(0.0));
    if UNIT_POS_X < slots {
        total = board[UNIT_POS_X as usize];
    }
    total
}
