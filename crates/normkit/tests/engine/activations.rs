//! Each activation on its own: with a scale of 1 and an offset of 0, its input is exact.

use normkit::{Activation, DType};
use normkit_testkit::reference::{activate, kinks};
use normkit_testkit::{
    ACTIVATIONS, Case, Distribution, Failure, Gradients, Operation, run, tolerance,
    unit_in_last_place,
};

use crate::harness::{assert_correct, assert_each};

/// The folded form as a bare activation, down a column, along a row and along a plane.
fn bare(points: impl Fn(Activation) -> Vec<f64>) -> Vec<Case> {
    let mut cases = Vec::new();
    for (activation, dtype) in ACTIVATIONS.into_iter().flat_map(|at| DType::ALL.map(|of| (at, of)))
    {
        let points = points(activation);
        for shape in [[points.len(), 1, 1], [1, points.len(), 1], [1, 1, points.len()]] {
            cases.push(Case {
                activation,
                dtype,
                shared_slope: true,
                gradients: Gradients { dx: true, ..Gradients::NONE },
                x: Distribution::Cycle(points.clone()),
                dy: Distribution::all(1.0),
                weight: Some(Distribution::all(1.0)),
                bias: Some(Distribution::all(0.0)),
                ..Case::new(Operation::Folded, &shape)
            });
        }
    }
    cases
}

/// Stricter than the general bound, which grows with the input and leaves kinks open.
fn assert_values_and_slopes(cases: Vec<Case>) {
    assert_each(cases, |engine, case, inputs| {
        let (outputs, dtype) = (run(engine, case, inputs)?, case.dtype);
        let learned_slope = inputs.slopes.as_ref().map_or(0.0, |slopes| slopes.get(0, 0));
        let results = outputs.y.values().zip(outputs.dx.as_ref().unwrap().values());
        for (z, (y, dx)) in inputs.x.values().zip(results) {
            let is_right = |found: f64, exact: f64| {
                let bound =
                    tolerance(dtype) * exact.abs().max(1.0) + unit_in_last_place(dtype, exact);
                found == normkit_testkit::Tensor::round(dtype, exact)
                    || (exact.is_finite() && (found - exact).abs() <= bound)
                    || (found.is_nan() && z.abs() > 1e15)
            };
            let exact = activate(case.activation, learned_slope, z);
            let right = match z.is_nan() {
                true => y.is_nan(),
                false => is_right(y, exact.value) && is_right(dx, exact.slope),
            };
            if !right {
                return Err(Failure::Wrong(format!("at {z:e}: {y:e} and {dx:e}, not {exact:?}")));
            }
        }
        Ok(())
    });
}

fn sweep(_: Activation) -> Vec<f64> {
    let dense = (-3000..3000).map(|step| (f64::from(step) + 0.37) / 211.0);
    let wide = (-300..150).map(|step| 1.1f64.powi(step)).flat_map(|z| [z, -z]);
    dense.chain(wide).collect()
}

#[test]
fn a_dense_sweep() {
    assert_values_and_slopes(bare(sweep));
    assert_correct(bare(sweep));
}

#[test]
fn slopes_at_kinks_are_pytorchs() {
    assert_values_and_slopes(bare(|activation| kinks(activation).chain([0.0, -0.0]).collect()));
}

#[test]
fn both_passes_take_the_same_side_of_a_kink() {
    let offsets = || (0..60).map(|power| 0.5f64.powi(power)).flat_map(|offset| [offset, -offset]);
    let around = |activation| {
        let centres = kinks(activation).chain([0.0]);
        centres.flat_map(|kink| offsets().map(move |offset| kink + offset)).collect()
    };
    assert_correct(bare(around));
    let (residual, gradients) = (Some(Distribution::all(0.0)), Gradients::ALL);
    let with_residual = |case| Case { residual: residual.clone(), gradients, ..case };
    assert_correct(bare(around).into_iter().map(with_residual));
}

#[test]
fn huge_values_infinities_and_nan() {
    let sizes = [1e-42, 87.0, 89.0, 104.0, 709.0, 711.0, 746.0, 6e4, 1e10, 9e14, 1e20, 2e38, 1e300];
    let special = sizes.into_iter().chain([f64::INFINITY, f64::NAN]).flat_map(|z| [z, -z, 0.25]);
    assert_values_and_slopes(bare(|_| special.clone().collect()));
}

#[test]
fn a_nan_residual_gives_nan() {
    let residual = Some(Distribution::Cycle(vec![0.5, f64::NAN, -0.5]));
    let poisoned = |case| Case { residual: residual.clone(), gradients: Gradients::NONE, ..case };
    assert_correct(bare(|_| vec![0.1; 50]).into_iter().map(poisoned));
}
