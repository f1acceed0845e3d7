//! A spec fitted to an input: the order of its axes in memory, and the view that follows.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Kind, Operand, Spec};
use crate::problem::{
    Axes, Input, Layout, Result, Shape, View, broadcasts, checked_product, ensure,
    ensure_broadcasts,
};

/// A [`Spec`] for inputs of one shape and layout.
///
/// The engine walks the axes in their own order, but for that of the channels, which it takes at
/// the place that the input's strides give it. The axes before that place count *rows*, which may
/// be further apart than they are long.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) spec: Spec,
    shape: Shape,
    /// The axis of the channels in `shape`, or the first of the normalised axes.
    axis: usize,
    /// Its place in memory order.
    place: usize,
    pub(crate) axes: Axes,
}

impl Plan {
    /// Finds the layout that x has or, if it has none, the one that it is closer to. Strides count
    /// elements.
    pub fn new(spec: Spec, shape: &[usize], strides: &[isize]) -> Result<Self> {
        let (rank, least) = (shape.len(), least_rank(spec.kind));
        ensure!(rank >= least, "x", "at least {least} axes", "the shape {shape:?}");
        ensure!(strides.len() == rank, "x", "{rank} strides", "{strides:?}");
        let mut plan = Self::outline(spec, shape)?;
        let (axis, last) = (plan.axis, rank - 1);
        if !matches!(spec.kind, Kind::Layer { .. }) {
            plan.place = if spec.kind == Kind::Channel { axis } else { 1 };
            let step = |axis: usize| strides[axis].unsigned_abs();
            let is_outer = |other| other == axis || shape[other] == 1 || step(other) > step(axis);
            if plan.pitch(shape, strides).is_none() && step(axis) > 0 && (0..rank).all(is_outer) {
                plan.place = last;
            }
        }
        plan.look().map(|()| plan)
    }

    /// For a shape that lists its axes in memory order.
    #[inline]
    pub(crate) fn dense(mut spec: Spec, shape: &[usize], layout: Layout) -> Result<Self> {
        if !matches!(spec.kind, Kind::Layer { .. }) {
            spec.channel_axis = layout.channel_axis(shape)? as isize;
        }
        let mut plan = Self::outline(spec, shape)?;
        plan.look().map(|()| plan)
    }

    #[inline]
    fn outline(spec: Spec, shape: &[usize]) -> Result<Self> {
        let (rank, given) = (shape.len(), spec.channel_axis);
        checked_product(shape)?;
        let axis = match spec.kind {
            Kind::Layer { axes } => rank.saturating_sub(axes),
            kind => {
                let axis = if given < 0 { rank.wrapping_add_signed(given) } else { given as usize };
                // Where statistics belong to a sample, the samples lie along the first axis.
                let (first, last) = (usize::from(kind.is_per_sample()), rank - 1);
                let name = if kind == Kind::Channel { "axis" } else { "channel_axis" };
                ensure!((first..rank).contains(&axis), name, "{first} to {last}", "{given}");
                axis
            }
        };
        Ok(Self { spec, shape: Shape::from_slice(shape), axis, place: axis, axes: Axes::default() })
    }

    /// Finds the view, anew if the kind has changed.
    pub(crate) fn look(&mut self) -> Result<()> {
        let moved;
        let shape = if self.is_in_order() {
            &self.shape
        } else {
            moved = self.in_memory_order(&self.shape);
            &moved
        };
        let layout = if self.place == 1 { Layout::ChannelsFirst } else { Layout::ChannelsLast };
        let view = match self.spec.kind {
            Kind::Batch | Kind::Folded => View::across_batch(shape, layout)?,
            Kind::Instance => View::per_sample(shape, layout, None)?,
            Kind::Group { groups, strided } => {
                let mut view = View::per_sample(shape, layout, Some(groups))?;
                view.axes.strided_groups = strided && view.group_size() > 1;
                view
            }
            Kind::Layer { axes } => View::per_row(shape, axes)?,
            Kind::Channel => View::over_axes(shape, self.place..self.place + 1)?,
            Kind::Data { slot_dim, .. } => {
                ensure!((2..=5).contains(&shape.len()), "shape", "2 to 5 axes", "{shape:?}");
                if let Some(size) = slot_dim {
                    self.require_matrix("slot_dim")?;
                    let columns = shape[1];
                    let divides = size > 0 && columns.is_multiple_of(size);
                    ensure!(divides, "slot_dim", "a divisor of the {columns} columns", "{size}");
                }
                View::across_batch(shape, layout)?
            }
        };
        self.axes = view.axes;
        Ok(())
    }

    /// What it computes.
    #[inline]
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// The shape of x.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The axis of x that holds the channels, or the first that layer norm normalises over.
    #[inline]
    pub fn channel_axis(&self) -> usize {
        self.axis
    }

    /// The strides, with no gaps, in which the engine can use an operand of this shape.
    pub fn strides(&self, operand: Operand, shape: &[usize]) -> SmallVec<[isize; 6]> {
        let (mut strides, mut step) = (SmallVec::from_elem(0, shape.len()), 1isize);
        let missing = self.shape.len().checked_sub(shape.len()).filter(|_| operand.follows_x());
        for place in (0..shape.len() + missing.unwrap_or(0)).rev() {
            let axis = missing.map_or(Some(place), |by| self.axis_at(place).checked_sub(by));
            if let Some(axis) = axis {
                strides[axis] = step;
                step = step.saturating_mul(shape[axis].max(1) as isize);
            }
        }
        strides
    }

    /// Whether the engine walks the axes in their own order.
    #[inline]
    pub fn is_in_order(&self) -> bool {
        self.axis == self.place
    }

    /// Whether a tensor like x with these strides is in the engine's layout, with no gaps.
    #[inline]
    pub fn is_dense(&self, strides: &[isize]) -> bool {
        strides.len() == self.shape.len()
            && self.pitch(&self.shape, strides).is_some_and(|[_, len, pitch]| len == pitch)
    }

    /// The axis of the shape at a place in memory order.
    #[inline]
    pub fn axis_at(&self, place: usize) -> usize {
        if place == self.place {
            return self.axis;
        }
        let among_others = place - usize::from(place > self.place);
        among_others + usize::from(among_others >= self.axis)
    }

    /// `sizes`, one for each axis, in memory order.
    pub(super) fn in_memory_order(&self, sizes: &[usize]) -> Shape {
        (0..sizes.len()).map(|place| sizes[self.axis_at(place)]).collect()
    }

    /// The places in memory order that a weight runs along.
    pub(super) fn parameter_places(&self) -> Range<usize> {
        let is_layer = matches!(self.spec.kind, Kind::Layer { .. });
        self.place..if is_layer { self.shape.len() } else { self.place + 1 }
    }

    /// The rows of a tensor with as many axes as x, their length and their distance, if the engine
    /// can walk it as it is.
    #[inline]
    pub(super) fn pitch(&self, shape: &[usize], strides: &[isize]) -> Option<[usize; 3]> {
        let (mut rows, mut len, mut pitch, mut fits) = (1, 1, 0, true);
        for place in (0..shape.len()).rev() {
            let axis = self.axis_at(place);
            let (size, stride) = (shape[axis], strides[axis] as usize);
            if place >= self.place {
                fits &= size == 1 || stride == len;
                len *= size;
            } else if size != 1 {
                pitch = if rows == 1 { stride } else { pitch };
                fits &= pitch.checked_mul(rows) == Some(stride) && strides[axis] >= len as isize;
                rows *= size;
            }
        }
        if rows <= 1 || len == 0 {
            pitch = len;
        }
        (fits || rows * len == 0).then_some([rows, len, pitch])
    }

    /// Marks the axes along which `values`, whose shape is in memory order, stand for all of x's.
    pub(crate) fn broadcast<'a>(
        &self,
        operand: Operand,
        mut values: Input<'a>,
        shape: &[usize],
    ) -> Result<Input<'a>> {
        self.require(operand)?;
        let (name, mut full) = (operand.name(), self.in_memory_order(&self.shape));
        if operand == Operand::Mask {
            full[self.place] = 1;
        }
        ensure_broadcasts(name, shape, &full)?;
        let (expected, found) = (shape.iter().product::<usize>(), values.len());
        let fits = found == expected || values.row_stride.is_some();
        ensure!(fits, name, "{expected} values for the shape {shape:?}", "{found}");
        values.shared = shape.iter().rev().fold(0, |bits, &size| bits << 1 | u64::from(size == 1));
        Ok(values)
    }

    /// The shape in memory order of an operand that [broadcasts](Self::broadcast).
    pub(super) fn shape_of(&self, values: &Input) -> Shape {
        let size = |(at, size)| if at < 64 && values.shared >> at & 1 == 1 { 1 } else { size };
        self.in_memory_order(&self.shape).into_iter().enumerate().map(size).collect()
    }

    /// A shape that broadcasts to x's, or to a mask's, with the axes that it leaves out.
    pub(super) fn padded(&self, operand: Operand, shape: &[usize]) -> Result<Shape> {
        let mut full = self.shape.clone();
        if operand == Operand::Mask {
            full[self.axis] = 1;
        }
        let mut padded = Shape::from_elem(1, full.len().saturating_sub(shape.len()));
        padded.extend_from_slice(shape);
        let (name, fits) = (operand.name(), broadcasts(&padded, &full));
        ensure!(fits, name, "a shape that broadcasts to {full:?}", "{shape:?}");
        Ok(padded)
    }

    #[inline]
    pub(crate) fn view(&self) -> View<'static> {
        View { axes: self.axes, offsets: None }
    }

    /// The view with as many samples as `len` offsets mark.
    pub(crate) fn view_for_offsets(&self, len: usize) -> Result<View<'static>> {
        self.require(Operand::Offsets)?;
        self.require_matrix("offsets")?;
        ensure!(len > 0, "offsets", "one more entry than samples", "none");
        let mut view = self.view();
        view.axes.samples = len - 1;
        checked_product(&[view.axes.samples, view.axes.channels])?;
        Ok(view)
    }

    /// An operand's name in errors.
    #[inline]
    pub fn name(&self, operand: Operand) -> &'static str {
        match (self.spec.kind, operand) {
            (Kind::Folded, Operand::Weight) => "scale",
            (Kind::Folded, Operand::Bias) => "offset",
            _ => operand.name(),
        }
    }

    pub(crate) fn require(&self, operand: Operand) -> Result<()> {
        let (kind, name) = (self.spec.kind, operand.name());
        ensure!(kind.operands() & operand.bit() != 0, name, "none for {kind:?}", "one");
        Ok(())
    }

    fn require_matrix(&self, argument: &'static str) -> Result<()> {
        let shape = &self.shape;
        ensure!(shape.len() == 2, argument, "an input with 2 axes", "the shape {shape:?}");
        Ok(())
    }
}

fn least_rank(kind: Kind) -> usize {
    if matches!(kind, Kind::Layer { .. } | Kind::Channel) { 1 } else { 2 }
}
