//! Seeded random cases.

use fastrand::Rng;
use normkit::{Activation, DType, Estimator, Layout, Momentum};

use crate::{
    Case, Distribution, Gradients, Mask, MaskPattern, Modulation, Operation, Placement, Placements,
    Sharing, Statistics,
};

/// Every activation, with usual and unusual settings.
pub const ACTIVATIONS: [Activation; 18] = [
    Activation::Identity,
    Activation::Relu,
    Activation::LeakyRelu(0.333),
    Activation::LeakyRelu(-0.5),
    Activation::LeakyRelu(1.5),
    Activation::RELU6,
    Activation::ClampedRelu(0.75),
    Activation::Prelu,
    Activation::Elu(1.0),
    Activation::Elu(0.4),
    Activation::Sigmoid,
    Activation::Tanh,
    Activation::HARD_SIGMOID,
    Activation::HardSigmoid { alpha: 0.5, beta: 0.25 },
    Activation::HardSwish,
    Activation::Silu,
    Activation::Gelu,
    Activation::GeluTanh,
];

/// A case of any operation with at most about `max_elements` elements. The seed decides all of it.
pub fn random_case(seed: u64, max_elements: usize) -> Case {
    let operation = Dice::new(seed, 1).pick(&Operation::ALL);
    random_settings(seed, Case::new(operation, &random_shape(seed, operation, max_elements)))
}

/// A layer, RMS or group norm with some of the [further options](random_options) of those.
pub fn random_modulated_case(seed: u64, max_elements: usize) -> Case {
    use Operation::{Group, Layer, Rms};
    let operation = Dice::new(seed, 1).pick(&[Layer, Layer, Rms, Rms, Group]);
    let shape = random_shape(seed, operation, max_elements);
    random_options(random_settings(seed, Case::new(operation, &shape)))
}

/// Draws, by its seed, those that a case of layer, RMS or group norm can have of these: the channel
/// axis, a floor, a weight offset, a scale, a shift, and an add with its gate.
pub fn random_options(mut case: Case) -> Case {
    let (mut dice, is_layer) = (Dice::new(case.seed, 4), case.operation.is_row_wise());
    if is_layer {
        case.over_channels = case.shape.len() > 1 && dice.chance(0.45);
        case.weight_offset = dice.pick(&[0.0, 0.0, 1.0, -0.3]);
        case.branch = dice.chance(0.5).then_some(Distribution::STANDARD);
        case.dtotal = (case.branch.is_some() && dice.chance(0.7)).then(|| case.dy.clone());
        if case.operation == Operation::Rms && dice.chance(0.3) {
            (case.eps_is_floor, case.eps) = (true, dice.pick(&[1e-12, 1e-4, 1.0]));
        }
        if dice.chance(0.4) {
            (case.activation, case.residual) =
                (dice.pick(&[Activation::Identity, Activation::Silu]), None);
        }
    }
    let mut sharings = vec![Sharing::All];
    sharings.extend(
        [Sharing::Sample; 3].iter().filter(|_| case.shape.len() > 1 && case.offsets.is_none()),
    );
    sharings.extend([Sharing::Element; 2].iter().filter(|_| is_layer));
    let usual = dice.pick(&sharings);
    // Values for each element may have a type of their own only where all are alike, and in rows.
    let alike = dice.chance(0.6);
    let in_rows = case.normalizes_rows() || case.layout == Layout::ChannelsLast;
    for (index, modulation) in case.modulations.iter_mut().enumerate() {
        if (index < 2 || case.branch.is_some()) && dice.chance(0.6) {
            let sharing = if alike { usual } else { dice.pick(&sharings) };
            let is_free = sharing != Sharing::Element || (alike && in_rows);
            let dtype = if is_free { dice.pick(&[case.dtype, DType::F32]) } else { case.dtype };
            let placement = dice.placements().x;
            *modulation = Some(Modulation { placement, ..Modulation::new(sharing, dtype) });
        }
    }
    let Placements { x: branch, y: total, .. } = dice.placements();
    case.placements = Placements { branch, total, ..case.placements };
    if ![Gradients::ALL, Gradients::NONE].contains(&case.gradients) {
        let [dscale, dshift, dgate, dbranch] = [(); 4].map(|()| dice.0.bool());
        let dmodulations = [dscale, dshift, dgate];
        case.gradients = Gradients { dmodulations, dbranch, ..case.gradients };
    }
    case
}

/// A shape that suits the operation, with at most about `max_elements` elements. A few are empty.
pub fn random_shape(seed: u64, operation: Operation, max_elements: usize) -> Vec<usize> {
    let mut dice = Dice::new(seed, 2);
    let rank = match operation {
        Operation::Sparse => 2,
        Operation::Layer | Operation::Rms => dice.0.usize(1..=4),
        _ => dice.pick(&[2, 2, 3, 4, 4, 5]),
    };
    // The axes take turns in a random order, each taking a random power of the room that is left.
    let mut room = (max_elements as f64).powf(dice.0.f64().powf(0.25));
    let mut shape: Vec<usize> = (1..=rank)
        .rev()
        .map(|left| {
            let share = if left == 1 { 1.0 } else { dice.0.f64() * 2.0 / left as f64 };
            let size = room.powf(share).max(1.0) as usize;
            let size = if size > 16 && dice.chance(0.3) { size / 16 * 16 } else { size };
            room /= size as f64;
            size
        })
        .collect();
    dice.0.shuffle(&mut shape);
    if dice.chance(0.02) {
        shape[dice.0.usize(..rank)] = 0;
    }
    shape
}

/// Keeps a case's operation and shape, and draws everything else.
pub fn random_settings(seed: u64, case: Case) -> Case {
    let mut dice = Dice::new(seed, 3);
    let dtype = dice.pick(&DType::ALL);
    let mut case = Case {
        seed,
        dtype,
        parameter_dtype: dice.pick(&[dtype, DType::F32]),
        layout: dice.pick(&[Layout::ChannelsFirst, Layout::ChannelsLast]),
        activation: if dice.chance(0.3) {
            dice.pick(&ACTIVATIONS[..2])
        } else {
            dice.pick(&ACTIVATIONS)
        },
        shared_slope: dice.chance(0.3),
        eps: dice.pick(&[1e-5, 1e-5, 1e-3, 1e-9]),
        in_place: dice.chance(0.15),
        gradients: dice.gradients(),
        placements: dice.placements(),
        ..Case::new(case.operation, &case.shape)
    };
    dice.options(&mut case);
    dice.ragged(&mut case);
    dice.values(&mut case);
    case
}

struct Dice(Rng);

impl Dice {
    /// Each purpose has a stream of its own, so that the choices are independent.
    fn new(seed: u64, purpose: u64) -> Self {
        Self(Rng::with_seed(Rng::with_seed(seed).u64(..) ^ purpose).fork())
    }

    fn chance(&mut self, probability: f64) -> bool {
        self.0.f64() < probability
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())].clone()
    }

    fn divisor(&mut self, of: usize) -> usize {
        self.pick(&(1..=of.max(1)).filter(|&each| of.is_multiple_of(each)).collect::<Vec<_>>())
    }

    fn gradients(&mut self) -> Gradients {
        let [dx, dresidual, dweight, dbias, dslopes] = [(); 5].map(|()| self.0.bool());
        let some = Gradients { dx, dresidual, dweight, dbias, dslopes, ..Gradients::NONE };
        self.pick(&[Gradients::ALL, Gradients::ALL, Gradients::ALL, some, some, Gradients::NONE])
    }

    fn placements(&mut self) -> Placements {
        let (misaligned, strided) = (self.chance(0.5), self.chance(0.3));
        let [x, y, residual, dy, dx, dresidual] = [(); 6].map(|()| Placement {
            start: if misaligned { self.0.usize(..32) } else { 0 },
            gap: (strided && self.0.bool()).then(|| self.pick(&[0, 1, 3, 8, 21])),
        });
        let vectors = usize::from(misaligned);
        Placements { x, y, residual, dy, dx, dresidual, vectors, ..Placements::default() }
    }

    fn options(&mut self, case: &mut Case) {
        let operation = case.operation;
        if operation.has_running_statistics() {
            let momentum = self.pick(&[
                Momentum::New(0.1),
                Momentum::New(1.0),
                Momentum::Old(0.99),
                Momentum::Old(1.0),
                Momentum::Cumulative { batches_seen: 3 },
            ]);
            let estimator = self.pick(&[Estimator::Biased, Estimator::Unbiased]);
            let tracked = Statistics::Tracked(momentum, estimator);
            case.statistics = self.pick(&[Statistics::Own, tracked, tracked, Statistics::Given]);
        }
        if !matches!(operation, Operation::Folded | Operation::Data) {
            (case.remove_mean, case.unbiased) = (self.chance(0.85), self.chance(0.2));
        }
        match operation {
            Operation::Sparse if case.uses_own_statistics() && self.chance(0.3) => case.noise = 0.2,
            Operation::Data => (case.increment, case.per_step) = (self.chance(0.8), self.0.bool()),
            Operation::Group => {
                (case.groups, case.strided_groups) =
                    (self.divisor(case.shape[1]), self.chance(0.3));
            }
            Operation::Layer | Operation::Rms => {
                case.normalized_axes = self.0.usize(1..=(case.shape.len() - 1).max(1));
            }
            _ => {}
        }
    }

    fn ragged(&mut self, case: &mut Case) {
        let (operation, is_matrix) = (case.operation, case.shape.len() == 2);
        if operation == Operation::Data {
            case.slot_dim = (is_matrix && self.chance(0.7)).then(|| self.divisor(case.shape[1]));
            case.dead_slots = self.pick(&[0.0, 0.3, 0.3, 0.95, 1.0]);
        } else if !operation.is_row_wise() && self.chance(0.25) {
            let mut shape = case.shape.clone();
            shape.iter_mut().filter(|_| self.chance(0.25)).for_each(|size| *size = 1);
            shape[1] = 1;
            let share = self.pick(&[0.0, 0.05, 0.6, 0.6, 0.6, 0.97, 1.0]);
            let pattern = self.pick(&[MaskPattern::Scattered(share), MaskPattern::Prefix(share)]);
            let padding = self.pick(&[f64::NAN, f64::NAN, f64::INFINITY, 0.0]);
            case.mask = Some(Mask { shape, pattern, padding });
        }
        if matches!(operation, Operation::Group | Operation::Instance)
            && is_matrix
            && self.chance(0.8)
        {
            let rows = case.shape[0];
            let mut offsets = vec![0, rows];
            for _ in 0..self.0.usize(..8) {
                // A second cut at or next to the first makes an empty or a one-row sample.
                let cut = self.0.usize(..=rows);
                offsets.push(cut);
                offsets.extend(self.chance(0.3).then(|| (cut + self.0.usize(..2)).min(rows)));
            }
            offsets.sort_unstable();
            case.offsets = Some(offsets);
        }
    }

    fn values(&mut self, case: &mut Case) {
        // A mean so large that a deviation of 1 is a few units in its last place.
        let far = match case.dtype {
            DType::F64 => 1e15,
            DType::F32 => 4e6,
            DType::F16 => 500.0,
            DType::BF16 => 100.0,
        };
        let mean = self.pick(&[0.0, 0.0, 3.0, -100.0, far, -far / 30.0]);
        let scale = if case.dtype == DType::F16 { 1.0 } else { self.pick(&[1.0, 1.0, 1e-4, 1e6]) };
        let (mean, step) = (mean * scale, scale * 20.0 / (case.elements() + 1) as f64);
        let bell = Distribution::Bell { mean, deviation: scale };
        case.x = match self.0.usize(..10) {
            0 => Distribution::OutlierFirst(self.pick(&[1e2, -1e4, far])),
            1 => Distribution::OutlierLast(self.pick(&[1e2, -1e4, far])),
            2 => Distribution::Constant(mean),
            3 => Distribution::Trend { start: mean, step },
            4 => Distribution::HeavyTails,
            _ => bell.clone(),
        };
        let variance = scale * scale;
        case.running_mean = bell;
        case.running_var = Distribution::Uniform { low: 0.3 * variance, high: 3.0 * variance };
        case.dy = self.pick(&[
            Distribution::STANDARD,
            Distribution::STANDARD,
            Distribution::Bell { mean: 0.0, deviation: 1e-4 },
            Distribution::Bell { mean: 50.0, deviation: 1.0 },
            Distribution::all(1.0),
        ]);
        case.residual = self.chance(0.35).then_some(Distribution::STANDARD);
        let always = case.operation == Operation::Folded;
        let signed = Distribution::Uniform { low: -2.0, high: 2.0 };
        let with_zeros = Distribution::Cycle(vec![1.25, 0.0, -3.0]);
        let parameter = [signed.clone(), signed.clone(), signed, with_zeros];
        case.weight = (always || self.chance(0.8)).then(|| self.pick(&parameter));
        case.bias = (always || self.chance(0.8)).then(|| self.pick(&parameter));
    }
}
