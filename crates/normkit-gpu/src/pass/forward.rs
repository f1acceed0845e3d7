//! The forward pass: one sweep if each team has whole statistics, else measure, merge and apply.

use std::ptr::addr_eq;

use normkit::backend::{Checked, Counting, Stored};
use normkit::{DType, Error, Estimator, Input, Momentum, Operand, Result, Saved, Update};

use super::call::Call;
use super::sweep::{INPUTS, MOST_COUNTED, Merged, Sweep};
use super::window::Windows;
use super::{Record, part_bytes, table_bytes};
use crate::kernel::Size::{Applies, Completes, Reduces, Saves, Tracks, WritesPartials};
use crate::kernel::{Focus, Form, Job, Number, Role, Size, Source, Variant};
use crate::launch::KernelId;
use crate::schedule::Tiling;
use crate::{Collective, Gpu, Tensor};

const SUMMARY: [Role; 3] = [Role::BatchSize, Role::BatchSum, Role::BatchSquareSum];
const RUNNING: [Role; 3] = [Role::Mean, Role::Variance, Role::Counter];
const TABLES: [Role; 2] = [Role::Statistics, Role::Partials];
const OUTPUTS: [Role; 3] = [Role::Output, Role::Total, Role::KeptBias];

impl<'a> Call<'a> {
    /// Binds what the pass normalises by, and the state that it updates.
    fn bind_state(&mut self, checked: &Checked<'a>) -> Result<()> {
        use Operand::{Counter, Increment, Moments, RunningMean, RunningVar};
        self.bind_all(
            checked,
            &[(Role::Mean, RunningMean), (Role::Variance, RunningVar), (Role::Counter, Counter)],
        )?;
        self.bind_moments(Role::Measured, checked.get(Moments))?;
        let arguments = &mut self.launch.arguments;
        if let Update::Running(momentum, estimator) = checked.update() {
            let (old, new) = momentum.weights();
            arguments.set_number(Number::OldWeight, old);
            arguments.set_number(Number::NewWeight, new);
            arguments.set(Size::TracksUnbiased, estimator == Estimator::Unbiased);
        }
        if checked.source != Source::Summary {
            return Ok(());
        }
        let (spec, axes) = (checked.spec(), checked.problem.view.axes);
        let count = axes.total_outer * axes.inner;
        let high = f64::from(count as f32);
        arguments.set(Size::CountsRows, matches!(spec.kind.counting(), Counting::Rows));
        arguments.set_number(Number::IncrementEps, spec.eps);
        arguments.set_number(Number::BatchHigh, high);
        arguments.set_number(Number::BatchLow, count as f64 - high);
        let decay = if let Update::Summary(decay) = checked.update() { Some(decay) } else { None };
        self.bind_summary(Operand::SUMMARY.map(|at| checked.get(at)), checked.get(Increment), decay)
    }

    fn bind_moments(&mut self, role: Role, moments: Option<Input<'a>>) -> Result<()> {
        self.bind(role, Operand::Moments, moments)?;
        match self.start(role) % 4 {
            0 => Ok(()),
            _ => Err(Error::invalid("moments", "a start at a multiple of 4 values", "another")),
        }
    }

    fn bind_summary(
        &mut self,
        parts: [Option<Input<'a>>; 3],
        increment: Option<Input<'a>>,
        decay: Option<f64>,
    ) -> Result<()> {
        (0..3).try_for_each(|at| self.bind(SUMMARY[at], Operand::SUMMARY[at], parts[at]))?;
        self.launch.arguments.set(Size::Absorbs, decay.is_some());
        self.launch.arguments.set_number(Number::Forgetting, 1.0 - decay.unwrap_or(1.0));
        self.bind(Role::Increment, Operand::Increment, increment)
    }

    /// A sweep that normalises by `source`.
    fn prepare_forward(&mut self, checked: &Checked<'a>, source: Source) -> Result<Sweep> {
        let inputs =
            [Some(checked.x()), checked.get(Operand::Residual), checked.get(Operand::Branch)];
        let outputs = [Operand::Y, Operand::Total].map(|output| checked.get(output));
        let overwrites = |input: &Input| {
            let is_on = |output: &Input| {
                input.owner().zip(output.owner()).is_some_and(|(a, b)| addr_eq(a, b))
            };
            outputs
                .iter()
                .flatten()
                .any(|output| output.address() == input.address() && is_on(output))
        };
        // Empty tensors may all have one address, which must not cost another kernel.
        let has_values = checked.problem.view.elements() > 0;
        let in_place = checked.get(Operand::X).is_none()
            || (has_values && inputs.iter().flatten().any(overwrites));
        // In place, each show count must be a vector of its own, so that it can be written last.
        let most = if in_place && checked.problem.slot_dim.is_some() { 1 } else { 8 };
        let sweep = self.prepare(Job::Forward, checked, most)?;
        Ok(Sweep { variant: Variant { source, in_place, ..sweep.variant }, ..sweep })
    }

    /// Launches the sweep that writes the output, with the flags that are set.
    fn apply(&mut self, kernel: KernelId, sweep: &Sweep) -> Result<()> {
        let overwrites_shows = sweep.variant.in_place && self.has(Role::Shows);
        self.launch.arguments.set(Applies, true);
        self.launch.arguments.set(Size::SkipsShows, overwrites_shows);
        self.sweep(kernel, sweep)?;
        if overwrites_shows {
            self.only(&[(Applies, true), (Size::SkipsShows, false), (Size::SkipsOthers, true)]);
            self.sweep(kernel, sweep)?;
        }
        Ok(())
    }
}

pub(crate) fn forward(
    gpu: &Gpu,
    checked: &Checked,
    saved: Option<&mut Saved>,
    collective: Option<&mut dyn Collective>,
) -> Result<()> {
    let (problem, view, source) = (&checked.problem, &checked.problem.view, checked.source);
    let mut call = Call::new(gpu);
    let sweep = call.prepare_forward(checked, source)?;
    call.bind_state(checked)?;
    let (v, own, shared) = (sweep.variant, source == Source::Own, collective.is_some());
    if shared && (!own || problem.per_sample || v.focus != Focus::Both) {
        let expected = "BatchNorm with statistics to measure";
        return Err(Error::invalid("collective", expected, "another call"));
    }
    let sweep = call.tile(problem, sweep, own && !shared)?;
    let summarizes = matches!(checked.update(), Update::Summary(_)) || call.has(Role::Increment);
    let averages = matches!(checked.update(), Update::Running(Momentum::Cumulative { .. }, _));
    // Otherwise the running statistics wait for all samples, or an average for all channels.
    let tracks_at_once = checked.updates_running() && own && !problem.per_sample && !averages;
    let tracks_later = checked.updates_running() && !tracks_at_once;

    let (real, splits) = (Stored::Float(v.real()), own && !sweep.tiling.whole);
    let saves = source != Source::Nothing && (saved.is_some() || tracks_later || splits);
    let statistics = if saves { view.statistics() } else { 0 };
    let table = table_bytes(statistics, &v);
    let sign_width = (saved.is_some() && checked.has_signs).then_some(v.width);
    let signs = sign_width.map_or(0, |width| view.elements() / width);
    let partials = if splits || summarizes { table_bytes(sweep.partials(), &v) } else { 0 };
    let keeps_bias = saved.is_some() && call.has(Role::Bias) && view.elements() > 0;
    let biases = if keeps_bias { view.parameters() } else { 0 };
    let (bias, signs_at) = ([table, biases * real.size()], table + part_bytes(biases, real.size()));
    // Without a record, one block serves for both.
    let (kept_bytes, partials_at) =
        if saved.is_some() { (signs_at + signs, 0) } else { (0, table) };
    let (kept, scratch) = (gpu.workspace(kept_bytes)?, gpu.workspace(partials_at + partials)?);
    call.bind_part(Role::Statistics, real, kept.as_ref().or(scratch.as_ref()), [0, table]);
    if sign_width.is_some() {
        call.bind_part(Role::Signs, Stored::Bool, kept.as_ref(), [signs_at, signs]);
    }
    if call.has(Role::Bias) {
        call.bind_as_bias(Role::KeptBias, &v, kept.as_ref(), bias);
        let each = if call.has_as(Role::Bias, Form::Vectors) { v.width } else { 1 };
        call.launch.arguments.set(Size::KeptBias, biases / each);
    }
    if own || summarizes {
        call.bind_part(Role::Partials, real, scratch.as_ref(), [partials_at, partials]);
    }
    let ranks = collective.as_ref().map_or(0, |collective| collective.ranks());
    let (sent, entries) = (4 * statistics + 2, ranks.saturating_mul(statistics));
    if let Some(collective) = &collective {
        if !(1..MOST_COUNTED).contains(&entries) {
            return Err(Error::invalid("collective", "1 to 2^31 statistics in all", entries));
        }
        let [first, second] = collective.notes();
        call.launch.arguments.set_number(Number::FirstNote, first);
        call.launch.arguments.set_number(Number::SecondNote, second);
    }
    let bytes = [ranks.min(1), ranks].map(|parts| part_bytes(parts * sent, v.wide().size()));
    let (message, messages) = (gpu.workspace(bytes[0])?, gpu.workspace(bytes[1])?);
    call.bind_part(Role::Message, Stored::Float(v.wide()), message.as_ref(), [0, bytes[0]]);
    call.bind_part(Role::Messages, Stored::Float(v.wide()), messages.as_ref(), [0, bytes[1]]);

    // The merge is loaded even if this size needs none, so that another row count compiles nothing.
    let running = if tracks_at_once || source == Source::Given { &RUNNING[..] } else { &[] };
    let sweeping =
        call.load(v, &[&INPUTS, &OUTPUTS, &[Role::Measured], &TABLES, &SUMMARY, running])?;
    let load = |wanted: bool, job, roles: &[&[Role]]| {
        let variant = Variant { source, centred: v.centred, ..call.variant(job, problem.dtype) };
        wanted.then(|| call.load(variant, roles)).transpose()
    };
    let from = if shared { &[Role::Messages][..] } else { &[Role::Partials, Role::Offsets] };
    let to = [Role::Statistics, Role::Increment];
    let merging = load(own || summarizes, Job::MergeMoments, &[from, &to, &SUMMARY, running])?;
    let sending = load(shared, Job::MergeMoments, &[&[Role::Partials, Role::Message]])?;
    let job = if averages { Job::Average } else { Job::Track };
    let tracking = load(tracks_later, job, &[&RUNNING, &[Role::Statistics]])?;

    let completing = [(Saves, saves), (Tracks, tracks_at_once)];
    if let Some(merging) = merging.filter(|_| splits) {
        call.only(&[(Reduces, true), (WritesPartials, true)]);
        call.sweep(sweeping, &sweep)?;
        call.only(&completing);
        call.merge(sending.unwrap_or(merging), &sweep, Merged::Statistic)?;
        if let (Some(collective), Some(ours), Some(all)) = (collective, &message, &messages) {
            gpu.launcher.flush()?;
            let mut gathered = Tensor::over(all, ranks * sent, v.wide());
            collective.all_gather(&Tensor::over(ours, sent, v.wide()), &mut gathered)?;
            // The ranks' moments merge as if each rank were a tile.
            let tiling = Tiling::of_ranks(ranks, statistics);
            call.merge(
                merging,
                &Sweep { windows: Windows::ONE, tiling, ..sweep },
                Merged::Statistic,
            )?;
        }
    }
    let whole = sweep.tiling.whole;
    let measuring =
        [(Reduces, whole || summarizes), (Completes, whole), (WritesPartials, summarizes)];
    call.only(&[&completing[..], &measuring].concat());
    call.apply(sweeping, &sweep)?;
    if let Some(merging) = merging.filter(|_| summarizes) {
        call.merge(merging, &sweep, Merged::Statistic)?;
    }
    // Without values, a sweep saves no moments, and there is nothing to track.
    match tracking.filter(|_| sweep.tiling.tiles > 0 || shared) {
        Some(kernel) if averages => call.launch_teams(kernel, 1, usize::MAX)?,
        Some(kernel) => call.launch_teams(kernel, view.axes.channels, view.axes.samples)?,
        None => {}
    }
    gpu.launcher.flush()?;

    if let Some(saved) = saved {
        let device = gpu.launcher.identity();
        saved.keep(
            checked,
            Record { device, source, shared, block: kept, statistics, bias, sign_width },
        );
    }
    Ok(())
}

/// One sweep, by the statistics in the record. They give it the first pass's own coefficients.
pub(crate) fn repeat(gpu: &Gpu, checked: &Checked, saved: &Saved) -> Result<()> {
    let (record, mut call) = (Record::of(saved, gpu)?, Call::new(gpu));
    let source = if record.source == Source::Nothing { Source::Nothing } else { Source::Measured };
    let sweep = call.prepare_forward(checked, source)?;
    let (v, sweep) = (sweep.variant, call.tile(&checked.problem, sweep, false)?);
    record.restore_bias(&mut call, &v);
    let table = [0, table_bytes(record.statistics, &v)];
    call.bind_part(Role::Measured, Stored::Float(v.real()), record.block.as_ref(), table);
    let kernel = call.load(v, &[&INPUTS, &[Role::Output, Role::Measured]])?;
    call.apply(kernel, &sweep)?;
    gpu.launcher.flush()
}

pub(crate) fn statistics(gpu: &Gpu, checked: &Checked) -> Result<()> {
    let (problem, mut call) = (&checked.problem, Call::new(gpu));
    let sweep = call.prepare(Job::Forward, checked, 8)?;
    let (v, sweep) = (sweep.variant, call.tile(problem, sweep, false)?);
    call.bind_moments(Role::Statistics, checked.get(Operand::Moments))?;
    let partials = table_bytes(sweep.partials(), &v);
    let scratch = gpu.workspace(partials)?;
    call.bind_part(Role::Partials, Stored::Float(v.real()), scratch.as_ref(), [0, partials]);

    let sweeping = call.load(v, &[&[Role::X, Role::Mask, Role::Offsets], &TABLES])?;
    let merging = Variant { centred: v.centred, ..call.variant(Job::MergeMoments, problem.dtype) };
    let merging = call.load(merging, &[&[Role::Offsets], &TABLES])?;
    call.only(&[(Reduces, true), (WritesPartials, true), (Saves, true)]);
    call.sweep(sweeping, &sweep)?;
    call.merge(merging, &sweep, Merged::Statistic)?;
    gpu.launcher.flush()
}

pub(crate) fn absorb(gpu: &Gpu, summary: [Input; 3], increment: Input, decay: f64) -> Result<()> {
    let (mut call, columns) = (Call::new(gpu), summary[0].len());
    call.bind_summary(summary.map(Some), Some(increment), Some(decay))?;
    let kernel =
        call.load(call.variant(Job::Absorb, DType::F32), &[&SUMMARY, &[Role::Increment]])?;
    call.launch.arguments.set(Size::Channels, columns);
    call.launch_teams(kernel, columns, 1)?;
    gpu.launcher.flush()
}
