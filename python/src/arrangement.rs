//! The order in which the engine walks the axes of an array.

use normkit::Layout;

use crate::array::{Array, Shape, Strides};

/// An array's axes in memory order, split into those that count rows and those within a row.
#[derive(Clone, Debug)]
pub struct Arrangement {
    pub shape: Shape,
    pub layout: Layout,
    order: Shape,
    /// How many axes of `order` count rows.
    leading: usize,
}

impl Arrangement {
    /// The axes in their own order.
    pub fn rows(shape: &[usize], leading: usize) -> Self {
        let (shape, order) = (Shape::from_slice(shape), (0..shape.len()).collect());
        Self { shape, layout: Layout::ChannelsLast, order, leading }
    }

    /// The layout that `x` has or, if it has neither, the one that it is closer to.
    pub fn of_channels(x: &Array, axis: usize) -> Self {
        let rank = x.shape.len();
        let others = || (0..rank).filter(move |&other| other != axis);
        let arranged = |layout, position, leading| {
            let mut order: Shape = others().collect();
            order.insert(position, axis);
            Self { shape: x.shape.clone(), layout, order, leading }
        };
        let first = arranged(Layout::ChannelsFirst, 1, 1);
        if rank > 2 && first.pitch(x).is_some() {
            return first;
        }
        let step = |axis: usize| x.strides[axis].unsigned_abs();
        let innermost =
            step(axis) > 0 && others().all(|other| x.shape[other] == 1 || step(other) > step(axis));
        if rank == 2 || innermost {
            arranged(Layout::ChannelsLast, rank - 1, rank - 1)
        } else {
            first
        }
    }

    /// `sizes`, one for each axis, in memory order.
    pub fn permute(&self, sizes: &[usize]) -> Shape {
        self.order.iter().map(|&axis| sizes[axis]).collect()
    }

    pub fn row_count(&self) -> usize {
        self.order[..self.leading].iter().map(|&axis| self.shape[axis]).product()
    }

    pub fn row_len(&self) -> usize {
        self.order[self.leading..].iter().map(|&axis| self.shape[axis]).product()
    }

    pub fn dense_strides(&self) -> Strides {
        let mut strides = Strides::from_elem(0, self.shape.len());
        let mut step = 1;
        for &axis in self.order.iter().rev() {
            strides[axis] = step as isize;
            step *= self.shape[axis].max(1);
        }
        strides
    }

    /// The distance between the rows of an array of this shape, if the engine can use it as it is.
    pub fn pitch(&self, array: &Array) -> Option<usize> {
        if array.len() == 0 {
            return Some(self.row_len());
        }
        let (mut step, mut pitch) = (1, None);
        for (position, &axis) in self.order.iter().enumerate().rev() {
            let (size, stride) = (self.shape[axis], array.strides[axis]);
            if size == 1 {
                continue;
            }
            // Only the step from one row to the next may leave a gap.
            if position < self.leading && pitch.is_none() && stride >= step {
                (step, pitch) = (stride, Some(stride));
            }
            if stride != step {
                return None;
            }
            step *= size as isize;
        }
        array.plain.then(|| pitch.unwrap_or(step) as usize)
    }
}
