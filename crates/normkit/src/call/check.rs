//! The only validation of a call, whichever adapter made it and whichever device runs it.

use super::operand::{RUNNING, SUMMARY, bits};
use super::{Kind, Operand, Operands, Pass, Role, Saved, Spec, Update};
use crate::math::check_decay;
use crate::problem::{
    Activation, DType, Error, Input, Mask, Modulation, Output, Problem, Result, Span, Stored, View,
    ensure,
};

/// Where a pass's statistics come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// The input itself, so gradients flow through them.
    Own,
    /// Moments that the caller measured, on this input or on more.
    Measured,
    /// A mean and a variance for each channel.
    Given,
    /// DataNorm's summary.
    Summary,
    /// Nowhere: the folded form.
    Nothing,
}

impl Source {
    /// Whether no gradient flows through the statistics.
    pub fn is_constant(self) -> bool {
        !matches!(self, Self::Own | Self::Measured)
    }
}

/// A pass that a back end can run without another look at its sizes and types.
#[derive(Debug)]
pub struct Checked<'a> {
    /// The view, the settings and the parameters.
    pub problem: Problem<'a>,
    /// What it normalises by.
    pub source: Source,
    /// Whether one bit an element stands in for the residual in the backward pass.
    pub has_signs: bool,
    pub(super) operands: &'a Operands<'a>,
    /// A bit for each operand that the pass uses.
    used: u64,
}

impl<'a> Checked<'a> {
    /// An operand, if the pass uses it.
    #[inline]
    pub fn get(&self, operand: Operand) -> Option<Input<'a>> {
        self.operands.get(operand).filter(|_| self.used & operand.bit() != 0)
    }

    /// All those operands.
    pub fn each(&self) -> impl Iterator<Item = (Operand, Input<'a>)> {
        Operand::each(self.used).filter_map(|operand| Some((operand, self.get(operand)?)))
    }

    /// The input, which is the output's memory in a pass in place.
    #[inline]
    pub fn x(&self) -> Input<'a> {
        self.operands.x().expect("a checked pass has an input")
    }

    /// What the caller asked for, which `problem` has adapted to the source.
    pub fn spec(&self) -> &'a Spec {
        &self.operands.plan.spec
    }

    /// What becomes of the state.
    pub fn update(&self) -> Update {
        self.operands.update
    }

    /// Whether the pass updates running statistics.
    pub fn updates_running(&self) -> bool {
        matches!(self.update(), Update::Running(..)) && self.get(Operand::RunningMean).is_some()
    }

    /// An operand that the check has found writable.
    #[inline]
    pub(super) fn output(&self, operand: Operand) -> Option<Output<'a>> {
        let values = self.get(operand).filter(|_| self.operands.writable & operand.bit() != 0);
        values.map(Output::over)
    }
}

/// The checks, for back ends. `on_device` says whether the memory must be a device's or the CPU's.
impl Operands<'_> {
    /// Checks a forward pass.
    pub fn check_forward(&mut self, on_device: bool) -> Result<Checked<'_>> {
        let (kind, has) = (self.plan.spec.kind, |operand| self.has(operand));
        match self.update {
            Update::Nothing => {
                ensure!(!has(Operand::Counter), "num_batches_tracked", "an update", "none");
            }
            Update::Running(momentum, _) => {
                self.plan.require(Operand::RunningMean).and(momentum.check())?
            }
            Update::Summary(decay) => {
                self.plan.require(Operand::BatchSize).and(check_decay(decay).map(drop))?
            }
        }
        let given = self.present & RUNNING != 0 && self.update == Update::Nothing;
        let measured = has(Operand::Moments) || self.measured.is_some();
        ensure!(!(given && measured), "moments", "those or running statistics", "both");
        let source = match kind {
            _ if measured => Source::Measured,
            Kind::Folded => Source::Nothing,
            Kind::Data { .. } => Source::Summary,
            _ if given => Source::Given,
            _ => Source::Own,
        };
        let summarized = source != Source::Summary || self.present & SUMMARY != 0;
        ensure!(summarized, "summary", "one for DataNorm", "none");
        let mut needed = bits!(Y);
        for (some, all) in [
            (RUNNING, bits!(RunningMean RunningVar)),
            (SUMMARY, SUMMARY),
            (bits!(Branch Gate Total), bits!(Branch Total)),
        ] {
            needed |= if self.present & some != 0 { all } else { 0 };
        }
        self.check(Pass::Forward, source, needed, on_device)
    }

    /// Checks a pass that only measures x.
    pub fn check_statistics(&mut self, on_device: bool) -> Result<Checked<'_>> {
        self.plan.require(Operand::Moments)?;
        let needed = if on_device { bits!(X Moments) } else { bits!(X) };
        self.check(Pass::Statistics, Source::Own, needed, on_device)
    }

    /// Checks a backward pass.
    pub fn check_backward(&mut self, saved: &Saved, on_device: bool) -> Result<Checked<'_>> {
        let (had, activation) = (saved.record()?.present, self.plan.spec.activation);
        let (had_residual, supplied) = (had & bits!(Residual) != 0, self.has(Operand::Residual));
        let reads_residual = had_residual && activation.backward_needs_residual();
        let mut checked = self.check_later(Pass::Backward, saved, on_device)?;
        let has = supplied || !reads_residual;
        ensure!(has, "residual", "the forward pass's, which {activation:?} needs", "none");
        checked.has_signs = had_residual && activation.has_two_slopes();
        checked.used &= if reads_residual { !0 } else { !bits!(Residual) };
        Ok(checked)
    }

    /// Checks a pass that makes a recorded one's output again, by its statistics.
    pub fn check_repeat(&mut self, saved: &Saved, on_device: bool) -> Result<Checked<'_>> {
        self.check_later(Pass::Repeat, saved, on_device)
    }

    /// Checks a backward pass by moments, with no record.
    pub(crate) fn check_gradient_stage(&mut self) -> Result<Checked<'_>> {
        self.check(Pass::Backward, Source::Measured, bits!(X Dy), false)
    }

    fn check_later(&self, pass: Pass, saved: &Saved, on_device: bool) -> Result<Checked<'_>> {
        let record = saved.record()?;
        let place = |on_device| if on_device { "a GPU" } else { "the CPU" };
        let (ours, theirs) = (place(on_device), place(saved.device.is_some()));
        ensure!(ours == theirs, "saved", "the record of a pass on {ours}", "one on {theirs}");
        let settings = |spec| Spec { channel_axis: 1, ..spec };
        let ours = (settings(self.plan.spec), self.plan.axes);
        let theirs = (settings(record.plan.spec), record.plan.axes);
        ensure!(ours == theirs, "saved", "the record of {ours:?}", "that of {theirs:?}");

        let same = bits!(Weight Bias Slopes Scale Shift Gate Mask Offsets);
        let added =
            if record.present & bits!(Branch) == 0 { bits!(Branch Dtotal Dbranch) } else { 0 };
        let extra = self.present & (added | (same | bits!(Residual)) & !record.present);
        if let Some(operand) = Operand::each(extra).next() {
            return Err(Error::invalid(operand.name(), "none, as in the forward pass", "one"));
        }
        let needed = match pass {
            Pass::Repeat => bits!(X Y) | record.present & (same | bits!(Residual)),
            _ if self.has(Operand::Dgate) => bits!(X Dy Branch) | record.present & same,
            _ => bits!(X Dy) | record.present & same,
        };
        let checked = self.check(pass, record.source, needed, on_device)?;
        let (ours, theirs) =
            ((checked.problem.view.axes, checked.problem.dtype), (record.axes, record.dtype));
        ensure!(ours == theirs, "saved", "the record of {ours:?}", "that of {theirs:?}");
        Ok(checked)
    }

    #[inline]
    fn x(&self) -> Option<Input<'_>> {
        self.get(Operand::X).or(self.get(Operand::Y))
    }

    fn check(
        &self,
        pass: Pass,
        source: Source,
        needed: u64,
        on_device: bool,
    ) -> Result<Checked<'_>> {
        let (plan, spec) = (self.plan, &self.plan.spec);
        spec.check()?;
        let needed = needed | if spec.kind == Kind::Folded { bits!(Weight Bias) } else { 0 };
        self.check_presence(pass, needed, on_device)?;
        let dtype = self.x().expect("a needed operand").dtype();
        let Spec {
            eps, remove_mean, unbiased, activation, noise, weight_offset, eps_is_floor, ..
        } = *spec;
        // Squares below that are lost, so nothing could tell on which side of the floor a row lies.
        let least = if dtype == DType::F64 { 1e-153 } else { 2e-19 };
        let is_usable = !eps_is_floor || eps == 0.0 || eps >= least;
        ensure!(is_usable, "eps", "a floor of at least {least:e} for {dtype}", "{eps:e}");
        let mut problem = Problem {
            view: plan.view(),
            dtype,
            per_sample: spec.kind.is_per_sample(),
            eps,
            remove_mean,
            unbiased,
            activation,
            weight: self.get(Operand::Weight),
            bias: self.get(Operand::Bias),
            slopes: self.get(Operand::Slopes),
            noise,
            mask: None,
            offsets: None,
            slot_dim: spec.kind.slot_dim(),
            eps_is_floor,
            weight_offset,
            scale: None,
            shift: None,
            gate: None,
        };
        if self.present & bits!(Mask Offsets) != 0 {
            self.add_ragged(&mut problem, on_device)?;
        }
        let broadcast = self.present & bits!(Scale Shift Gate Dscale Dshift Dgate);
        Operand::each(self.present & !broadcast)
            .try_for_each(|at| self.check_size(at, &problem))?;
        let (count, has_slopes) = (problem.view.parameters(), self.has(Operand::Slopes));
        ensure!(
            has_slopes || !problem.has_slopes(),
            "slopes",
            "1 or {count} values for PReLU",
            "0"
        );
        // Last, since it may find a sound call unsupported.
        if broadcast != 0 {
            self.add_modulation(&mut problem)?;
            Operand::each(broadcast).try_for_each(|at| self.check_size(at, &problem))?;
        }
        if let Some(moments) = self.measured {
            plan.require(Operand::Moments)?;
            let (expected, found) = (problem.view.statistics(), moments.len());
            ensure!(found == expected, "moments", "{expected} values", "{found}");
        }

        if matches!(source, Source::Given | Source::Summary) {
            (problem.view, problem.offsets) = (problem.view.pooled(), None);
            (problem.unbiased, problem.per_sample) = (false, false);
        }
        if source == Source::Summary {
            problem.eps = 0.0;
        }
        let has_signs = self.has(Operand::Residual) && spec.activation.has_two_slopes();
        Ok(Checked { problem, source, has_signs, operands: self, used: self.present })
    }

    /// Checks which operands there are, where they are and what they hold.
    #[inline]
    fn check_presence(&self, pass: Pass, needed: u64, on_device: bool) -> Result<()> {
        let (plan, present) = (self.plan, self.present);
        Operand::each(present & !plan.spec.kind.operands()).try_for_each(|at| plan.require(at))?;
        let written = self.written() | if pass == Pass::Statistics { bits!(Moments) } else { 0 };
        for (wrong, expected, found) in [
            (present & !pass.operands(), "none in this pass", "one"),
            (needed & !present, "one for this call", "None"),
            (present & written & !self.writable, "memory to write", "memory to read"),
        ] {
            if let Some(operand) = Operand::each(wrong).next() {
                return Err(Error::invalid(plan.name(operand), expected, found));
            }
        }
        let on_host = self.measured.is_some() || self.increment.is_some();
        ensure!(!(on_device && on_host), "statistics", "a GPU's memory", "the CPU's");
        ensure!(on_device || !self.has(Operand::Moments), "moments", "`Moments`", "a buffer");
        for operand in Operand::each(present) {
            let Some(values) = &self.slots[operand as usize] else { continue };
            values.check_place(plan.name(operand), on_device)?;
            if !operand.takes(values.stored()) {
                return Err(Error::invalid(plan.name(operand), operand.types(), values.stored()));
            }
        }
        Ok(())
    }

    #[inline]
    fn check_size(&self, operand: Operand, problem: &Problem) -> Result<()> {
        let Some(values) = &self.slots[operand as usize] else { return Ok(()) };
        let (name, view, dtype) = (self.plan.name(operand), &problem.view, problem.dtype);
        let (count, found) = (view.parameters(), values.len());
        let len = match operand.role() {
            Role::Tensor => {
                let mixes = values.owner().is_some() && operand.mixes(values.dtype(), dtype);
                return values.check_tensor(name, view, if mixes { values.dtype() } else { dtype });
            }
            Role::Modulation => {
                let modulation = match operand {
                    Operand::Scale | Operand::Dscale => &problem.scale,
                    Operand::Shift | Operand::Dshift => &problem.shift,
                    _ => &problem.gate,
                };
                let missing = || Error::invalid(name, "none, as in the forward pass", "one");
                return modulation
                    .as_ref()
                    .ok_or_else(missing)?
                    .check_like(name, view, dtype, *values);
            }
            Role::Slopes => {
                let activation = problem.activation;
                let is_prelu = activation == Activation::Prelu;
                ensure!(is_prelu, name, "PReLU as the activation", "{activation:?}");
                let slopes = problem.slopes.map_or(0, |slopes| slopes.len());
                let fits = slopes == 1 || slopes == count;
                ensure!(fits, "slopes", "1 or {count} values for PReLU", "{slopes}");
                slopes
            }
            Role::Parameter | Role::Summary => count,
            Role::Mask | Role::Offsets => found,
            Role::Counter => 1,
            Role::Increment => count.saturating_mul(3),
            Role::Moments => {
                let real = Stored::Float(if dtype == DType::F64 { dtype } else { DType::F32 });
                let found = values.stored();
                ensure!(found == real, name, "values of type {real}", "{found}");
                view.statistics().saturating_mul(4)
            }
        };
        values.check_vector(name, len)
    }

    /// On a device their values cannot be read, and the kernels must bear any.
    fn add_ragged<'b>(&'b self, problem: &mut Problem<'b>, on_device: bool) -> Result<()> {
        let plan = self.plan;
        if let Some(offsets) = self.get(Operand::Offsets) {
            offsets.check_vector("offsets", offsets.len())?;
            (problem.view, problem.offsets) =
                (plan.view_for_offsets(offsets.len())?, Some(offsets));
            if !on_device {
                problem.view = problem.view.packed(offsets.as_offsets(&self.offsets_copy)?)?;
            }
        }
        if let Some(mask) = self.get(Operand::Mask) {
            let (full, place) = (plan.in_memory_order(plan.shape()), plan.parameter_places().start);
            mask.check_vector("mask", mask.len())?;
            let outline = Mask::outline(mask.len(), &plan.shape_of(&mask), &full, place)?;
            let values = if on_device { &[] } else { mask.as_mask(&self.mask_copy)? };
            problem.mask = Some(outline.holding(values));
        }
        Ok(())
    }

    /// Finds which values of x share each row of the scale, the shift and the gate.
    fn add_modulation<'b>(&'b self, problem: &mut Problem<'b>) -> Result<()> {
        let (plan, mut samples) = (self.plan, None);
        let (full, along) = (plan.in_memory_order(plan.shape()), plan.parameter_places());
        let Problem { view, dtype, scale, shift, gate, .. } = problem;
        let by_rows = !plan.spec.kind.is_per_sample() && full[along.end..].iter().all(|&n| n == 1);
        for (operand, slot) in
            [(Operand::Scale, scale), (Operand::Shift, shift), (Operand::Gate, gate)]
        {
            let Some(values) = self.get(operand) else { continue };
            let shape = plan.shape_of(&values);
            // One row for each index of the axes before `leading`, and the parameters' axes whole.
            let leading = shape[..along.start].iter().rposition(|&n| n != 1).map_or(0, |at| at + 1);
            let rows: usize = shape[..leading].iter().product();
            let is_rows = shape[..leading] == full[..leading]
                && shape[along.clone()] == full[along.clone()]
                && shape[along.end..].iter().all(|&size| size == 1);
            let span = match () {
                _ if is_rows && leading == 0 => Span::Shared,
                _ if shape == full
                    && values.dtype() == *dtype
                    && !plan.spec.kind.is_per_sample() =>
                {
                    Span::Element
                }
                _ if is_rows
                    && samples.is_none_or(|earlier| earlier == rows)
                    && (by_rows
                        || is_samples(view, rows, leading, along.start, plan.spec.kind)) =>
                {
                    (*view, samples) = (view.with_samples(rows)?, Some(rows));
                    Span::Sample
                }
                _ => {
                    let (name, dtype) = (operand.name(), values.dtype());
                    let what =
                        format!("a {name} of type {dtype} and shape {shape:?} beside {full:?}");
                    return Err(Error::Unsupported(what));
                }
            };
            *slot = Some(Modulation { values, span });
        }
        Ok(())
    }
}

/// Whether the rows of a modulation are the samples that the view already has.
fn is_samples(view: &View, rows: usize, leading: usize, place: usize, kind: Kind) -> bool {
    let sample_axes = if kind.is_per_sample() { 1 } else { place };
    view.offsets.is_none() && leading <= sample_axes && rows == view.axes.samples
}
