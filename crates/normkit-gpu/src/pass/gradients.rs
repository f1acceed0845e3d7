//! The gradients that are sums over the tensor: the parameters', and those of modulation by rows.

use normkit::Result;
use normkit::backend::{Problem, Span};

use super::call::Call;
use super::sweep::{INPUTS, Merged, Sweep};
use crate::kernel::Size::{Reduces, WritesGradients, WritesPartials};
use crate::kernel::{Focus, Form, Job, Role, Variant};
use crate::launch::KernelId;
use crate::schedule;

pub const MODULATION: [Role; 3] = [Role::Dscale, Role::Dshift, Role::Dgate];

/// Gradients that come from one sweep's sums.
pub struct Gradients {
    pub sweep: Sweep,
    /// Unless the sweep is the one that makes the input's gradient.
    kernel: Option<KernelId>,
    /// Whether the sweep writes the parameters' gradients, with no merge.
    pub at_once: bool,
    /// Whether anything is merged from the sweep's partials.
    pub has_partials: bool,
    wanted: Vec<Role>,
    /// The merge for each parameter, and the other merges.
    each: Option<KernelId>,
    others: Vec<(KernelId, Merged)>,
}

impl Gradients {
    fn new(call: &Call, sweep: Sweep, wanted: Vec<Role>) -> Self {
        let is_scaled = call.has(Role::Scale) && !call.has_as(Role::Scale, Form::Tensor);
        let is_whole = sweep.tiling.whole && !sweep.variant.is_banded();
        let at_once = is_whole && sweep.axes.samples == 1 && !is_scaled;
        let mut gradients = Self {
            sweep,
            kernel: None,
            at_once,
            has_partials: true,
            wanted,
            each: None,
            others: Vec::new(),
        };
        gradients.has_partials = !at_once || gradients.of_each().len() < gradients.wanted.len();
        gradients
    }

    /// Those with a value for each parameter, which a sweep can write itself.
    pub fn of_each(&self) -> Vec<Role> {
        let count = 3 - usize::from(self.sweep.variant.shared_slope);
        Role::PARAMETER_GRADIENTS[..count]
            .iter()
            .copied()
            .filter(|role| self.wanted.contains(role))
            .collect()
    }
}

impl Call<'_> {
    /// The gradients that the call wants, and that are no tensors like x.
    pub fn summed(&self) -> Vec<Role> {
        Role::PARAMETER_GRADIENTS
            .into_iter()
            .chain(MODULATION)
            .filter(|&at| self.has_as(at, Form::Values))
            .collect()
    }

    /// Whether the parameters' sums must take in a scale value by value.
    fn scales_sums(&self) -> bool {
        self.has_as(Role::Scale, Form::Tensor) && (self.has(Role::Dweight) || self.has(Role::Dbias))
    }

    /// The kernel that sums those in the main sweep of a layer or RMS norm, if one can.
    pub fn banded(&self, main: &Sweep) -> Option<Variant> {
        use Role::{Dbias, Dgate, Dscale, Dshift, Dslopes, Dweight};
        let (v, wanted, scales_sums) = (main.variant, self.summed(), self.scales_sums());
        let needs = [&[Dbias, Dscale, Dshift][..], &[Dweight, Dscale], &[Dslopes], &[Dgate]];
        let tallies = needs.map(|roles| roles.iter().any(|role| wanted.contains(role)));
        let is_one_sum = !(wanted.is_empty() || scales_sums && wanted.contains(&Dshift));
        let suits = v.focus == Focus::Statistic && is_one_sum && main.windows.count() == 1;
        let depth = schedule::band_depth(&v, main.axes).filter(|_| suits)?;
        Some(Variant { depth, tallies, scales_sums, ..v })
    }

    /// Where they come from, after `main`. Without bands, layer and RMS norm need a sweep that keeps
    /// the parameters apart, and a second if it cannot sum `g` both with a scale and without.
    pub fn plan_gradients(&self, problem: &Problem, main: &Sweep) -> Result<Vec<Gradients>> {
        let mut wanted = self.summed();
        if wanted.is_empty() {
            return Ok(Vec::new());
        } else if main.variant.focus == Focus::Both {
            return Ok(vec![Gradients::new(self, *main, wanted)]);
        }
        let (v, axes) = schedule::across(main.variant, problem);
        if v.is_banded() {
            return Ok(vec![Gradients::new(self, Sweep { axes, ..*main }, wanted)]);
        }
        let across = |scales_sums, wanted: Vec<Role>| {
            let mut variant = v;
            (variant.scales_sums, variant.sums_gate) = (scales_sums, wanted.contains(&Role::Dgate));
            let sweep = self.tile(problem, Sweep { variant, axes, ..*main }, true)?;
            Ok(Gradients::new(self, sweep, wanted))
        };
        let scales_sums = self.scales_sums();
        let apart: Vec<_> =
            wanted.extract_if(.., |&mut role| scales_sums && role == Role::Dshift).collect();
        let rounds =
            [(scales_sums, wanted), (false, apart)].into_iter().filter(|at| !at.1.is_empty());
        rounds.map(|(scales_sums, wanted)| across(scales_sums, wanted)).collect()
    }

    /// A merge of the partials that the sweep `of` leaves.
    pub fn load_merge(
        &self,
        job: Job,
        problem: &Problem,
        of: &Variant,
        roles: &[&[Role]],
    ) -> Result<KernelId> {
        let variant = Variant {
            tallies: of.tallies,
            noise: problem.noise.is_some(),
            offsets_weight: job == Job::MergeModulation && problem.weight_offset != 0.0,
            ..self.variant(job, problem.dtype)
        };
        self.load(variant, &[roles, &[&[Role::Partials]]].concat())
    }

    /// Merges are loaded even if this size needs none, so that another row count compiles nothing.
    pub fn load_gradients(&self, problem: &Problem, gradients: &mut Gradients) -> Result<()> {
        let (of_each, v) = (gradients.of_each(), gradients.sweep.variant);
        if v.focus == Focus::Parameter {
            let read = [Role::Dy, Role::Dtotal, Role::Factors, Role::Partials];
            gradients.kernel = Some(self.load(v, &[&INPUTS, &read, &of_each])?);
        }
        if !of_each.is_empty() {
            let scale =
                if self.has_as(Role::Scale, Form::Tensor) { &[] } else { &[Role::Scale][..] };
            gradients.each =
                Some(self.load_merge(Job::MergeSums, problem, &v, &[&of_each, scale])?);
        }
        if v.shared_slope && gradients.wanted.contains(&Role::Dslopes) {
            let kernel = self.load_merge(Job::MergeSums, problem, &v, &[&[Role::Dslopes]])?;
            gradients.others.push((kernel, Merged::Everything));
        }
        for (span, merged) in
            [(Span::Shared, Merged::Channel), (Span::Sample, Merged::ChannelOfSample)]
        {
            let spanning = MODULATION.into_iter().zip([problem.scale, problem.shift, problem.gate]);
            let spanning = spanning.filter(|(_, at)| at.is_some_and(|at| at.span == span));
            let roles: Vec<_> =
                spanning.map(|at| at.0).filter(|at| gradients.wanted.contains(at)).collect();
            if !roles.is_empty() {
                let roles = [&roles[..], &[Role::Weight, Role::Bias]];
                gradients
                    .others
                    .push((self.load_merge(Job::MergeModulation, problem, &v, &roles)?, merged));
            }
        }
        Ok(())
    }

    /// With `has_each`, an earlier merge has written each parameter's gradients.
    pub fn write_gradients(&mut self, gradients: &Gradients, has_each: bool) -> Result<()> {
        let Gradients { sweep, at_once, has_partials, .. } = gradients;
        if let Some(kernel) = gradients.kernel {
            self.only(&[
                (Reduces, true),
                (WritesPartials, *has_partials),
                (WritesGradients, *at_once),
            ]);
            self.sweep(kernel, sweep)?;
        }
        let each = gradients.each.filter(|_| !(*at_once || has_each));
        let mut merges = each
            .map(|kernel| (kernel, Merged::Channel))
            .into_iter()
            .chain(gradients.others.iter().copied());
        merges.try_for_each(|(kernel, merged)| self.merge(kernel, sweep, merged))
    }
}
