//! What the forward and the backward pass have in common: sweeps, and the merges between them.

use normkit::backend::{Axes, Checked, Mask, Problem, Span};
use normkit::{DType, Error, Operand, Result};

use super::call::Call;
use super::window::Windows;
use crate::kernel::{Curve, Focus, Form, Job, MASK_AXES, Number, Role, Size, Variant, Walk};
use crate::launch::KernelId;
use crate::schedule::{self, Teams, Tiling};

/// Kernels count teams, slots and statistics in 32 bits, with room to step past the end.
pub const MOST_COUNTED: usize = 1 << 31;

/// The buffers that decide an activation's input, and which values count.
pub const INPUTS: [Role; 13] = [
    Role::X,
    Role::Residual,
    Role::Branch,
    Role::Scale,
    Role::Shift,
    Role::Gate,
    Role::Shows,
    Role::Mask,
    Role::Offsets,
    Role::Weight,
    Role::Bias,
    Role::Slopes,
    Role::Signs,
];

/// The tensors like x, but for x and the main output, whose names depend on the pass.
const TENSORS: [(Role, Operand); 7] = [
    (Role::Dy, Operand::Dy),
    (Role::Residual, Operand::Residual),
    (Role::Dresidual, Operand::Dresidual),
    (Role::Branch, Operand::Branch),
    (Role::Total, Operand::Total),
    (Role::Dtotal, Operand::Dtotal),
    (Role::Dbranch, Operand::Dbranch),
];

const PARAMETERS: [(Role, Operand); 3] =
    [(Role::Weight, Operand::Weight), (Role::Bias, Operand::Bias), (Role::Slopes, Operand::Slopes)];

/// A sweep's kernel, less its buffers, and how it cuts up the matrix.
#[derive(Clone, Copy)]
pub struct Sweep {
    pub variant: Variant,
    pub axes: Axes,
    pub windows: Windows,
    pub tiling: Tiling,
}

impl Sweep {
    /// The entries in its table of partials.
    pub fn partials(&self) -> usize {
        self.tiling.tiles.saturating_mul(self.windows.count()).saturating_mul(self.tiling.slots)
    }
}

/// What a team of a merge combines the partials of.
#[derive(Clone, Copy, PartialEq)]
pub enum Merged {
    /// A statistic's tiles and channels.
    Statistic,
    /// The same, or in further cubes, a channel's tiles in all samples.
    StatisticOrChannel,
    /// A channel's tiles in one sample.
    ChannelOfSample,
    /// A channel's tiles in all samples.
    Channel,
    /// All of them.
    Everything,
}

/// The widest vector, up to `most` values, that all these sizes are multiples of.
fn widest(most: usize, sizes: impl IntoIterator<Item = usize>) -> usize {
    1 << sizes.into_iter().fold(most, |all, size| all | size).trailing_zeros()
}

impl<'a> Call<'a> {
    /// Binds a pass's buffers and sizes, and chooses its walk and a width of at most `most`. The
    /// sweep has still to be [tiled](Self::tile).
    pub fn prepare(&mut self, job: Job, checked: &Checked<'a>, most: usize) -> Result<Sweep> {
        self.bind_operands(job, checked)?;
        let (problem, view) = (&checked.problem, &checked.problem.view);
        let (axes, size) = (view.axes, problem.dtype.size());
        let mut v = self.variant(job, problem.dtype);
        v.shared_slope = problem.slopes.is_some_and(|slopes| slopes.len() == 1);
        if axes.parameter_strides.inner != 0 {
            let slopes = (!v.shared_slope).then_some(Role::Slopes);
            let rows = [Role::Weight, Role::Bias, Role::Scale, Role::Shift, Role::Gate];
            for role in rows.into_iter().chain(slopes) {
                if self.has_as(role, Form::Values) {
                    self.reach_as(role, Form::Vectors);
                }
            }
        }
        let placed = Role::ALL.iter().filter(|&&at| self.has(at) && !self.has_as(at, Form::Values));
        let placed =
            placed.flat_map(|&at| [self.start(at), *self.pitches.get(at as usize).unwrap_or(&0)]);
        let most = most.min(if v.portable { 4 } else { 16 / size });
        let most = widest(most, placed.chain([view.row_len()]));
        let mask_run = problem.mask.as_ref().and_then(|mask| mask.sizes.last().copied());
        let plane_width = widest(most, mask_run.into_iter().chain([axes.inner]));
        (v.walk, v.focus) = schedule::walk(problem, plane_width);
        v.width = match v.walk {
            Walk::Planes => plane_width,
            Walk::Stacks => widest(most, [axes.channels]),
            Walk::Rows | Walk::Columns => most,
        };
        if let Some(mask) = &problem.mask {
            v.mask_axes = mask.sizes.len();
            v.by_lane = v.walk == Walk::Planes && mask.strides.last() == Some(&1);
            if v.by_lane && v.width >= 4 && self.start(Role::Mask).is_multiple_of(v.width) {
                self.reach_as(Role::Mask, Form::Vectors);
            }
        }
        v.by_lane |= problem.slot_dim.is_some_and(|size| size < v.width);
        (v.centred, v.noise) = (problem.remove_mean, problem.noise.is_some());
        v.offsets_weight = problem.weight_offset != 0.0;
        let unknown = || Error::Unsupported(format!("{:?} on a GPU", problem.activation));
        let (curve, settings) = Curve::of(problem.activation).ok_or_else(unknown)?;
        v.curve = curve;
        self.require_supported(problem, &v)?;

        let read = [
            Role::X,
            Role::Dy,
            Role::Residual,
            Role::Branch,
            Role::Dtotal,
            Role::Scale,
            Role::Shift,
            Role::Gate,
        ];
        schedule::shape_cube(
            &mut v,
            size,
            read.iter().filter_map(|&at| self.tensor_size(at)).sum(),
        );
        let columns = view.row_len() / v.width;
        self.describe(problem, settings, columns);
        let tensors =
            || (0..Role::PITCHED).filter_map(|at| Some((at, self.tensor_size(Role::ALL[at])?)));
        let widest_type = tensors().map(|(_, size)| size).fold(size, usize::max);
        let pitch = tensors().map(|(at, _)| self.pitches[at] / v.width).fold(0, usize::max);
        let most = self.gpu.limits.binding_bytes / (v.width * widest_type);
        if problem.slot_dim.is_some() && columns > most {
            return Err(Error::Unsupported(format!("slots in rows of {} values", view.row_len())));
        }
        let windows = Windows::new([view.rows(), columns], pitch, most);
        Ok(Sweep { variant: v, axes, windows, tiling: Tiling::default() })
    }

    /// The bytes in one value, if the buffer is there and is like x.
    fn tensor_size(&self, role: Role) -> Option<usize> {
        self.buffers[role as usize].filter(|at| at.form == Form::Tensor).map(|at| at.stored.size())
    }

    fn bind_operands(&mut self, job: Job, checked: &Checked<'a>) -> Result<()> {
        let (problem, view) = (&checked.problem, &checked.problem.view);
        let x = if checked.get(Operand::X).is_some() { Operand::X } else { Operand::Y };
        let output = if job == Job::Forward { Operand::Y } else { Operand::Dx };
        for (role, operand) in [(Role::X, x), (Role::Output, output)].into_iter().chain(TENSORS) {
            let Some(values) = checked.get(operand) else { continue };
            self.bind(role, operand, Some(values))?;
            self.reach_as(role, Form::Tensor);
            self.pitches[role as usize] = values.pitch(view);
        }
        for (modulation, roles) in [
            (&problem.scale, [(Role::Scale, Operand::Scale), (Role::Dscale, Operand::Dscale)]),
            (&problem.shift, [(Role::Shift, Operand::Shift), (Role::Dshift, Operand::Dshift)]),
            (&problem.gate, [(Role::Gate, Operand::Gate), (Role::Dgate, Operand::Dgate)]),
        ] {
            let Some(modulation) = modulation else { continue };
            for (role, operand) in roles {
                let Some(values) = checked.get(operand) else { continue };
                self.bind(role, operand, Some(values))?;
                if modulation.span == Span::Element {
                    self.reach_as(role, Form::Tensor);
                }
                if modulation.span != Span::Shared {
                    self.pitches[role as usize] = values.pitch(&modulation.view(view));
                }
            }
        }
        self.bind(Role::Shows, x, problem.slot_dim.map(|_| checked.x()))?;
        self.bind(Role::Offsets, Operand::Offsets, problem.offsets)?;
        self.bind(Role::Mask, Operand::Mask, checked.get(Operand::Mask))?;
        self.bind_all(checked, &PARAMETERS)
    }

    fn require_supported(&self, problem: &Problem, v: &Variant) -> Result<()> {
        let len = |role: &Role| {
            let bytes = self.launch.bindings[*role as usize].as_ref()?.reach.end;
            Some(bytes / self.tensor_size(*role)?)
        };
        let positions = problem.view.rows().saturating_mul(problem.view.axes.inner);
        let refused = if v.mask_axes > MASK_AXES {
            format!("on a GPU, a mask that changes between broadcasting and not {MASK_AXES} times")
        } else if problem.mask.is_some() && positions > u32::MAX as usize {
            "on a GPU, a mask over 2^32 positions".into()
        } else if v.noise && v.focus != Focus::Both {
            "on a GPU, noise in layer or RMS norm".into()
        } else if v.portable && Role::ALL.iter().filter_map(len).any(|len| len >= MOST_COUNTED) {
            "through wgpu, a tensor of 2^31 values".into()
        } else {
            return Ok(());
        };
        Err(Error::Unsupported(refused))
    }

    fn describe(&mut self, problem: &Problem, settings: [f64; 2], columns: usize) {
        let (view, arguments) = (&problem.view, &mut self.launch.arguments);
        let (noise, seed) = problem.noise.map_or((0.0, 0), |at| (at.strength, at.seed));
        for (name, value) in [
            (Size::Rows, view.rows()),
            (Size::Columns, columns),
            (Size::Samples, view.axes.samples),
            (Size::Channels, view.axes.channels),
            (Size::Statistics, view.statistics()),
            (Size::StridedGroups, view.axes.strided_groups.into()),
            (Size::Unbiased, problem.unbiased.into()),
            (Size::EpsIsFloor, problem.eps_is_floor.into()),
            (Size::SlotDim, problem.slot_dim.unwrap_or(0)),
            (Size::SeedLow, seed as u32 as usize),
            (Size::SeedHigh, (seed >> 32) as usize),
        ] {
            arguments.set(name, value);
        }
        if let Some(Mask { sizes, strides, .. }) = &problem.mask {
            for (axis, (&size, &stride)) in sizes.iter().zip(strides).rev().enumerate() {
                arguments.set(Size::MaskSize0.after(axis), size);
                arguments.set(Size::MaskStride0.after(axis), stride);
            }
        }
        let eps = if problem.eps_is_floor { problem.eps * problem.eps } else { problem.eps };
        arguments.set_number(Number::Eps, eps);
        let offset = problem.weight_offset;
        let high = if problem.dtype == DType::F64 { offset } else { f64::from(offset as f32) };
        arguments.set_number(Number::OffsetHigh, high);
        arguments.set_number(Number::OffsetLow, offset - high);
        arguments.set_number(Number::Alpha, settings[0]);
        arguments.set_number(Number::Beta, settings[1]);
        arguments.set_number(Number::Noise, noise);
    }

    /// Tiles the matrix for a sweep's walk.
    pub fn tile(&self, problem: &Problem, mut sweep: Sweep, wants_whole: bool) -> Result<Sweep> {
        let wants_whole = wants_whole && sweep.windows.count() == 1;
        let (axes, v, limits) = (sweep.axes, &sweep.variant, self.gpu.limits);
        sweep.tiling = match v.is_banded() {
            true => Tiling::bands(axes, problem, v, limits),
            false => Tiling::new(axes, problem, v, limits, wants_whole),
        };
        if sweep.partials().max(sweep.axes.samples * sweep.axes.groups) >= MOST_COUNTED {
            let what = "a GPU call with 2^31 statistics or partial sums";
            return Err(Error::Unsupported(what.into()));
        }
        Ok(sweep)
    }

    /// Describes a sweep's tiles, and groups of their channels. Pitches count vectors of `width`.
    fn describe_tiles(&mut self, sweep: &Sweep, groups: usize, width: usize) {
        for (role, pitch) in self.pitches.into_iter().enumerate() {
            let count = if self.has_as(Role::ALL[role], Form::Values) { 1 } else { width };
            self.launch.arguments.set(Size::XPitch.after(role), pitch >> count.trailing_zeros());
        }
        let (Sweep { axes, windows, tiling, variant }, arguments) =
            (sweep, &mut self.launch.arguments);
        let group_channels = axes.channels / groups.max(1);
        tiling.describe(arguments);
        for (name, value) in [
            (Size::Outer, axes.total_outer / axes.samples.max(1)),
            (Size::Plane, axes.inner / variant.width),
            (Size::Windows, windows.count()),
            (Size::SampleTables, tiling.sample_tiles * windows.count()),
            (Size::Groups, groups),
            (Size::GroupChannels, group_channels),
            (Size::GroupSlots, group_channels * tiling.repeats),
        ] {
            arguments.set(name, value);
        }
    }

    /// Launches a sweep, once for each window.
    pub fn sweep(&mut self, kernel: KernelId, sweep: &Sweep) -> Result<()> {
        let width = sweep.variant.width;
        self.describe_tiles(sweep, sweep.axes.groups, width);
        let cubes = sweep.tiling.teams.describe(&mut self.launch.arguments);
        for window in 0..sweep.windows.count() {
            let [rows, columns] = sweep.windows.get(window);
            let arguments = &mut self.launch.arguments;
            arguments.set(Size::Window, window);
            arguments.set(Size::FirstRow, rows.start);
            arguments.set(Size::EndRow, rows.end);
            arguments.set(Size::FirstColumn, columns.start);
            arguments.set(Size::EndColumn, columns.end);
            let pitched = Role::ALL[..Role::PITCHED].iter().map(|&role| (role, role));
            for (role, like) in pitched.chain([(Role::Shows, Role::X)]) {
                let (size, pitch) = (self.tensor_size(like), self.pitches[like as usize]);
                if let Some((binding, size)) =
                    self.launch.bindings[role as usize].as_mut().zip(size)
                {
                    let at = |row: usize, column: usize| (row * pitch + column * width) * size;
                    binding.reach = at(rows.start, columns.start)..at(rows.end - 1, columns.end);
                }
            }
            self.run(kernel, cubes)?;
        }
        Ok(())
    }

    /// Launches a merge of the partials that a sweep left.
    pub fn merge(&mut self, kernel: KernelId, sweep: &Sweep, merged: Merged) -> Result<()> {
        let Sweep { axes, tiling, windows, .. } = *sweep;
        let (samples, groups) = match merged {
            Merged::Statistic | Merged::StatisticOrChannel => (axes.samples, axes.groups),
            Merged::ChannelOfSample => (axes.samples, axes.channels),
            Merged::Channel => (1, axes.channels),
            Merged::Everything => (1, 1),
        };
        self.describe_tiles(sweep, groups, 1);
        if matches!(merged, Merged::Channel | Merged::Everything) {
            self.launch.arguments.set(Size::SampleTiles, tiling.tiles);
        }
        let tables = tiling.tiles.div_ceil(samples.max(1)) * windows.count();
        let mut entries = tables * tiling.repeats * (axes.channels / groups.max(1));
        if sweep.variant.is_banded() && merged != Merged::Everything {
            entries = entries.min(schedule::BANDS_FOR_A_TEAM);
        }
        let arguments = &mut self.launch.arguments;
        let mut cubes = Teams::for_merging(samples * groups, entries).describe(arguments);
        if merged == Merged::StatisticOrChannel {
            let entries = tiling.tiles * windows.count() * tiling.repeats;
            let Teams { all, in_cube, members } = Teams::for_merging(axes.channels, entries);
            arguments.set(Size::FirstParameterCube, cubes);
            arguments.set(Size::ParameterTeams, in_cube);
            arguments.set(Size::ParameterMembers, members);
            cubes += all.div_ceil(in_cube);
        }
        self.run(kernel, cubes)
    }

    /// Launches a merging kernel with `count` teams that each combine about this many entries.
    pub fn launch_teams(&mut self, kernel: KernelId, count: usize, entries: usize) -> Result<()> {
        let cubes = Teams::for_merging(count, entries).describe(&mut self.launch.arguments);
        self.run(kernel, cubes)
    }
}
