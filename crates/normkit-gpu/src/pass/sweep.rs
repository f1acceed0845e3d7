//! What the forward and the backward pass have in common: sweeps, and the merges between them.

use normkit::backend::{Checked, Mask, Problem};
use normkit::{Error, Input, Operand, Result};

use super::Call;
use super::window::Windows;
use crate::kernel::{Curve, Job, MASK_AXES, Number, Role, Size, Variant, Walk};
use crate::launch::KernelId;
use crate::schedule::{self, Teams, Tiling};

/// Kernels count teams, slots and statistics in 32 bits, with room to step past the end.
pub const MOST_COUNTED: usize = 1 << 31;

/// The buffers that decide an activation's input, and which values count.
pub const OPERANDS: [Role; 9] = [
    Role::X,
    Role::Residual,
    Role::Shows,
    Role::Mask,
    Role::Offsets,
    Role::Weight,
    Role::Bias,
    Role::Slopes,
    Role::Signs,
];

/// The tensors of a pass, in the order of their roles.
pub type Tensors<'a> = [Option<Input<'a>>; 5];

/// A sweep's kernel, less its buffers, and how it reaches the tensors.
#[derive(Clone, Copy)]
pub struct Sweep {
    pub variant: Variant,
    pub windows: Windows,
    /// In vectors, by role.
    pub pitches: [usize; 5],
    pub vector_bytes: usize,
}

/// What a team of a merge combines the partials of.
#[derive(Clone, Copy)]
pub enum Merged {
    /// A statistic's tiles and channels.
    Statistic,
    /// A channel's tiles in all samples, or with `shared`, those of all channels.
    Parameter { shared: bool },
}

/// The widest vector, up to `most` values, that all these sizes are multiples of.
fn widest(most: usize, sizes: impl IntoIterator<Item = usize>) -> usize {
    1 << sizes.into_iter().fold(most, |all, size| all | size).trailing_zeros()
}

fn start(region: &Input) -> usize {
    if region.len() == 0 { 0 } else { region.address() / region.stored().size() }
}

impl<'a> Call<'a> {
    /// Binds a problem's buffers and sizes, and chooses its walk and a width of at most `most`.
    pub fn prepare(
        &mut self,
        job: Job,
        checked: &Checked<'a>,
        output: Operand,
        most: usize,
    ) -> Result<Sweep> {
        checked.require_plain()?;
        let problem = &checked.problem;
        let x = if checked.get(Operand::X).is_some() { Operand::X } else { Operand::Y };
        let named = [x, Operand::Dy, Operand::Residual, output, Operand::Dresidual];
        let tensors = named.map(|operand| checked.get(operand));
        for (&role, operand) in Role::ALL.iter().zip(named) {
            self.bind(role, operand, checked.get(operand))?;
        }
        self.bind(Role::Shows, x, problem.slot_dim.map(|_| checked.x()))?;
        self.bind(Role::Offsets, Operand::Offsets, problem.offsets)?;
        self.bind_all(
            checked,
            &[
                (Role::Mask, Operand::Mask),
                (Role::Weight, Operand::Weight),
                (Role::Bias, Operand::Bias),
                (Role::Slopes, Operand::Slopes),
            ],
        )?;

        let mut v = self.variant(job, problem.dtype);
        let (axes, [rows, row_len], size) = (
            problem.view.axes,
            [problem.view.rows(), problem.view.row_len()],
            problem.dtype.size(),
        );
        let pitch = |tensor: &Input| tensor.pitch(&problem.view);
        let placed = tensors.iter().flatten().flat_map(|tensor| [start(tensor), pitch(tensor)]);
        let most =
            widest(most.min(if v.portable { 4 } else { 16 / size }), placed.chain([row_len]));
        let mask_run = problem.mask.as_ref().and_then(|mask| mask.sizes.last().copied());
        let plane_width = widest(most, mask_run.into_iter().chain([axes.inner]));
        v.shared_slope = problem.slopes.is_some_and(|slopes| slopes.len() == 1);
        v.walk = schedule::walk(problem, plane_width);
        v.width = match v.walk {
            Walk::Planes => plane_width,
            Walk::Rows => {
                let slopes = problem.slopes.filter(|_| !v.shared_slope);
                widest(most, [problem.weight, problem.bias, slopes].iter().flatten().map(start))
            }
            _ => most,
        };
        schedule::shape_cube(&mut v, problem.dtype);
        (v.centred, v.noise) = (problem.remove_mean, problem.noise.is_some());
        v.mask_axes = problem.mask.as_ref().map_or(0, |mask| mask.sizes.len());
        let curve = Curve::of(problem.activation);
        let unknown = || Error::Unsupported(format!("{:?} on a GPU", problem.activation));
        let (curve, settings) = curve.ok_or_else(unknown)?;
        v.curve = curve;
        require_supported(problem, &v, &tensors)?;

        let pitches = tensors.map(|tensor| tensor.as_ref().map_or(0, pitch) / v.width);
        let (columns, vector_bytes) = (row_len / v.width, v.width * size);
        self.describe(problem, settings, columns, pitches);
        let most = self.gpu.limits.binding_bytes / vector_bytes;
        let windows = Windows::new([rows, columns], pitches.into_iter().fold(0, usize::max), most);
        if problem.slot_dim.is_some() && columns > most {
            return Err(Error::Unsupported(format!("slots in rows of {row_len} values")));
        }
        Ok(Sweep { variant: v, windows, pitches, vector_bytes })
    }

    fn describe(
        &mut self,
        problem: &Problem,
        settings: [f64; 2],
        columns: usize,
        pitches: [usize; 5],
    ) {
        let (axes, arguments) = (problem.view.axes, &mut self.launch.arguments);
        let (noise, seed) = problem.noise.map_or((0.0, 0), |at| (at.strength, at.seed));
        for (name, value) in [
            (Size::Rows, problem.view.rows()),
            (Size::Columns, columns),
            (Size::Inner, axes.inner),
            (Size::Samples, axes.samples),
            (Size::Outer, problem.view.rows() / axes.samples.max(1)),
            (Size::Channels, axes.channels),
            (Size::StridedGroups, axes.strided_groups.into()),
            (Size::Unbiased, problem.unbiased.into()),
            (Size::SlotDim, problem.slot_dim.unwrap_or(0)),
            (Size::SeedLow, seed as u32 as usize),
            (Size::SeedHigh, (seed >> 32) as usize),
        ] {
            arguments.set(name, value);
        }
        for (role, pitch) in pitches.into_iter().enumerate() {
            arguments.set(Size::XPitch.after(role), pitch);
        }
        if let Some(Mask { sizes, strides, .. }) = &problem.mask {
            for (axis, (&size, &stride)) in sizes.iter().zip(strides).rev().enumerate() {
                arguments.set(Size::MaskSize0.after(axis), size);
                arguments.set(Size::MaskStride0.after(axis), stride);
            }
        }
        arguments.set_number(Number::Eps, problem.eps);
        arguments.set_number(Number::Alpha, settings[0]);
        arguments.set_number(Number::Beta, settings[1]);
        arguments.set_number(Number::Noise, noise);
    }

    /// Tiles the matrix for a sweep's walk.
    pub fn tile(&self, problem: &Problem, sweep: &Sweep, wants_whole: bool) -> Result<Tiling> {
        let (windows, limits) = (sweep.windows.count(), self.gpu.limits);
        let tiling = Tiling::new(problem, &sweep.variant, limits, wants_whole && windows == 1);
        let partials = tiling.tiles.saturating_mul(windows).saturating_mul(tiling.slots);
        let statistics = problem.view.axes.samples * problem.view.axes.groups;
        if partials.max(statistics) >= MOST_COUNTED {
            return Err(Error::Unsupported(
                "a GPU call with 2^31 statistics or partial sums".into(),
            ));
        }
        Ok(tiling)
    }

    /// Sets the flags that are listed, and clears the other flags that say what a launch does.
    pub fn only(&mut self, flags: &[(Size, bool)]) {
        for &name in &Size::ALL[Size::Reduces as usize..=Size::Counts as usize] {
            self.launch.arguments.set(name, false);
        }
        flags.iter().for_each(|&(name, on)| self.launch.arguments.set(name, on));
    }

    fn describe_tiles(&mut self, sweep: &Sweep, tiling: &Tiling) {
        self.launch.arguments.set(Size::Windows, sweep.windows.count());
        tiling.describe(&mut self.launch.arguments);
    }

    fn set_groups(&mut self, groups: usize, channels: usize) {
        self.launch.arguments.set(Size::Groups, groups);
        self.launch.arguments.set(Size::GroupChannels, channels / groups.max(1));
    }

    /// Launches a sweep, once for each window.
    pub fn sweep(
        &mut self,
        kernel: KernelId,
        problem: &Problem,
        sweep: &Sweep,
        tiling: &Tiling,
    ) -> Result<()> {
        self.set_groups(problem.view.axes.groups, problem.view.axes.channels);
        self.describe_tiles(sweep, tiling);
        let cubes = tiling.teams.describe(&mut self.launch.arguments);
        for window in 0..sweep.windows.count() {
            let [rows, columns] = sweep.windows.get(window);
            let arguments = &mut self.launch.arguments;
            arguments.set(Size::Window, window);
            arguments.set(Size::FirstRow, rows.start);
            arguments.set(Size::EndRow, rows.end);
            arguments.set(Size::FirstColumn, columns.start);
            arguments.set(Size::EndColumn, columns.end);
            let pitches = sweep.pitches.into_iter().chain([sweep.pitches[Role::X as usize]]);
            for (binding, pitch) in self.launch.bindings.iter_mut().zip(pitches) {
                let at = |row: usize, column: usize| (row * pitch + column) * sweep.vector_bytes;
                if let Some(binding) = binding {
                    binding.reach = at(rows.start, columns.start)..at(rows.end - 1, columns.end);
                }
            }
            self.run(kernel, cubes)?;
        }
        Ok(())
    }

    /// Launches a merge of the partials that a sweep left.
    pub fn merge(
        &mut self,
        kernel: KernelId,
        problem: &Problem,
        (sweep, tiling): (&Sweep, &Tiling),
        merged: Merged,
    ) -> Result<()> {
        let axes = problem.view.axes;
        self.describe_tiles(sweep, tiling);
        let (samples, groups, channels) = match merged {
            Merged::Statistic => (axes.samples, axes.groups, axes.channels),
            Merged::Parameter { shared } => {
                let channels = axes.parameters;
                self.launch.arguments.set(Size::SampleTiles, tiling.tiles);
                (1, if shared { 1 } else { channels }, channels)
            }
        };
        self.set_groups(groups, channels);
        let tables = tiling.tiles.div_ceil(samples.max(1)) * sweep.windows.count();
        let entries = tables * tiling.repeats * (channels / groups.max(1));
        self.launch_teams(kernel, samples * groups, entries)
    }

    /// Launches a merging kernel with `count` teams that each combine about this many entries.
    pub fn launch_teams(&mut self, kernel: KernelId, count: usize, entries: usize) -> Result<()> {
        let teams = Teams::for_merging(count, entries, Variant::MERGING_THREADS);
        let cubes = teams.describe(&mut self.launch.arguments);
        self.run(kernel, cubes)
    }
}

fn require_supported(problem: &Problem, v: &Variant, tensors: &Tensors) -> Result<()> {
    let longest = tensors.iter().flatten().map(Input::len).max().unwrap_or(0);
    let refused = if v.mask_axes > MASK_AXES {
        format!("on a GPU, a mask that changes between broadcasting and not {MASK_AXES} times")
    } else if v.noise && problem.view.axes.parameter_strides.inner != 0 {
        "on a GPU, noise in layer or RMS norm".into()
    } else if v.portable && longest >= MOST_COUNTED {
        "through wgpu, a tensor of 2^31 values".into()
    } else {
        return Ok(());
    };
    Err(Error::Unsupported(refused))
}
