//! Checked passes on the CPU engine, with what they do to the state.

use std::mem;

use super::saved::Record;
use super::summaries::{self, Counter};
use super::{Checked, Collective, Kind, Operand, Operands, Saved, Source, Update};
use crate::cpu::{
    BackwardTensors, Engine, Flow, ForwardTensors, Gradients, Measured, Normalizer, Signs,
    vectorized,
};
use crate::math::{Moments, Momentum, Running, Summary};
use crate::problem::{DType, Output, Result, ensure, try_resize};

/// The passes on the CPU. A bad call returns an error and changes nothing.
impl Operands<'_> {
    /// Runs the forward pass, and fills `saved` for a backward pass.
    pub fn forward(&mut self, engine: &mut Engine, saved: Option<&mut Saved>) -> Result<()> {
        let increment = self.increment.take();
        let checked = self.check_forward(false)?;
        checked.forward(engine, checked.operands.measured, increment, saved)
    }

    /// Runs BatchNorm's forward pass on the statistics of all ranks, with one gather, and returns
    /// how many values a channel they had.
    pub fn forward_across(
        &mut self,
        engine: &mut Engine,
        saved: Option<&mut Saved>,
        collective: &mut dyn Collective,
    ) -> Result<u64> {
        let mut checked = self.check_forward(false)?;
        let (kind, source) = (checked.spec().kind, checked.source);
        ensure!(kind == Kind::Batch, "collective", "BatchNorm", "{kind:?}");
        ensure!(source == Source::Own, "collective", "statistics to measure", "given ones");
        let mut moments = Vec::new();
        try_resize(&mut moments, checked.problem.view.statistics())?;
        checked.measure(engine, &mut moments)?;
        Moments::merge_across(&mut moments, collective)?;
        checked.source = Source::Measured;
        checked.forward(engine, Some(&moments), None, saved)?;
        Ok(moments.first().map_or(0, |channel| channel.count() as u64))
    }

    /// Writes the output of the pass that filled `saved` again, bit for bit, from the same inputs.
    /// It measures nothing and takes no state.
    pub fn repeat(&mut self, engine: &mut Engine, saved: &Saved) -> Result<()> {
        let checked = self.check_repeat(saved, false)?;
        checked.apply(engine, checked.normalizer(&saved.moments), None, None)
    }

    /// Runs the backward pass of the forward pass that filled `saved`, for the gradients named.
    pub fn backward(&mut self, engine: &mut Engine, saved: &Saved) -> Result<()> {
        self.check_backward(saved, false)?.backward(engine, &saved.moments, Some(&saved.signs))
    }

    /// Runs the backward pass of [`forward_across`](Self::forward_across), with one sum among the
    /// ranks.
    pub fn backward_across(
        &mut self,
        engine: &mut Engine,
        saved: &Saved,
        collective: &mut dyn Collective,
    ) -> Result<()> {
        let mut sums = Vec::new();
        try_resize(&mut sums, 2 * self.plan.view().parameters())?;
        let checked = self.check_shared(saved, &sums)?;
        let mut gradients = checked.gradients();
        let (dx, dresidual) = (gradients.dx.take(), gradients.dresidual.take());
        checked.share(engine, saved, gradients, Flow::Reported(&mut sums))?;
        collective.all_sum(&mut sums)?;
        let gradients = Gradients { dx, dresidual, ..Gradients::default() };
        checked.share(engine, saved, gradients, Flow::Given(&sums))
    }

    pub(crate) fn check_shared(&mut self, saved: &Saved, sums: &[f64]) -> Result<Checked<'_>> {
        let (kind, expected, found) =
            (self.plan.spec.kind, 2 * self.plan.view().parameters(), sums.len());
        ensure!(kind == Kind::Batch, "sums", "BatchNorm", "{kind:?}");
        let checked = self.check_backward(saved, false)?;
        let merged = checked.source == Source::Measured;
        ensure!(merged, "saved", "a pass on merged moments", "another kind");
        ensure!(found == expected, "sums", "{expected} values", "{found}");
        Ok(checked)
    }
}

impl<'a> Checked<'a> {
    pub(crate) fn measure(&self, engine: &mut Engine, moments: &mut [Moments]) -> Result<()> {
        let (expected, found) = (self.problem.view.statistics(), moments.len());
        ensure!(found == expected, "moments", "{expected} values", "{found}");
        let (x, y, residual, signs, branch, total) = (self.x(), None, None, None, None, None);
        let tensors = ForwardTensors { x, y, residual, signs, branch, total };
        engine.forward(&self.problem, tensors, Normalizer::Own, Some(Measured::Into(moments)))
    }

    fn normalizer<'b>(&self, moments: &'b [Moments]) -> Normalizer<'b> {
        if self.source == Source::Nothing {
            Normalizer::Nothing
        } else {
            Normalizer::Moments(moments)
        }
    }

    #[inline]
    fn apply(
        &self,
        engine: &mut Engine,
        normalizer: Normalizer,
        measured: Option<Measured>,
        signs: Option<&mut Signs>,
    ) -> Result<()> {
        let (y, total) = (self.output(Operand::Y), self.output(Operand::Total));
        let tensors = ForwardTensors {
            x: self.x(),
            y: y.as_ref(),
            residual: self.get(Operand::Residual),
            signs: signs.filter(|_| self.has_signs),
            branch: self.get(Operand::Branch),
            total: total.as_ref(),
        };
        engine.forward(&self.problem, tensors, normalizer, measured)
    }

    #[inline]
    fn forward(
        &self,
        engine: &mut Engine,
        measured: Option<&[Moments]>,
        increment: Option<&mut Summary>,
        saved: Option<&mut Saved>,
    ) -> Result<()> {
        if saved.is_none()
            && increment.is_none()
            && let Some(normalizer) = self.in_place()
        {
            if let Normalizer::Summary(summary) = normalizer {
                summaries::check(engine, summary, self.problem.view.statistics())?;
            }
            return self.apply(engine, normalizer, None, None);
        }
        let mut spare = mem::take(&mut engine.spare);
        let outcome = self.forward_with(engine, &mut spare, measured, increment, saved);
        engine.spare = spare;
        outcome
    }

    /// The statistics, if the pass changes no state and the engine can read them where they are.
    #[inline]
    fn in_place(&self) -> Option<Normalizer<'a>> {
        if self.update() != Update::Nothing || self.get(Operand::Increment).is_some() {
            return None;
        }
        let arithmetic = if self.problem.dtype == DType::F64 { DType::F64 } else { DType::F32 };
        let given = |operand| self.get(operand).filter(|values| values.dtype() == arithmetic);
        Some(match self.source {
            Source::Own => Normalizer::Own,
            Source::Nothing => Normalizer::Nothing,
            Source::Given => {
                Normalizer::Given([given(Operand::RunningMean)?, given(Operand::RunningVar)?])
            }
            Source::Summary => Normalizer::Summary(self.summary()?),
            Source::Measured => return None,
        })
    }

    /// A forward pass whose statistics come from somewhere, or go somewhere.
    fn forward_with(
        &self,
        engine: &mut Engine,
        spare: &mut Vec<Moments>,
        measured: Option<&[Moments]>,
        mut increment: Option<&mut Summary>,
        saved: Option<&mut Saved>,
    ) -> Result<()> {
        let count = if self.source == Source::Nothing { 0 } else { self.problem.view.statistics() };
        let summary = self.summary();
        if let Some(summary) = summary {
            summaries::check(engine, summary, count)?;
        }
        // From here on only memory can run out, which leaves the record empty.
        let (moments, signs, record) = match saved {
            Some(Saved { moments, signs, record, device }) => {
                (*record, *device) = (None, None);
                (moments, Some(signs), Some(record))
            }
            None => (spare, None, None),
        };
        try_resize(moments, count)?;
        let running = self.get(Operand::RunningMean).zip(self.get(Operand::RunningVar));
        match (self.source, measured, running, summary) {
            (Source::Measured, Some(measured), ..) => moments.copy_from_slice(measured),
            (Source::Given, _, Some((mean, variance)), _) => {
                mean.zip_into(moments, |slot, mean| *slot = Moments::new(1.0, mean, 0.0));
                variance.zip_into(moments, |slot, variance| slot.square_sum = variance);
            }
            (.., Some(summary)) => summaries::to_moments(engine, summary, moments),
            _ => {}
        }
        let counts = matches!(self.update(), Update::Summary(_))
            || self.get(Operand::Increment).is_some()
            || increment.is_some();
        increment.iter_mut().try_for_each(|increment| increment.resize(count))?;
        if self.source == Source::Own {
            self.apply(engine, Normalizer::Own, Some(Measured::Into(moments)), signs)?;
        } else if counts {
            self.apply_and_count(engine, moments, increment, signs)?;
        } else {
            self.apply(engine, self.normalizer(moments), None, signs)?;
        }
        self.track(engine, moments);
        if let Some(record) = record {
            *record = Some(Record::of(self));
        }
        Ok(())
    }

    fn summary(&self) -> Option<Summary<&'a [f64]>> {
        let part = |index: usize| self.get(Operand::SUMMARY[index])?.as_slice();
        Some(Summary { batch_size: part(0)?, batch_sum: part(1)?, batch_square_sum: part(2)? })
    }

    /// Updates the running statistics and their counter, if the pass does.
    fn track(&self, engine: &Engine, moments: &[Moments]) {
        let running = self.output(Operand::RunningMean).zip(self.output(Operand::RunningVar));
        let (Update::Running(mut momentum, estimator), Some((mean, variance))) =
            (self.update(), running)
        else {
            return;
        };
        let mut counter = self.output(Operand::Counter);
        let counter = counter.as_mut().map(|counter| &mut counter.as_counts()[0]);
        if let (Momentum::Cumulative { batches_seen }, Some(seen)) = (&mut momentum, &counter) {
            *batches_seen = (**seen).max(0) as u64;
        }
        let mut running = Running { mean, variance, momentum, estimator };
        let counted =
            vectorized!(engine.level(), running.update(moments, self.problem.remove_mean));
        if let Some(seen) = counter {
            *seen = seen.saturating_add(counted.into());
        }
    }

    /// Also writes DataNorm's increment where it is wanted, and absorbs it if the pass does.
    fn apply_and_count(
        &self,
        engine: &mut Engine,
        old: &[Moments],
        increment: Option<&mut Summary>,
        signs: Option<&mut Signs>,
    ) -> Result<()> {
        let own = increment.map(|Summary { batch_size, batch_sum, batch_square_sum }| {
            ([batch_size, batch_sum, batch_square_sum].map(Output::from), None)
        });
        let mut matrix = self.output(Operand::Increment);
        let rows = matrix.as_mut().map(|matrix| {
            matrix.clear();
            let mut rows = matrix.as_sums().chunks_mut(old.len().max(1));
            ([(); 3].map(|()| Output::from(rows.next().unwrap_or_default())), None)
        });
        let summary = match (self.update(), Operand::SUMMARY.map(|part| self.output(part))) {
            (Update::Summary(decay), [Some(size), Some(sum), Some(squares)]) => {
                Some(([size, sum, squares], Some(decay)))
            }
            _ => None,
        };
        let (level, spec, targets) = (engine.level(), self.spec(), [own, rows, summary]);
        let counter =
            Counter { level, counting: spec.kind.counting(), eps: spec.eps, old, targets };
        let count = |columns, batch: &_| counter.count(columns, batch);
        self.apply(engine, self.normalizer(old), Some(Measured::To(&count)), signs)
    }

    #[inline]
    pub(crate) fn gradients(&self) -> Gradients<'a> {
        Gradients {
            dx: self.output(Operand::Dx),
            dresidual: self.output(Operand::Dresidual),
            dweight: self.output(Operand::Dweight),
            dbias: self.output(Operand::Dbias),
            dslopes: self.output(Operand::Dslopes),
            dscale: self.output(Operand::Dscale),
            dshift: self.output(Operand::Dshift),
            dbranch: self.output(Operand::Dbranch),
            dgate: self.output(Operand::Dgate),
        }
    }

    #[inline]
    fn tensors<'b>(&'b self, signs: Option<&'b Signs>) -> BackwardTensors<'b> {
        BackwardTensors {
            x: self.x(),
            dy: self.get(Operand::Dy).expect("a checked backward pass"),
            residual: self.get(Operand::Residual),
            signs: signs.filter(|_| self.has_signs),
            dtotal: self.get(Operand::Dtotal),
            branch: self.get(Operand::Branch),
        }
    }

    pub(crate) fn backward(
        &self,
        engine: &mut Engine,
        moments: &[Moments],
        signs: Option<&Signs>,
    ) -> Result<()> {
        let through_x = [Operand::Dx, Operand::Dbranch, Operand::Dgate];
        if self.source == Source::Measured && through_x.iter().any(|&at| self.get(at).is_some()) {
            self.check_own_moments(moments)?;
        }
        let flow = if self.source.is_constant() { Flow::Frozen } else { Flow::Own };
        let normalizer = self.normalizer(moments);
        engine.backward(&self.problem, self.tensors(signs), self.gradients(), normalizer, flow)
    }

    /// One half of a backward pass whose sums several ranks share.
    pub(crate) fn share(
        &self,
        engine: &mut Engine,
        saved: &Saved,
        gradients: Gradients,
        flow: Flow,
    ) -> Result<()> {
        let (tensors, normalizer) =
            (self.tensors(Some(&saved.signs)), self.normalizer(&saved.moments));
        engine.backward(&self.problem, tensors, gradients, normalizer, flow)
    }

    /// The input's gradient sums over every value behind a statistic, so all of them must be here.
    fn check_own_moments(&self, moments: &[Moments]) -> Result<()> {
        let view = &self.problem.view;
        let mut expected = view.elements();
        if let Some(mask) = &self.problem.mask {
            let mut live = 0;
            mask.for_each_run(&mut |run, repeats| {
                live += repeats * run.iter().filter(|&&value| value).count();
            });
            expected = live * view.axes.channels;
        }
        let found: f64 = moments.iter().map(Moments::count).sum();
        ensure!(
            found == expected as f64,
            "moments",
            "those of the {expected} values in x, for its gradient",
            "those of {found}"
        );
        Ok(())
    }
}
