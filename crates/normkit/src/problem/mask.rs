//! Which positions of a padded input count.

use super::{Result, Shape, ensure, ensure_broadcasts};

/// Booleans over every axis but the channels, possibly broadcast.
#[derive(Clone, Debug)]
pub struct Mask<'a> {
    values: &'a [bool],
    /// Sizes of the position axes, outermost first.
    pub sizes: Shape,
    /// Their strides in `values`; 0 where the mask broadcasts.
    pub strides: Shape,
}

impl<'a> Mask<'a> {
    /// Gives an outline its values.
    pub(crate) fn holding(self, values: &'a [bool]) -> Self {
        Self { values, ..self }
    }

    /// The axes alone, of a mask with `found` values.
    pub(crate) fn outline(
        found: usize,
        shape: &[usize],
        input: &[usize],
        channel_axis: usize,
    ) -> Result<Self> {
        let mut full = Shape::from_slice(input);
        full[channel_axis] = 1;
        ensure_broadcasts("mask", shape, &full)?;
        let expected = shape.iter().product::<usize>();
        ensure!(found == expected, "mask", "{expected} values for the shape {shape:?}", "{found}");

        // Neighbouring axes merge where they can, so that a full mask is one run.
        let (mut sizes, mut strides, mut dense) = (Shape::new(), Shape::new(), 1);
        for (&size, &full) in shape.iter().zip(&full).rev().filter(|&(_, &full)| full != 1) {
            let stride = if size == 1 { 0 } else { dense };
            match (sizes.last_mut(), strides.last()) {
                (Some(last), Some(&inner)) if inner * *last == stride => *last *= full,
                _ => {
                    sizes.push(full);
                    strides.push(stride);
                }
            }
            dense *= size;
        }
        sizes.reverse();
        strides.reverse();
        Ok(Self { values: &[], sizes, strides })
    }

    /// Visits all positions in order, as runs of values that each repeat a number of times.
    pub(crate) fn for_each_run(&self, visit: &mut impl FnMut(&[bool], usize)) {
        self.walk(0, 0, visit);
    }

    fn walk(&self, axis: usize, start: usize, visit: &mut impl FnMut(&[bool], usize)) {
        match (&self.sizes[axis..], &self.strides[axis..]) {
            ([], _) => visit(&self.values[start..=start], 1),
            (&[size], [0]) => visit(&self.values[start..=start], size),
            (&[size], _) => visit(&self.values[start..start + size], 1),
            (&[size, ..], strides) => {
                (0..size).for_each(|index| self.walk(axis + 1, start + index * strides[0], visit));
            }
        }
    }
}
