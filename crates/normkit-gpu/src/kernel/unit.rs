//! Which part of the matrix a team has.

use cubecl::prelude::*;
use normkit::backend::Stored;

use super::access::*;
use super::team::{slots_in_cube, team_number};
use super::{Role, Size, Variant, Walk};

/// One vector's place.
#[derive(CubeType, Clone, Copy)]
pub struct Site {
    pub row: usize,
    pub column: usize,
    /// The same as its unit's first row and column, and the steps from there.
    pub top: usize,
    pub left: usize,
    pub down: u32,
    pub along: usize,
    pub sample: u32,
    /// In layer and RMS norm, the index of its parameters.
    pub parameter: usize,
    /// In a plane, how many of that plane's vectors come before it.
    pub position: u32,
}

/// Its index in a matrix with this pitch. The first part is the same throughout a loop.
#[cube]
pub fn index_of(site: &Site, pitch: usize) -> usize {
    (site.top * pitch + site.left) + (site.down as usize * pitch + site.along)
}

#[cube]
pub fn pitch(#[comptime] role: Role) -> usize {
    size(comptime![Size::XPitch.after(role as usize)])
}

#[cube]
pub fn read(#[comptime] role: Role, site: &Site, #[comptime] v: Variant) -> Values {
    load::<Values>(role, index_of(site, pitch(role)), v)
}

#[cube]
pub fn write(#[comptime] role: Role, site: &Site, values: Values, #[comptime] v: Variant) {
    store::<Values>(role, index_of(site, pitch(role)), values, v);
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
    /// `u32::MAX` divided by that.
    pub reciprocal: u32,
    /// Its first vector's position in a plane, or in a stack, its first plane.
    pub first: u32,
    /// The vectors in it: at most 2^16, unless it is one vector wide.
    pub count: u32,
}

/// Where a packed sample starts. Whatever the offsets hold, that is within the matrix.
#[cube]
fn offset(sample: u32, #[comptime] v: Variant) -> usize {
    let (index, rows) = (sample as usize, size(Size::Rows));
    if comptime![v.portable && v.stored(Role::Offsets) == Stored::Int64] {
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
        divide(tile, Size::SampleTiles).0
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
    let (tile, line) = divide(number, Size::Lines);
    let sample = sample_of(tile, v);
    let part = tile - first_tile(sample, v);
    let (row_part, column_part) = if comptime![v.walks_down()] {
        (part, 0u32.runtime())
    } else {
        divide(part, Size::ColumnTiles)
    };
    let (row, rows) = rows_of(sample, line, row_part, v);
    let (column, columns, first) = if comptime![v.walk == Walk::Stacks] {
        stack_of(line, part)
    } else {
        columns_of(line, column_part, v)
    };
    let count = select(exists, rows * columns, 0);
    let (leads, reciprocal) = (part == 0, 0xffff_ffffu32 / max(columns, 1));
    Unit { exists, line, tile, sample, leads, row, column, columns, reciprocal, first, count }
}

/// All of a row or a stack, by its number among those of all samples.
#[cube]
pub fn whole_unit(number: u32, #[comptime] v: Variant) -> Unit {
    let ((sample, line), none) = (divide(number, Size::Lines), 0u32.runtime());
    let (row, column, count) = if comptime![v.walks_down()] {
        (sample, line, small(Size::Outer))
    } else {
        (number, none, small(Size::Plane))
    };
    Unit {
        exists: true.runtime(),
        line,
        tile: sample,
        sample,
        leads: true.runtime(),
        row: row as usize,
        column: column as usize,
        columns: count,
        reciprocal: none,
        first: none,
        count,
    }
}

/// A unit's first row, and how many it has.
#[cube]
fn rows_of(sample: u32, line: u32, part: u32, #[comptime] v: Variant) -> (usize, u32) {
    let (first, end) = if comptime![v.walk == Walk::Rows] {
        let row = (sample * small(Size::Lines) + line) as usize;
        (row, row + 1)
    } else if comptime![v.walk == Walk::Stacks] {
        (sample as usize, sample as usize + 1)
    } else {
        let (top, bottom) = if comptime![v.has(Role::Offsets)] {
            (offset(sample, v), offset(sample + 1, v))
        } else {
            (sample as usize * size(Size::Outer), (sample as usize + 1) * size(Size::Outer))
        };
        let first = top + part as usize * size(Size::TileRows);
        (first, min(first + size(Size::TileRows), bottom))
    };
    clip(first, end, Size::FirstRow, Size::EndRow)
}

/// A unit's first column, how many it has, and where in its plane the first is.
#[cube]
fn columns_of(line: u32, part: u32, #[comptime] v: Variant) -> (usize, u32, u32) {
    let (left, len) = if comptime![v.walk == Walk::Columns] {
        (line as usize, 1usize.runtime())
    } else if comptime![v.walk == Walk::Rows] {
        (0usize.runtime(), size(Size::Plane))
    } else {
        (line as usize * size(Size::Plane), size(Size::Plane))
    };
    let first = left + part as usize * size(Size::TileColumns);
    let end = min(first + size(Size::TileColumns), left + len);
    let (column, columns) = clip(first, end, Size::FirstColumn, Size::EndColumn);
    (column, columns, (column - left) as u32)
}

/// A stack's first column, how many planes it has, and the first of those.
#[cube]
fn stack_of(line: u32, part: u32) -> (usize, u32, u32) {
    let lines = size(Size::Lines);
    let mut first = part as usize * size(Size::TileRows);
    let mut end = min(first + size(Size::TileRows), size(Size::Outer));
    if small(Size::Windows) > 1 {
        let spare = lines - 1 - line as usize;
        first = max(first, (size(Size::FirstColumn) + spare) / lines);
        end = max(min(end, (size(Size::EndColumn) + spare) / lines), first);
    }
    (first * lines + line as usize, (end - first) as u32, first as u32)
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
    let none = 0u32.runtime();
    let (down, along, parameter) = if comptime![v.walk == Walk::Columns] {
        (at, none as usize, unit.line as usize)
    } else if comptime![v.walk == Walk::Rows] {
        (none, at as usize, unit.column + at as usize)
    } else if comptime![v.walk == Walk::Stacks] {
        (none, at as usize * small(Size::Lines) as usize, (unit.first + at) as usize)
    } else {
        // For numbers up to 2^16 this quotient is exact.
        let down = (at + 1).mul_hi(unit.reciprocal);
        (down, (at - down * unit.columns) as usize, unit.line as usize)
    };
    let site = Site {
        row: unit.row + down as usize,
        column: unit.column + along,
        top: unit.row,
        left: unit.column,
        down,
        along,
        sample: unit.sample,
        parameter,
        position: unit.first + along as u32,
    };
    (site, exists)
}

/// The slot whose scalar arithmetic this thread does, if any.
#[derive(CubeType, Clone, Copy)]
pub struct Slot {
    pub exists: bool,
    pub leads: bool,
    pub sample: u32,
    pub channel: u32,
    pub statistic: u32,
    /// Where its sums go among the partials.
    pub partial: usize,
}

#[cube]
pub fn own_slot(#[comptime] v: Variant) -> Slot {
    let (lane, team) = divide(UNIT_POS_X, Size::Teams);
    let unit = locate(team, UNIT_POS_X < slots_in_cube(v), v);
    let index = unit.line * comptime![v.lanes() as u32] + lane;
    let channel = divide(index, Size::Repeats).0;
    let group = select(
        flag(Size::StridedGroups),
        divide(channel, Size::Groups).1,
        divide(channel, Size::GroupChannels).0,
    );
    let table = unit.tile as usize * size(Size::Windows) + size(Size::Window);
    Slot {
        exists: unit.exists,
        leads: unit.leads,
        sample: unit.sample,
        channel,
        statistic: unit.sample * small(Size::Groups) + group,
        partial: table * size(Size::Slots) + index as usize,
    }
}
