//! Cutting a matrix that is larger than one binding into parts that are not.

use std::ops::Range;

/// A grid of rectangles, in rows and vectors.
#[derive(Clone, Copy, Debug)]
pub struct Windows {
    matrix: [usize; 2],
    window: [usize; 2],
}

impl Windows {
    pub const ONE: Self = Self { matrix: [1; 2], window: [1; 2] };

    /// For tensors whose rows are at most `pitch` apart, and of which one binding holds `most`.
    pub fn new(matrix: [usize; 2], pitch: usize, most: usize) -> Self {
        let matrix @ [rows, columns] = matrix.map(|size| size.max(1));
        let window = match most.checked_sub(columns) {
            Some(spare) => [(spare / pitch.max(1)).saturating_add(1).min(rows), columns],
            None => [1, most],
        };
        Self { matrix, window }
    }

    fn along(&self, axis: usize) -> usize {
        self.matrix[axis].div_ceil(self.window[axis])
    }

    pub fn count(&self) -> usize {
        self.along(0) * self.along(1)
    }

    /// One window's rows and columns.
    pub fn get(&self, index: usize) -> [Range<usize>; 2] {
        let place = [index / self.along(1), index % self.along(1)];
        [0, 1].map(|axis| {
            let start = place[axis] * self.window[axis];
            start..(start + self.window[axis]).min(self.matrix[axis])
        })
    }
}
