//! The forward pass: one sweep if each team has whole statistics, else measure, merge and apply.

use std::ptr::addr_eq;

use normkit::backend::{self, Checked, Counting, Stored};
use normkit::{DType, Estimator, Input, Momentum, Operand, Result, Saved, Update};

use super::sweep::{MOST_COUNTED, Merged, OPERANDS, Sweep};
use super::window::Windows;
use super::{Call, Kept, invalid, table_bytes};
use crate::kernel::Size::{Applies, Concludes, Counts, Reduces, Saves, Spills, Tracks};
use crate::kernel::{Job, Number, Role, Size, Source, Variant};
use crate::schedule::Tiling;
use crate::{Collective, Gpu, Tensor};

const SUMMARY: [Role; 3] = [Role::BatchSize, Role::BatchSum, Role::BatchSquareSum];
const RUNNING: [Role; 3] = [Role::Mean, Role::Variance, Role::Counter];

impl<'a> Call<'a> {
    /// Binds what the pass normalises by, and the state that it updates.
    fn bind_state(&mut self, checked: &Checked<'a>) -> Result<Source> {
        use Operand::{Counter, Increment, Moments, RunningMean, RunningVar};
        self.bind_all(
            checked,
            &[
                (Role::Measured, Moments),
                (Role::Mean, RunningMean),
                (Role::Variance, RunningVar),
                (Role::Counter, Counter),
            ],
        )?;
        if let Update::Running(momentum, estimator) = checked.update() {
            let ((old, new), arguments) = (momentum.weights(), &mut self.launch.arguments);
            arguments.set_number(Number::OldWeight, old);
            arguments.set_number(Number::NewWeight, new);
            arguments.set(Size::Cumulative, goes_by_counter(checked));
            arguments.set(Size::TracksUnbiased, estimator == Estimator::Unbiased);
        }
        Ok(match checked.source {
            backend::Source::Own => Source::Own,
            backend::Source::Nothing => Source::Nothing,
            backend::Source::Measured => Source::Measured,
            backend::Source::Given => Source::Given,
            backend::Source::Summary => {
                let decay =
                    if let Update::Summary(decay) = checked.update() { Some(decay) } else { None };
                self.bind_summary(
                    Operand::SUMMARY.map(|part| checked.get(part)),
                    checked.get(Increment),
                    decay,
                )?;
                let (spec, axes, arguments) =
                    (checked.spec(), checked.problem.view.axes, &mut self.launch.arguments);
                arguments.set(Size::CountsRows, matches!(spec.kind.counting(), Counting::Rows));
                arguments.set_number(Number::IncrementEps, spec.eps);
                let count = axes.total_outer * axes.inner;
                let high = f64::from(count as f32);
                arguments.set_number(Number::BatchHigh, high);
                arguments.set_number(Number::BatchLow, count as f64 - high);
                Source::Summary
            }
        })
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
}

/// Whether the device's counter decides the weights of a cumulative average.
fn goes_by_counter(checked: &Checked) -> bool {
    matches!(checked.update(), Update::Running(Momentum::Cumulative { .. }, _))
        && checked.get(Operand::Counter).is_some()
}

pub(crate) fn forward(
    gpu: &Gpu,
    checked: &Checked,
    record: Option<&mut Saved>,
    collective: Option<&mut dyn Collective>,
) -> Result<()> {
    let (problem, x) = (&checked.problem, checked.x());
    let (axes, rows, row_len) = (problem.view.axes, problem.view.rows(), problem.view.row_len());
    let (saved, scratch, gathered);
    let mut call = Call::new(gpu);
    let is_x = |y: Input| {
        x.address() == y.address() && x.owner().zip(y.owner()).is_some_and(|(x, y)| addr_eq(x, y))
    };
    let in_place = checked.get(Operand::Y).is_some_and(is_x);
    // In place, each show count must be a vector of its own, so that it can be written last.
    let overwrites_shows = problem.slot_dim.is_some() && in_place;
    let sweep =
        call.prepare(Job::Forward, checked, Operand::Y, if overwrites_shows { 1 } else { 8 })?;
    let source = call.bind_state(checked)?;
    let (tracks, cumulative) = (checked.updates_running(), goes_by_counter(checked));
    let keeps_signs = record.is_some() && checked.has_signs;
    let (v, own) = (Variant { source, in_place, ..sweep.variant }, source == Source::Own);
    let summarizes =
        matches!(checked.update(), Update::Summary(_)) || checked.get(Operand::Increment).is_some();
    let shared = collective.is_some();
    if shared && (!own || problem.per_sample || axes.parameter_strides.inner != 0) {
        return Err(invalid("collective", "BatchNorm with statistics to measure", "another call"));
    }
    let tiling = call.tile(problem, &sweep, own && !shared)?;
    // Otherwise the running statistics wait for all samples, or the counter for all channels.
    let tracks_at_once = own && !problem.per_sample && tracks && !cumulative;
    let tracks_later = tracks && !tracks_at_once;

    let (real, splits) = (Stored::Float(v.real()), own && !tiling.whole);
    let saves = source != Source::Nothing && (record.is_some() || tracks_later || splits);
    let statistics = if saves { axes.samples * axes.groups } else { 0 };
    let table = table_bytes(statistics, &v);
    let signs = if keeps_signs { rows * row_len / v.width } else { 0 };
    let partials = tiling.tiles * sweep.windows.count() * tiling.slots;
    let partials = if splits || summarizes { table_bytes(partials, &v) } else { 0 };
    // Without a record, one block serves for both.
    let (kept_bytes, partials_at) = if record.is_some() { (table + signs, 0) } else { (0, table) };
    (saved, scratch) = (gpu.workspace(kept_bytes)?, gpu.workspace(partials_at + partials)?);
    call.bind_part(Role::Statistics, real, saved.as_ref().or(scratch.as_ref()), [0, table]);
    if keeps_signs {
        call.bind_part(Role::Signs, Stored::Bool, saved.as_ref(), [table, signs]);
    }
    if own || summarizes {
        call.bind_part(Role::Partials, real, scratch.as_ref(), [partials_at, partials]);
    }

    // The merge is loaded even if this size needs none, so that another row count compiles nothing.
    let running = if tracks_at_once || source == Source::Given { &RUNNING[..] } else { &[] };
    let tables = [Role::Statistics, Role::Partials];
    let roles =
        [&OPERANDS[..], &[Role::Output, Role::Measured], &tables, &SUMMARY, running].concat();
    let sweeping = call.load(v, &roles)?;
    let small = |job| Variant { source, centred: v.centred, ..call.variant(job, problem.dtype) };
    let roles = [&[Role::Offsets, Role::Increment], &tables, &SUMMARY[..], running].concat();
    let merging =
        (own || summarizes).then(|| call.load(small(Job::MergeMoments), &roles)).transpose()?;
    let roles = [&RUNNING[..], &[Role::Statistics]].concat();
    let tracking_later = tracks_later.then(|| call.load(small(Job::Track), &roles)).transpose()?;

    let concluding = [(Saves, saves), (Tracks, tracks_at_once), (Counts, tracks_at_once)];
    if let Some(merging) = merging.filter(|_| splits) {
        call.only(&[(Reduces, true), (Spills, true)]);
        call.sweep(sweeping, problem, &sweep, &tiling)?;
        call.only(if shared { &[(Saves, true)] } else { &concluding });
        call.merge(merging, problem, (&sweep, &tiling), Merged::Statistic)?;
        if let Some((collective, ours)) = collective.zip(saved.as_ref().or(scratch.as_ref())) {
            let ranks = collective.ranks();
            let entries = ranks.saturating_mul(statistics);
            if !(1..MOST_COUNTED).contains(&entries) {
                return Err(invalid("collective", "1 to 2^31 statistics in all", entries));
            }
            let bytes = table_bytes(entries, &v);
            gathered = gpu.workspace(bytes)?.expect("some bytes");
            gpu.launcher.flush()?;
            let ours = Tensor::table(ours, statistics, v.real());
            collective.all_gather(&ours, &mut Tensor::table(&gathered, entries, v.real()))?;
            // The ranks' moments merge as if each rank were a tile.
            call.bind_part(Role::Partials, real, Some(&gathered), [0, bytes]);
            call.only(&concluding);
            let whole = Sweep { windows: Windows::ONE, ..sweep };
            let tiles = Tiling::of_ranks(ranks, statistics);
            call.merge(merging, problem, (&whole, &tiles), Merged::Statistic)?;
        }
    }
    call.only(&concluding);
    for (flag, on) in [
        (Applies, true),
        (Reduces, tiling.whole || summarizes),
        (Concludes, tiling.whole),
        (Spills, summarizes),
        (Size::SkipsShows, overwrites_shows),
    ] {
        call.launch.arguments.set(flag, on);
    }
    call.sweep(sweeping, problem, &sweep, &tiling)?;
    if overwrites_shows {
        call.only(&[(Applies, true), (Size::SkipsShows, false), (Size::SkipsOthers, true)]);
        call.sweep(sweeping, problem, &sweep, &tiling)?;
    }
    if let Some(merging) = merging.filter(|_| summarizes) {
        call.merge(merging, problem, (&sweep, &tiling), Merged::Statistic)?;
    }
    // Without values, a sweep saves no moments, and there is nothing to track.
    let has_moments = tiling.tiles > 0 || shared;
    if let Some(kernel) = tracking_later.filter(|_| has_moments) {
        call.only(&[(Tracks, true), (Counts, !cumulative)]);
        call.launch_teams(kernel, axes.channels, axes.samples)?;
        call.only(&[(Counts, true)]);
        call.launch_teams(kernel, cumulative.into(), axes.samples)?;
    }
    gpu.launcher.flush()?;

    if let Some(record) = record {
        let (device, sign_width) = (gpu.launcher.identity(), keeps_signs.then_some(v.width));
        record.keep(checked, Kept { device, source, shared, block: saved, statistics, sign_width });
    }
    Ok(())
}

pub(crate) fn statistics(gpu: &Gpu, checked: &Checked) -> Result<()> {
    let (problem, moments) = (&checked.problem, checked.get(Operand::Moments).expect("checked"));
    let mut call = Call::new(gpu);
    let sweep = call.prepare(Job::Forward, checked, Operand::Y, 8)?;
    let (v, tiling) = (sweep.variant, call.tile(problem, &sweep, false)?);
    call.bind(Role::Statistics, Operand::Moments, Some(moments))?;
    if moments.len() > 0 && !moments.address().is_multiple_of(4 * v.real().size()) {
        return Err(invalid("moments", "a start at a multiple of 4 values", "another"));
    }
    let partials = table_bytes(tiling.tiles * sweep.windows.count() * tiling.slots, &v);
    let scratch = gpu.workspace(partials)?;
    call.bind_part(Role::Partials, Stored::Float(v.real()), scratch.as_ref(), [0, partials]);

    let roles = [Role::X, Role::Mask, Role::Offsets, Role::Statistics, Role::Partials];
    let sweeping = call.load(v, &roles)?;
    let merging = Variant { centred: v.centred, ..call.variant(Job::MergeMoments, problem.dtype) };
    let merging = call.load(merging, &roles[2..])?;
    call.only(&[(Reduces, true), (Spills, true), (Saves, true)]);
    call.sweep(sweeping, problem, &sweep, &tiling)?;
    call.merge(merging, problem, (&sweep, &tiling), Merged::Statistic)?;
    gpu.launcher.flush()
}

pub(crate) fn absorb(gpu: &Gpu, summary: [Input; 3], increment: Input, decay: f64) -> Result<()> {
    let (mut call, columns) = (Call::new(gpu), summary[0].len());
    call.bind_summary(summary.map(Some), Some(increment), Some(decay))?;
    let roles = [&SUMMARY[..], &[Role::Increment]].concat();
    let kernel = call.load(call.variant(Job::Absorb, DType::F32), &roles)?;
    call.launch.arguments.set(Size::Channels, columns);
    call.launch_teams(kernel, columns, 1)?;
    gpu.launcher.flush()
}
