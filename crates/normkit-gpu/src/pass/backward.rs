//! The backward pass: one sweep if each team has whole statistics, else sum, merge and apply.

use normkit::backend::{Checked, Problem, Stored};
use normkit::{Operand, Result, Saved};

use super::sweep::{Merged, OPERANDS, Sweep};
use super::{Call, Kept, invalid, table_bytes};
use crate::kernel::Size::{Applies, Concludes, Delivers, Reduces, Spills, Weighs};
use crate::kernel::{Job, Role, Size, Source, Variant, Walk};
use crate::launch::KernelId;
use crate::schedule::Tiling;
use crate::{Collective, Gpu, Tensor};

/// The kernels that merge sums into the parameters' gradients.
struct Delivery {
    each: KernelId,
    /// For one slope that all channels share.
    shared: Option<KernelId>,
}

impl Call<'_> {
    fn merging(&self, problem: &Problem, v: &Variant, roles: &[Role]) -> Result<KernelId> {
        let base = self.variant(Job::MergeSums, problem.dtype);
        let variant = Variant { centred: v.centred, noise: v.noise, ..base };
        self.load(variant, &[roles, &[Role::Partials]].concat())
    }

    /// With `each`, also merges each parameter's own sums.
    fn deliver(
        &mut self,
        delivery: &Delivery,
        problem: &Problem,
        swept: (&Sweep, &Tiling),
        each: bool,
    ) -> Result<()> {
        self.only(&[(Delivers, true)]);
        if each {
            self.merge(delivery.each, problem, swept, Merged::Parameter { shared: false })?;
        }
        let Some(kernel) = delivery.shared else { return Ok(()) };
        self.merge(kernel, problem, swept, Merged::Parameter { shared: true })
    }
}

/// The forward pass's record, if it suits this pass.
fn record<'a>(gpu: &Gpu, checked: &Checked, saved: &'a Saved, across: bool) -> Result<&'a Kept> {
    let kept = saved.kept::<Kept>();
    let kept = kept
        .filter(|kept| kept.device == gpu.launcher.identity())
        .ok_or_else(|| invalid("saved", "the record of a pass on this device", "another's"))?;
    if across && !kept.shared {
        return Err(invalid("saved", "the record of `forward_across`", "that of `forward`"));
    }
    if !across
        && checked.get(Operand::Dx).is_some()
        && (kept.shared || kept.source == Source::Measured)
    {
        let expected = "none, since it needs the sums of all shards that share the statistics";
        return Err(invalid("dx", expected, "one"));
    }
    Ok(kept)
}

pub(crate) fn backward(
    gpu: &Gpu,
    checked: &Checked,
    saved: &Saved,
    collective: Option<&mut dyn Collective>,
) -> Result<()> {
    use Operand::{Dbias, Dresidual, Dslopes, Dweight, Dx};
    let (problem, frozen) = (&checked.problem, checked.source.is_constant());
    let [dx, dresidual, dweight, dbias, dslopes] =
        [Dx, Dresidual, Dweight, Dbias, Dslopes].map(|gradient| checked.get(gradient));
    let alone = collective.is_none();
    let kept = record(gpu, checked, saved, !alone)?;
    let (axes, rows, row_len) = (problem.view.axes, problem.view.rows(), problem.view.row_len());
    let mut call = Call::new(gpu);
    let mut sweep = call.prepare(Job::Backward, checked, Dx, kept.sign_width.unwrap_or(8))?;
    call.bind_all(
        checked,
        &[(Role::Dweight, Dweight), (Role::Dbias, Dbias), (Role::Dslopes, Dslopes)],
    )?;

    let (pulled, applies) = (!frozen && (dx.is_some() || !alone), dx.or(dresidual).is_some());
    sweep.variant.source = match kept.source {
        Source::Nothing => Source::Nothing,
        _ if pulled => Source::Own,
        _ => Source::Given,
    };
    let (v, row_wise) = (sweep.variant, axes.parameter_strides.inner != 0);
    let (shared, wanted) =
        (v.shared_slope && dslopes.is_some(), dweight.or(dbias).or(dslopes).is_some());
    // Rows leave their parameters to a sweep of its own, down the columns.
    let sums_parameters = wanted && !row_wise;
    let tiling = call.tile(problem, &sweep, alone && (pulled || sums_parameters))?;
    let across =
        Sweep { variant: Variant { walk: Walk::Across, source: Source::Given, ..v }, ..sweep };
    let across_tiling =
        (wanted && row_wise).then(|| call.tile(problem, &across, true)).transpose()?;

    let splits = pulled && !tiling.whole;
    let delivers_at_once = |tiling: &Tiling| tiling.whole && axes.samples == 1;
    let spills_for = |tiling: &Tiling| shared || !delivers_at_once(tiling);
    let spills = splits || (sums_parameters && spills_for(&tiling));
    let spilled = [Some(tiling).filter(|_| spills), across_tiling.filter(spills_for)];
    let partials = spilled.iter().flatten().map(|tiling| tiling.tiles * tiling.slots).max();
    let partials = table_bytes(partials.unwrap_or(0) * sweep.windows.count(), &v);
    let (real, table) = (Stored::Float(v.real()), table_bytes(kept.statistics, &v));
    let pulls = if splits { table } else { 0 };
    let scratch = gpu.workspace(pulls + partials)?;
    call.bind_part(Role::Statistics, real, kept.block.as_ref(), [0, table]);
    call.bind_part(Role::Partials, real, scratch.as_ref(), [pulls, partials]);
    if pulled {
        call.bind_part(Role::Pulls, real, scratch.as_ref(), [0, pulls]);
    }
    if let Some(width) = kept.sign_width {
        call.bind_part(
            Role::Signs,
            Stored::Bool,
            kept.block.as_ref(),
            [table, rows * row_len / width],
        );
        call.launch.arguments.set(Size::SignShift, (width / v.width).ilog2() as usize);
    }

    // Merges are loaded even if this size needs none, so that another row count compiles nothing.
    let gradients = &[Role::Dweight, Role::Dbias, Role::Dslopes][..3 - usize::from(shared)];
    let common = [&OPERANDS[..], &[Role::Dy, Role::Statistics]].concat();
    let own_gradients = if row_wise { &[] } else { gradients };
    let sums = if pulled || sums_parameters { &[Role::Partials][..] } else { &[] };
    let roles =
        [&common, &[Role::Output, Role::Dresidual, Role::Pulls][..], sums, own_gradients].concat();
    let sweeping =
        (applies || pulled || sums_parameters).then(|| call.load(v, &roles)).transpose()?;
    let roles = [&common, &[Role::Partials][..], gradients].concat();
    let crossing = across_tiling.map(|_| call.load(across.variant, &roles)).transpose()?;
    // Where each statistic is also a parameter, one merge serves both.
    let at_one_go = pulled && !problem.per_sample && !row_wise;
    let weight = if row_wise { &[] } else { &[Role::Weight][..] };
    let roles =
        [&[Role::Offsets, Role::Pulls][..], weight, if at_one_go { gradients } else { &[] }];
    let pulling = pulled.then(|| call.merging(problem, &v, &roles.concat())).transpose()?;
    let delivery = wanted.then(|| -> Result<_> {
        let each = pulling
            .filter(|_| at_one_go)
            .map_or_else(|| call.merging(problem, &v, gradients), Ok)?;
        Ok(Delivery {
            each,
            shared: shared.then(|| call.merging(problem, &v, &[Role::Dslopes])).transpose()?,
        })
    });
    let delivery = delivery.transpose()?;

    let mut delivered = delivers_at_once(&tiling);
    if let Some(sweeping) = sweeping {
        if let Some(pulling) = pulling.filter(|_| splits) {
            call.only(&[(Reduces, true), (Spills, true)]);
            call.sweep(sweeping, problem, &sweep, &tiling)?;
            call.only(&[
                (Concludes, true),
                (Delivers, at_one_go),
                (Weighs, axes.groups < axes.channels),
            ]);
            call.merge(pulling, problem, (&sweep, &tiling), Merged::Statistic)?;
            delivered = at_one_go;
            if let Some((collective, pulls)) = collective.zip(scratch.as_ref()) {
                gpu.launcher.flush()?;
                collective.all_sum(&mut Tensor::table(pulls, kept.statistics, v.real()))?;
            }
        }
        let reduces = !splits && (pulled || sums_parameters);
        call.only(&[
            (Reduces, reduces),
            (Spills, spills),
            (Delivers, delivered),
            (Applies, applies),
        ]);
        call.sweep(sweeping, problem, &sweep, &tiling)?;
    }
    match (delivery, crossing.zip(across_tiling)) {
        (Some(delivery), Some((crossing, tiling))) => {
            let at_once = delivers_at_once(&tiling);
            call.only(&[(Reduces, true), (Spills, spills_for(&tiling)), (Delivers, at_once)]);
            call.sweep(crossing, problem, &across, &tiling)?;
            call.deliver(&delivery, problem, (&across, &tiling), !at_once)?;
        }
        (Some(delivery), None) => {
            call.deliver(&delivery, problem, (&sweep, &tiling), !delivered)?
        }
        (None, _) => {}
    }
    gpu.launcher.flush()
}
