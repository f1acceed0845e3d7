//! The order in which a kernel that writes goes through a tile.
//!
//! It goes along rows, since memory takes long runs of stores far faster than short ones. One
//! iterator stands for four nested loops, which took the optimiser a quarter of its time.

use super::place::Point;

pub const STREAMS: usize = 4;

/// How much of one stream is written before the next. Much less breaks up the streaming stores.
pub const TURN_BYTES: usize = 1024;

/// The points at which turns start. Each lies inside the tile.
pub struct Turns {
    tile: Point,
    /// The rows in a turn, and the values of each.
    pub rows: usize,
    pub len: usize,
    /// The first stream's part of the tile, and the way from one stream to the next.
    part: Point,
    step: Point,
    /// Where the first stream is, and where the next turn would be.
    first: Point,
    next: Point,
}

impl Turns {
    /// For a tile with some elements, of `size` bytes each. Without streams, a turn is a row or, if
    /// the rows `are_alike`, a layer.
    #[inline]
    pub fn new(tile: Point, size: usize, interleave: bool, are_alike: bool) -> Self {
        let [layers, rows, width] = tile;
        let joined = if are_alike && !interleave { rows } else { 1 };
        let len = if interleave { TURN_BYTES / size } else { width };
        let (part, step) = match (layers.div_ceil(STREAMS), rows.div_ceil(STREAMS)) {
            _ if !interleave => ([layers, 1, width], [0, joined, 0]),
            (share, _) if layers >= STREAMS => ([share, rows, width], [share, 0, 0]),
            (_, share) if rows >= STREAMS => ([layers, share, width], [0, share, 0]),
            _ => {
                let share = width.div_ceil(STREAMS).next_multiple_of(len);
                ([layers, rows, share], [0, 0, share])
            }
        };
        Self { tile, rows: joined, len, part, step, first: [0; 3], next: [0; 3] }
    }
}

impl Iterator for Turns {
    type Item = Point;

    #[inline]
    fn next(&mut self) -> Option<Point> {
        let Self { tile, part, step, mut next, .. } = *self;
        if (next[0] >= tile[0]) | (next[1] >= tile[1]) | (next[2] >= tile[2]) {
            let [layer, row, column] = self.first;
            next = if column + self.len < part[2].min(tile[2]) {
                [layer, row, column + self.len]
            } else if row + 1 < part[1] {
                [layer, row + 1, 0]
            } else if layer + 1 < part[0] {
                [layer + 1, 0, 0]
            } else {
                return None;
            };
            self.first = next;
        }
        self.next = [next[0] + step[0], next[1] + step[1], next[2] + step[2]];
        Some(next)
    }
}
