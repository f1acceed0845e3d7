//! The backward pass: one sweep if each team has whole statistics, else sum, merge and apply.

use normkit::backend::{Checked, Stored};
use normkit::{Error, Operand, Result, Saved};

use super::call::Call;
use super::gradients::{Gradients, MODULATION};
use super::sweep::{INPUTS, Merged};
use super::{Record, part_bytes, table_bytes};
use crate::kernel::Size::{Applies, Reduces, WeighsPartials, WritesGradients, WritesPartials};
use crate::kernel::{Focus, Form, Job, Role, Size, Source, Walk};
use crate::{Collective, Gpu, Tensor};

/// The gradients that pass through the statistics.
const THROUGH_X: [Operand; 3] = [Operand::Dx, Operand::Dbranch, Operand::Dgate];

/// The forward pass's record, if it suits this pass.
fn record<'a>(gpu: &Gpu, checked: &Checked, saved: &'a Saved, across: bool) -> Result<&'a Record> {
    let record = Record::of(saved, gpu)?;
    if across && !record.shared {
        return Err(Error::invalid("saved", "the record of `forward_across`", "that of `forward`"));
    }
    let lacks_sums = !across && (record.shared || record.source == Source::Measured);
    if let Some(gradient) = THROUGH_X.iter().find(|&&at| lacks_sums && checked.get(at).is_some()) {
        let expected = "none, since it needs the sums of all shards that share the statistics";
        return Err(Error::invalid(gradient.name(), expected, "one"));
    }
    Ok(record)
}

pub(crate) fn backward(
    gpu: &Gpu,
    checked: &Checked,
    saved: &Saved,
    collective: Option<&mut dyn Collective>,
) -> Result<()> {
    use Operand::{Dbias, Dslopes, Dweight};
    let (problem, view, alone) = (&checked.problem, &checked.problem.view, collective.is_none());
    let record = record(gpu, checked, saved, !alone)?;
    let mut call = Call::new(gpu);
    let mut sweep = call.prepare(Job::Backward, checked, record.sign_width.unwrap_or(8))?;
    call.bind_all(
        checked,
        &[(Role::Dweight, Dweight), (Role::Dbias, Dbias), (Role::Dslopes, Dslopes)],
    )?;

    // Whether gradients flow through the statistics, so that each needs its sums.
    let through_x = THROUGH_X.iter().any(|&at| checked.get(at).is_some());
    let live = !checked.source.is_constant() && (through_x || !alone);
    sweep.variant.source = match record.source {
        Source::Nothing => Source::Nothing,
        _ if live => Source::Own,
        _ => Source::Given,
    };
    let written = [Role::Output, Role::Dresidual, Role::Dbranch].into_iter().chain(MODULATION);
    let written: Vec<_> = written.filter(|&role| call.has_as(role, Form::Tensor)).collect();
    sweep.variant = call.banded(&sweep).unwrap_or(sweep.variant);
    let (v, wanted) = (sweep.variant, !call.summed().is_empty());
    let sums_parameters = wanted && v.focus == Focus::Both;
    let sweep = call.tile(problem, sweep, alone && (live || sums_parameters))?;
    let mut gradients = call.plan_gradients(problem, &sweep)?;
    let own = gradients.first().filter(|_| sums_parameters);
    let (at_once, of_each) =
        (own.is_some_and(|at| at.at_once), own.map(Gradients::of_each).unwrap_or_default());
    let splits = live && !sweep.tiling.whole;
    let writes_partials = splits || own.is_some_and(|at| at.has_partials);

    let partials = gradients.iter().filter(|at| at.has_partials).map(|at| at.sweep.partials());
    let entries = partials.chain(splits.then(|| sweep.partials())).max().unwrap_or(0);
    let parts = if v.is_banded() { v.tallies_before(4) } else { 4 };
    let partials = part_bytes(entries, parts * v.real().size());
    // A collective takes the sums as they are, in the widest type.
    let (real, sum_type) = (Stored::Float(v.real()), if alone { v.real() } else { v.wide() });
    let sums = part_bytes(if splits { 2 * record.statistics } else { 0 }, sum_type.size());
    let has_factors = wanted && !sums_parameters && !v.is_banded();
    let factors = part_bytes(if has_factors { 5 * record.statistics } else { 0 }, real.size());
    let scratch = gpu.workspace(sums + factors + partials)?;
    let table = table_bytes(record.statistics, &v);
    record.restore_bias(&mut call, &v);
    call.bind_part(Role::Statistics, real, record.block.as_ref(), [0, table]);
    call.bind_part(Role::Partials, real, scratch.as_ref(), [sums + factors, partials]);
    let may_split = live && !v.is_banded();
    if v.is_banded() {
        call.reach_as(Role::Partials, if v.walks_down() { Form::Values } else { Form::Vectors });
    } else if live {
        call.bind_part(Role::Sums, Stored::Float(sum_type), scratch.as_ref(), [0, sums]);
    }
    if has_factors {
        call.bind_part(Role::Factors, real, scratch.as_ref(), [sums, factors]);
    }
    if let Some(width) = record.sign_width {
        let signs = [table + part_bytes(record.bias[1], 1), view.elements() / width];
        call.bind_part(Role::Signs, Stored::Bool, record.block.as_ref(), signs);
        call.launch.arguments.set(Size::SignShift, (width / v.width).ilog2() as usize);
    }

    let reduces = live || sums_parameters || v.is_banded();
    let read = [Role::Dy, Role::Dtotal, Role::Statistics, Role::Sums, Role::Factors];
    let partials = if reduces { &[Role::Partials][..] } else { &[] };
    let sweeps = live || wanted || !written.is_empty();
    let sweeping = sweeps
        .then(|| call.load(v, &[&INPUTS, &read, &written, partials, &of_each]))
        .transpose()?;
    let weights = if v.focus == Focus::Both { &[Role::Weight, Role::Scale][..] } else { &[] };
    let roles = [&[Role::Offsets, Role::Sums][..], weights, &of_each];
    let summing =
        may_split.then(|| call.load_merge(Job::MergeSums, problem, &v, &roles)).transpose()?;
    if v.walk == Walk::Stacks {
        call.reach_as(Role::Factors, Form::Vectors);
    }
    for gradients in &mut gradients {
        call.load_gradients(problem, gradients)?;
    }

    let Some(sweeping) = sweeping else { return Ok(()) };
    if let Some(summing) = summing.filter(|_| splits) {
        call.only(&[(Reduces, true), (WritesPartials, true)]);
        call.sweep(sweeping, &sweep)?;
        let weighs = view.axes.groups < view.axes.channels;
        call.only(&[(WeighsPartials, weighs)]);
        let merged =
            if of_each.is_empty() { Merged::Statistic } else { Merged::StatisticOrChannel };
        call.merge(summing, &sweep, merged)?;
        if let Some((collective, sums)) = collective.zip(scratch.as_ref()) {
            gpu.launcher.flush()?;
            collective.all_sum(&mut Tensor::over(sums, 2 * record.statistics, sum_type))?;
        }
    }
    call.only(&[
        (Reduces, reduces && !splits),
        (WritesPartials, writes_partials),
        (WritesGradients, at_once),
        (Applies, !written.is_empty()),
    ]);
    call.sweep(sweeping, &sweep)?;
    gradients.iter().try_for_each(|at| call.write_gradients(at, splits && sums_parameters))?;
    gpu.launcher.flush()
}
