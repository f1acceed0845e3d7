//! Every input seen as `[samples, outer, channels, inner]`.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Error, Result, ensure};

pub(crate) type Shape = SmallVec<[usize; 6]>;

/// Which axis of a shape holds the channels. Shapes always list their axes in memory order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Layout {
    /// `[batch, channels, ...]`, such as NCHW.
    #[default]
    ChannelsFirst,
    /// `[batch, ..., channels]`, such as NHWC.
    ChannelsLast,
}

impl Layout {
    pub(crate) fn channel_axis(self, shape: &[usize]) -> Result<usize> {
        ensure!(shape.len() >= 2, "shape", "at least 2 axes", "{shape:?}");
        Ok(match self {
            Self::ChannelsFirst => 1,
            Self::ChannelsLast => shape.len() - 1,
        })
    }
}

/// The number of elements in `shape`. It also proves that no product of some of its axes overflows.
pub(crate) fn checked_product(shape: &[usize]) -> Result<usize> {
    // Leaves room to count the bytes of an f64 tensor in an `isize`.
    const LIMIT: usize = isize::MAX as usize / 8;
    let bound = shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size.max(1)));
    match bound {
        Some(0..=LIMIT) => Ok(shape.iter().product()),
        _ => {
            Err(Error::invalid("shape", format!("at most {LIMIT} elements"), format!("{shape:?}")))
        }
    }
}

/// An input's sizes as `[samples, outer, channels, inner]`. A statistic belongs to a sample and a
/// group of channels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Axes {
    /// 1 where statistics span the batch.
    pub samples: usize,
    /// The sum of `outer` over all samples.
    pub total_outer: usize,
    /// The channels.
    pub channels: usize,
    /// The run of values that one channel has.
    pub inner: usize,
    /// The groups in one sample.
    pub groups: usize,
    /// Channel `c` is in group `c % groups`, instead of in a run of neighbours.
    pub strided_groups: bool,
    /// The length of the weight and of the bias.
    pub parameters: usize,
    /// Which axis they run along. In layer and RMS norm each "channel" is a position, whose values
    /// lie along `inner` or `outer` with the parameters.
    pub parameter_strides: Strides,
}

/// How far apart an operand's values are along each axis of the view, and 0 where they are shared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are the axes")]
pub struct Strides {
    pub sample: usize,
    pub outer: usize,
    pub channel: usize,
    pub inner: usize,
}

/// The axes, and how `outer` divides among the samples.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    /// The sizes.
    pub axes: Axes,
    /// Where each sample starts along `outer`, when they differ in length.
    pub offsets: Option<&'a [usize]>,
}

impl<'a> View<'a> {
    /// One statistic a channel.
    pub(crate) fn across_batch(shape: &[usize], layout: Layout) -> Result<Self> {
        let axis = layout.channel_axis(shape)?;
        checked_product(shape)?;
        let axes = Axes {
            samples: 1,
            total_outer: shape[..axis].iter().product(),
            channels: shape[axis],
            inner: shape[axis + 1..].iter().product(),
            groups: shape[axis],
            strided_groups: false,
            parameters: shape[axis],
            parameter_strides: Strides { channel: 1, ..Strides::default() },
        };
        Ok(Self { axes, offsets: None })
    }

    /// One statistic for each sample and group; without `groups`, each channel is a group.
    pub(crate) fn per_sample(
        shape: &[usize],
        layout: Layout,
        groups: Option<usize>,
    ) -> Result<Self> {
        let mut view = Self::across_batch(shape, layout)?;
        view.axes.samples = shape[0];
        if let Some(groups) = groups {
            let channels = view.axes.channels;
            ensure!(
                groups > 0 && channels.is_multiple_of(groups),
                "groups",
                "a divisor of the {channels} channels",
                "{groups}"
            );
            view.axes.groups = groups.min(channels);
        }
        Ok(view)
    }

    /// One statistic for each run of the last `normalized_axes` axes.
    pub(crate) fn per_row(shape: &[usize], normalized_axes: usize) -> Result<Self> {
        let rank = shape.len();
        ensure!(rank >= 1, "shape", "at least 1 axis", "{shape:?}");
        ensure!(
            (1..=rank).contains(&normalized_axes),
            "normalized_axes",
            "1 to {rank} for the shape {shape:?}",
            "{normalized_axes}"
        );
        Self::over_axes(shape, rank - normalized_axes..rank)
    }

    /// One statistic for each position of the other axes, over `normalized`, which the parameters
    /// run along. If other values lie between them, the view is `[before, normalized, after, 1]`.
    pub(crate) fn over_axes(shape: &[usize], normalized: Range<usize>) -> Result<Self> {
        checked_product(shape)?;
        let [before, width, after] =
            [0..normalized.start, normalized.clone(), normalized.end..shape.len()]
                .map(|axes| shape[axes].iter().product());
        if after == 1 {
            return Ok(Self::matrix(before, width));
        }
        let axes = Axes {
            samples: before,
            total_outer: before * width,
            channels: after,
            inner: 1,
            groups: after,
            strided_groups: false,
            parameters: width,
            parameter_strides: Strides { outer: 1, ..Strides::default() },
        };
        Ok(Self { axes, offsets: None })
    }

    /// One statistic a row.
    #[inline]
    pub(crate) fn matrix(rows: usize, width: usize) -> Self {
        let axes = Axes {
            samples: 1,
            total_outer: 1,
            channels: rows,
            inner: width,
            groups: rows,
            strided_groups: false,
            parameters: width,
            parameter_strides: Strides { inner: 1, ..Strides::default() },
        };
        Self { axes, offsets: None }
    }

    /// The same statistics in the same order, as `samples` equal runs: `[samples, 1, rows of a
    /// sample, width]`. Only a view with its parameters along `inner` can change its samples.
    pub(crate) fn with_samples(mut self, samples: usize) -> Result<Self> {
        let (rows, found) = (self.rows(), self.axes.samples);
        if self.axes.parameter_strides.inner == 0 {
            ensure!(samples == found, "scale", "a row for each of {found} samples", "{samples}");
            return Ok(self);
        }
        let divides = rows.is_multiple_of(samples);
        ensure!(divides, "scale", "a number of rows that divides {rows}", "{samples}");
        let each = rows.checked_div(samples).unwrap_or(0);
        self.axes =
            Axes { samples, total_outer: samples, channels: each, groups: each, ..self.axes };
        Ok(self)
    }

    /// Splits the rows of a matrix among its samples.
    pub(crate) fn packed(mut self, offsets: &'a [usize]) -> Result<Self> {
        let rows = self.axes.total_outer;
        let (first, last) = (offsets[0], offsets[offsets.len() - 1]);
        ensure!(first == 0, "offsets", "0 as the first entry", "{first}");
        for (index, pair) in offsets.windows(2).enumerate() {
            let (before, after, next) = (pair[0], pair[1], index + 1);
            ensure!(
                before <= after,
                "offsets",
                "entries that never decrease",
                "{before} at index {index}, then {after} at index {next}"
            );
        }
        ensure!(last == rows, "offsets", "the row count {rows} as the last entry", "{last}");
        self.offsets = Some(offsets);
        Ok(self)
    }

    /// The same elements with one statistic a channel, as running statistics have it.
    pub(crate) fn pooled(self) -> Self {
        Self { axes: Axes { samples: 1, ..self.axes }, offsets: None }
    }

    /// The values in x.
    pub fn elements(&self) -> usize {
        self.rows() * self.row_len()
    }

    /// The number of rows that a row stride separates.
    pub fn rows(&self) -> usize {
        match self.axes.parameter_strides {
            Strides { inner: 1.., .. } => self.axes.total_outer * self.axes.channels,
            Strides { outer: 1.., .. } => self.axes.samples,
            _ => self.axes.total_outer,
        }
    }

    /// The values in each of those rows.
    pub fn row_len(&self) -> usize {
        match self.axes.parameter_strides {
            Strides { inner: 1.., .. } => self.axes.inner,
            Strides { outer: 1.., .. } => self.axes.parameters * self.axes.channels,
            _ => self.axes.channels * self.axes.inner,
        }
    }

    /// The length of the weight.
    pub fn parameters(&self) -> usize {
        self.axes.parameters
    }

    /// Whether the parameters run along the rows, and each row of a sample has its own.
    pub(crate) fn has_parameters_for_each_row(&self) -> bool {
        matches!(self.axes.parameter_strides, Strides { channel: 1.., inner: 1.., .. })
    }

    /// The number of means.
    pub fn statistics(&self) -> usize {
        self.axes.samples * self.axes.groups
    }

    /// The channels in one group.
    pub fn group_size(&self) -> usize {
        self.axes.channels.checked_div(self.axes.groups).unwrap_or(1)
    }

    /// The part of `0..total_outer` that a sample covers.
    pub fn outer(&self, sample: usize) -> Range<usize> {
        match self.offsets {
            Some(offsets) => offsets[sample]..offsets[sample + 1],
            None => {
                let len = self.axes.total_outer / self.axes.samples;
                sample * len..(sample + 1) * len
            }
        }
    }
}

/// A bit an axis records where an operand is shared, so there can be 64.
pub fn broadcasts(shape: &[usize], full: &[usize]) -> bool {
    let fits = |(&size, &full)| size == full || size == 1;
    shape.len() == full.len() && shape.len() <= 64 && shape.iter().zip(full).all(fits)
}

pub fn ensure_broadcasts(name: &'static str, shape: &[usize], full: &[usize]) -> Result<()> {
    ensure!(broadcasts(shape, full), name, "a shape that broadcasts to {full:?}", "{shape:?}");
    Ok(())
}
