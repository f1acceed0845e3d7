//! The reference and the judge are themselves checked, with no back end's arithmetic involved.

use normkit::{Activation, DType};
use normkit_testkit::reference::{Expected, activate, evaluate, kinks};
use normkit_testkit::{
    ACTIVATIONS, Backend, Case, Distribution, Gradients, Inputs, Operation, Outputs, Placement,
    Placements, Quantity, Tensor, check, conformance_cases, judge, random_case,
    random_modulated_case, run, unit_in_last_place,
};

/// A back end that stores the reference's own values.
struct Exact;

impl Backend for Exact {
    fn run(&mut self, case: &Case, inputs: &Inputs, outputs: &mut Outputs) -> normkit::Result<()> {
        if let Some(draws) = &mut outputs.noise {
            for channel in 0..draws.size()[1] {
                draws.set(0, channel, 0.3 * (channel as f64).cos());
                draws.set(1, channel, 1.0 + 0.3 * (channel as f64 + 1.0).sin());
            }
        }
        // Each round sees what the last one wrote: the total, and then the side of each kink.
        for _ in 0..2 + usize::from(case.branch.is_some()) {
            evaluate(case, inputs, &outputs.clone(), |quantity, [row, column], expected| {
                if let Some(tensor) = outputs.get_mut(quantity) {
                    tensor.set(row, column, expected.value);
                }
            });
        }
        Ok(())
    }
}

fn input_of(inputs: &mut Inputs, gradient: Quantity) -> Option<&mut Tensor> {
    match gradient {
        Quantity::Dx => Some(&mut inputs.x),
        Quantity::Dresidual => inputs.residual.as_mut(),
        Quantity::Dweight => inputs.weight.as_mut(),
        Quantity::Dbias => inputs.bias.as_mut(),
        Quantity::Dslopes => inputs.slopes.as_mut(),
        Quantity::Dscale => inputs.modulations[0].as_mut(),
        Quantity::Dshift => inputs.modulations[1].as_mut(),
        Quantity::Dgate => inputs.modulations[2].as_mut(),
        Quantity::Dbranch => inputs.branch.as_mut(),
        _ => None,
    }
}

/// `sum(y * dy + total * dtotal)` over the positions that are not padding.
fn loss(case: &Case, inputs: &Inputs) -> f64 {
    let Outputs { y, total, .. } = run(&mut Exact, case, inputs).unwrap();
    let pairs = [Some(y).zip(inputs.dy.as_ref()), total.zip(inputs.dtotal.as_ref())];
    let terms = pairs.iter().flatten().flat_map(|(y, dy)| y.values().zip(dy.values()));
    terms.filter(|(_, dy)| dy.is_finite()).map(|(y, dy)| y * dy).sum()
}

#[test]
fn gradients_agree_with_finite_differences() {
    // Too short a step to bring a dead slot to life.
    const STEP: f64 = 3e-8;
    let mut compared = 0;
    for seed in 0..800 {
        let mut drawn =
            if seed < 600 { random_case(seed, 40) } else { random_modulated_case(seed, 40) };
        drawn.modulations.iter_mut().flatten().for_each(|of| of.dtype = DType::F64);
        let usual = Case::new(drawn.operation, &drawn.shape);
        let case = Case {
            dtype: DType::F64,
            parameter_dtype: DType::F64,
            eps: if drawn.eps_is_floor { 1.0 } else { 1e-3 },
            gradients: Gradients::ALL,
            dtotal: drawn.dtotal.as_ref().map(|_| Distribution::STANDARD),
            x: usual.x,
            dy: usual.dy,
            weight: usual.weight,
            bias: usual.bias,
            running_mean: usual.running_mean,
            running_var: usual.running_var,
            ..drawn
        };
        let inputs = Inputs::of(&case).unwrap();
        let outputs = run(&mut Exact, &case, &inputs).unwrap();
        evaluate(&case, &inputs, &outputs, |quantity, [row, column], Expected { value, .. }| {
            let nudged = |step: f64| {
                let mut inputs = inputs.clone();
                let tensor = input_of(&mut inputs, quantity)?;
                tensor.set(row, column, tensor.get(row, column) + step);
                Some(loss(&case, &inputs))
            };
            let Some((above, below)) = nudged(STEP).zip(nudged(-STEP)) else { return };
            let slope = (above - below) / (2.0 * STEP);
            assert!((slope - value).abs() < 1e-6 * value.abs().max(1.0), "{quantity:?}: {case:?}");
            compared += 1;
        });
    }
    assert!(compared > 10_000);
}

#[test]
fn activations_agree_with_their_own_finite_differences() {
    const STEP: f64 = 1e-6;
    for activation in ACTIVATIONS {
        let smooth = |z: &f64| kinks(activation).all(|kink| (z - kink).abs() > STEP);
        for z in (-800..800).map(|step| f64::from(step) / 64.0).filter(smooth) {
            let [below, at, above] = [z - STEP, z, z + STEP].map(|z| activate(activation, 0.25, z));
            let slope = (above.value - below.value) / (2.0 * STEP);
            let bend = (above.slope - below.slope) / (2.0 * STEP);
            assert!((slope - at.slope).abs() < 1e-8, "{activation:?} at {z}");
            assert!((bend - at.bend).abs() < 1e-8, "{activation:?} at {z}");
        }
    }
}

#[test]
fn activations_give_pytorchs_values() {
    // From PyTorch 2.16 in float64, at -1.25.
    for (activation, value) in [
        (Activation::Elu(0.4), -0.285398081255924),
        (Activation::Sigmoid, 0.22270013882530884),
        (Activation::Tanh, -0.8482836399575129),
        (Activation::HARD_SIGMOID, 0.2916666666666667),
        (Activation::HardSwish, -0.3645833333333333),
        (Activation::Silu, -0.27837517353163604),
        (Activation::Gelu, -0.13206221708356905),
        (Activation::GeluTanh, -0.13228579703028542),
    ] {
        assert!((activate(activation, 0.0, -1.25).value - value).abs() < 1e-15, "{activation:?}");
    }
    for (activation, kink, slope) in [
        (Activation::Relu, 0.0, 0.0),
        (Activation::LeakyRelu(0.3), 0.0, 0.3),
        (Activation::Elu(0.4), 0.0, 0.4),
        (Activation::RELU6, 0.0, 0.0),
        (Activation::RELU6, 6.0, 0.0),
        (Activation::HARD_SIGMOID, -3.0, 0.0),
        (Activation::HARD_SIGMOID, 3.0, 0.0),
        (Activation::HardSwish, -3.0, 0.0),
        (Activation::HardSwish, 3.0, 1.0),
    ] {
        assert_eq!(activate(activation, 0.0, kink).slope, slope, "{activation:?} at {kink}");
    }
}

#[test]
fn the_reference_gives_the_known_figures() {
    for conformance in conformance_cases().iter().filter(|each| !each.figures.is_empty()) {
        assert_eq!(conformance.check(&mut Exact), Ok(()), "{}", conformance.name);
    }
}

#[test]
fn a_mean_that_f64_cannot_hold_costs_no_accuracy() {
    // The mean is a third of a unit in the last place above 2^52.
    let base = 2f64.powi(52);
    let case = Case {
        dtype: DType::F64,
        eps: 0.0,
        x: Distribution::Cycle(vec![base, base, base + 1.0]),
        weight: None,
        bias: None,
        ..Case::new(Operation::Layer, &[300_000])
    };
    let y = check(&mut Exact, &case).unwrap().y;
    assert!(
        (y.get(0, 0) + 0.5f64.sqrt()).abs() < 1e-15 && (y.get(0, 2) - 2f64.sqrt()).abs() < 1e-15
    );
}

#[test]
fn the_judge_accepts_exact_results_and_refuses_each_wrong_one() {
    for seed in 0..2000 {
        let case = random_case(seed, 60);
        let inputs = Inputs::of(&case).unwrap();
        let outputs = run(&mut Exact, &case, &inputs).unwrap();
        assert_eq!(judge(&case, &inputs, &outputs), Ok(()), "{case:?}");
        evaluate(&case, &inputs, &outputs, |quantity, place, Expected { value, bound, .. }| {
            let Some(dtype) = outputs.get(quantity).map(Tensor::dtype) else { return };
            if place == [0, 0] && outputs.get(quantity).unwrap().get(0, 0).is_finite() {
                let error =
                    1.1 * bound + 2.0 * unit_in_last_place(dtype, value.abs() + 2.0 * bound);
                let mut wrong = outputs.clone();
                wrong.get_mut(quantity).unwrap().set(0, 0, value - error.copysign(value));
                assert!(judge(&case, &inputs, &wrong).is_err(), "{quantity:?}: {case:?}");
            }
        });
    }
}

#[test]
fn the_judge_sees_a_write_between_rows() {
    let placements =
        Placements { y: Placement { start: 1, gap: Some(1) }, ..Placements::default() };
    let case = Case { placements, ..Case::new(Operation::Layer, &[2, 3]) };
    let inputs = Inputs::of(&case).unwrap();
    let mut outputs = run(&mut Exact, &case, &inputs).unwrap();
    outputs.y.set(0, 3, 0.0);
    let failure = judge(&case, &inputs, &outputs).unwrap_err();
    assert_eq!(failure.to_string(), "Y was written outside its rows");
}

#[test]
fn either_slope_is_right_at_a_kink_if_both_passes_agree() {
    let case = Case {
        activation: Activation::Relu,
        gradients: Gradients { dx: true, ..Gradients::NONE },
        x: Distribution::all(1e-7),
        dy: Distribution::all(1.0),
        weight: Some(Distribution::all(1.0)),
        bias: Some(Distribution::all(0.0)),
        ..Case::new(Operation::Folded, &[1, 1])
    };
    let inputs = Inputs::of(&case).unwrap();
    let mut outputs = Outputs::blank(&case, &inputs).unwrap();
    for (y, dx, right) in
        [(1e-7, 1.0, true), (0.0, 0.0, true), (1e-7, 0.0, false), (0.0, 1.0, false)]
    {
        outputs.y.set(0, 0, y);
        outputs.get_mut(Quantity::Dx).unwrap().set(0, 0, dx);
        assert_eq!(judge(&case, &inputs, &outputs).is_ok(), right, "y {y}, dx {dx}");
    }
}
