//! A bad call gives an error that names the argument and its values, and changes nothing.

use std::fmt::Debug;

use normkit::Layout::{ChannelsFirst, ChannelsLast};
use normkit::{
    Activation, Backward, DType, Engine, Error, Estimator, Folding, Forward, Input, Moments,
    Momentum, Norm, Output, Result, Saved, SimdLevel, Summary, WeightLayout, f16,
    fold_into_weights, update,
};

const X: [f32; 12] = [1.0, 2.0, 3.0, 4.0, 0.0, 5.0, 7.0, 1.0, 9.0, 3.0, 3.0, 8.0];

#[track_caller]
fn assert_names<T: Debug>(outcome: Result<T>, argument: &str, values: &[&str]) {
    let error = outcome.unwrap_err();
    assert!(
        matches!(error, Error::Invalid { argument: named, .. } if named == argument),
        "{error}"
    );
    assert!(
        values.iter().all(|value| error.to_string().contains(value)),
        "{error} lacks {values:?}"
    );
}

/// Everything that a call on a 3 x 4 matrix can write.
#[derive(Clone, Debug, Default)]
struct State {
    tensor: [f32; 12],
    mean: [f32; 4],
    variance: [f32; 4],
    moments: [Moments; 4],
    increment: Summary,
    saved: Saved,
}

impl State {
    fn training<'a>(&'a mut self, x: impl Into<Input<'a>>, momentum: Momentum) -> Forward<'a> {
        let call = Forward::new(x, &mut self.tensor).save(&mut self.saved);
        call.track(&mut self.mean, &mut self.variance, momentum, Estimator::Unbiased)
    }

    fn step(&mut self) -> Forward<'_> {
        self.training(&X, Momentum::New(0.1))
    }

    fn plain(&mut self) -> Forward<'_> {
        Forward::new(&X, &mut self.tensor).save(&mut self.saved)
    }

    fn gradients<'a>(&'a mut self, dy: impl Into<Input<'a>>) -> Backward<'a> {
        let call = Backward::new(&X, dy, &self.saved).dx(&mut self.tensor);
        call.dweight(&mut self.mean).dbias(&mut self.variance)
    }
}

fn batch<'a>() -> Norm<'a> {
    Norm::sparse(3, 4).unwrap()
}

fn data<'a>() -> Norm<'a> {
    Norm::data(&[3, 4], ChannelsLast).unwrap()
}

/// Makes the bad call after a good one, and checks that the engine still gives the good result.
#[track_caller]
fn refused(
    argument: &str,
    values: &[&str],
    call: impl FnOnce(&mut Engine, &mut State) -> Result<()>,
) {
    let (mut engine, mut state) = (Engine::new(), State::default());
    batch().forward(&mut engine, state.step()).unwrap();
    let good = std::mem::replace(&mut state.tensor, [77.0; 12]);
    let before = format!("{state:?}");
    assert_names(call(&mut engine, &mut state), argument, values);
    assert_eq!(format!("{state:?}"), before);
    batch().forward(&mut engine, state.step()).unwrap();
    assert_eq!(state.tensor, good);
}

#[test]
fn shapes() {
    assert_names(Norm::batch(&[5], ChannelsFirst), "shape", &["2", "[5]"]);
    assert_names(Norm::instance(&[], ChannelsLast), "shape", &["2", "[]"]);
    assert_names(Norm::data(&[1; 6], ChannelsLast), "shape", &["2 to 5", "[1, 1, 1, 1, 1, 1]"]);
    assert_names(Norm::layer(&[], 1), "shape", &["[]"]);
    assert_names(Norm::layer(&[2, 3], 0), "normalized_axes", &["1 to 2", "0"]);
    assert_names(Norm::rms(&[2, 3], 3), "normalized_axes", &["1 to 2", "3"]);
    for shape in [[1 << 32, 1 << 32, 1], [usize::MAX, 2, 1], [0, usize::MAX, 3]] {
        let printed = format!("{shape:?}");
        assert_names(Norm::batch(&shape, ChannelsFirst), "shape", &[&printed]);
        assert_names(Norm::group(&shape, ChannelsLast, 1), "shape", &[&printed]);
        assert_names(Norm::layer(&shape, 1), "shape", &[&printed]);
    }
    assert_names(Norm::folded(&[3, 4], ChannelsLast, &X[..3], &X[..4]), "scale", &["4", "3"]);
    assert_names(Norm::folded(&[3, 4], ChannelsLast, &X[..4], &X[..5]), "offset", &["4", "5"]);
}

#[test]
fn groups_and_slots_that_do_not_divide() {
    for count in [0, 3, 8] {
        let found = format!("found {count}");
        assert_names(Norm::group(&[3, 4], ChannelsFirst, count), "groups", &["4", &found]);
        assert_names(data().slots(count), "slot_dim", &["4", &found]);
    }
    assert_names(
        Norm::data(&[3, 4, 2], ChannelsFirst).unwrap().slots(2),
        "slot_dim",
        &["[3, 4, 2]"],
    );
    assert_names(batch().slots(2), "slot_dim", &["Batch"]);
}

#[test]
fn masks_and_offsets() {
    let padded = || Norm::instance(&[2, 3, 5], ChannelsFirst).unwrap();
    for shape in [&[2, 3, 5][..], &[2, 1, 4], &[2, 5], &[3, 1, 1]] {
        let values = vec![true; shape.iter().product()];
        assert_names(padded().mask(&values, shape), "mask", &["[2, 1, 5]", &format!("{shape:?}")]);
    }
    assert_names(padded().mask(&[true; 9], &[2, 1, 5]), "mask", &["10", "9"]);
    assert_names(Norm::layer(&[2, 3], 1).unwrap().mask(&[true; 2], &[2, 1]), "mask", &["Layer"]);

    let packed = || Norm::instance(&[9, 2], ChannelsLast).unwrap();
    assert_names(packed().offsets(&[]), "offsets", &["none"]);
    assert_names(packed().offsets(&[2, 9]), "offsets", &["0", "2"]);
    assert_names(packed().offsets(&[0, 7, 5, 9]), "offsets", &["7", "5"]);
    assert_names(packed().offsets(&[0, 4, 8]), "offsets", &["9", "8"]);
    assert_names(packed().offsets(&[0, 10]), "offsets", &["9", "10"]);
    assert_names(padded().offsets(&[0, 2]), "offsets", &["[2, 3, 5]"]);
    assert_names(batch().offsets(&[0, 3]), "offsets", &["Batch"]);
}

#[test]
fn settings_and_parameters() {
    let (infinite, negative) =
        (Activation::LeakyRelu(f64::INFINITY), Activation::ClampedRelu(-1.0));
    for (norm, argument, values) in [
        (batch().eps(-1e-3), "eps", &["-0.001"][..]),
        (batch().eps(f64::NAN), "eps", &["NaN"]),
        (batch().eps(f64::INFINITY), "eps", &["inf"]),
        (batch().weight(&X[..3]), "weight", &["4", "3"]),
        (batch().weight(Input::from(&X[..4]).row_stride(7)), "weight", &["7"]),
        (batch().bias(&X[..5]), "bias", &["4", "5"]),
        (batch().prelu(&X[..2]), "slopes", &["1 or 4", "2"]),
        (batch().activation(Activation::Prelu), "slopes", &["1 or 4", "0"]),
        (batch().activation(infinite), "activation", &["inf"]),
        (batch().activation(negative), "activation", &["-1"]),
        (batch().noise(-0.5, 0), "noise", &["-0.5"]),
        (batch().noise(f64::NAN, 0), "noise", &["NaN"]),
    ] {
        refused(argument, values, |engine, state| norm.forward(engine, state.step()));
        refused(argument, values, |engine, state| norm.statistics(engine, &X, &mut state.moments));
    }
    for value in [-0.1, 1.5, f64::NAN] {
        for momentum in [Momentum::New(value), Momentum::Old(value)] {
            refused("momentum", &["0 to 1", &value.to_string()], |engine, state| {
                batch().forward(engine, state.training(&X, momentum))
            });
        }
        assert_names(Activation::from_leakiness(value), "leakiness", &[&value.to_string()]);
    }
}

#[test]
fn names_and_instruction_sets() {
    assert_names("rellu".parse::<Activation>(), "activation", &["relu6", "rellu"]);
    assert_names("i8".parse::<DType>(), "dtype", &["bf16", "i8"]);
    assert_names("mmx".parse::<SimdLevel>(), "level", &["avx2", "mmx"]);
    let foreign = if cfg!(target_arch = "aarch64") { SimdLevel::Avx2 } else { SimdLevel::Neon };
    assert_eq!(
        Engine::new().with_level(foreign).unwrap_err(),
        Error::Unsupported(foreign.to_string())
    );
}

#[test]
fn tensors() {
    let (long, halves) = ([0.0f32; 13], [f16::ONE; 12]);
    for (tensor, values) in [
        (Input::from(&X[..11]), ["12", "11"]),
        (Input::from(&long), ["12", "13"]),
        (Input::from(&X).row_stride(3), ["4", "3"]),
        (Input::from(&long).row_stride(5), ["14", "13"]),
        (Input::from(&X).row_stride(usize::MAX), [&usize::MAX.to_string(), "12"]),
    ] {
        let momentum = Momentum::New(0.1);
        refused("x", &values, |engine, state| {
            batch().forward(engine, state.training(tensor, momentum))
        });
        refused("x", &values, |engine, state| {
            batch().statistics(engine, tensor, &mut state.moments)
        });
        refused("residual", &values, |engine, state| {
            batch().forward(engine, state.step().residual(tensor))
        });
        refused("dy", &values, |engine, state| batch().backward(engine, state.gradients(tensor)));
    }
    let types = ["f32", "f16"];
    refused("y", &types, |engine, state| {
        batch().forward(engine, Forward::new(&halves, &mut state.tensor))
    });
    refused("residual", &types, |engine, state| {
        batch().forward(engine, state.step().residual(&halves))
    });
    refused("dy", &types, |engine, state| batch().backward(engine, state.gradients(&halves)));
    refused("y", &["12", "8"], |engine, state| {
        batch().forward(engine, Forward::new(&X, &mut state.tensor[..8]))
    });
    refused("y", &["4", "0"], |engine, state| {
        batch().forward(engine, Forward::new(&X, Output::from(&mut state.tensor).row_stride(0)))
    });
}

#[test]
fn statistics() {
    let (four, three, layer) = (&X[..4], &X[..3], Norm::layer(&[3, 4], 1).unwrap());
    refused("running_mean", &["4", "3"], |engine, state| {
        batch().forward(engine, state.plain().given(three, four))
    });
    refused("running_var", &["4", "3"], |engine, state| {
        batch().forward(engine, state.plain().given(four, three))
    });
    refused("running_mean", &["both"], |engine, state| {
        batch().forward(engine, state.step().given(four, four))
    });
    refused("running_mean", &["Layer"], |engine, state| layer.forward(engine, state.step()));
    refused("running_var", &["4", "1"], |engine, State { tensor, mean, variance, .. }| {
        let call = Forward::new(&X, tensor);
        batch().forward(
            engine,
            call.track(mean, &mut variance[..1], Momentum::New(0.1), Estimator::Biased),
        )
    });
    refused("moments", &["4", "2"], |engine, state| {
        batch().statistics(engine, &X, &mut state.moments[..2])
    });
    refused("moments", &["4", "2"], |engine, state| {
        batch().normalize(engine, &X, &state.moments[..2], &mut state.tensor)
    });
    refused("moments", &["12", "24"], |engine, state| {
        batch().input_gradient(engine, &X, &X, &[Moments::new(6.0, 0.0, 1.0); 4], &mut state.tensor)
    });
}

#[test]
fn backward_passes() {
    refused("saved", &["empty"], |engine, state| {
        batch().backward(engine, Backward::new(&X, &X, &Saved::new()).dx(&mut state.tensor))
    });
    refused("saved", &["4", "6"], |engine, state| {
        Norm::sparse(2, 6)?.backward(engine, state.gradients(&X))
    });
    refused("saved", &["Relu", "Identity"], |engine, state| {
        batch().activation(Activation::Relu).backward(engine, state.gradients(&X))
    });
    refused("residual", &["none"], |engine, state| {
        batch().backward(engine, state.gradients(&X).residual(&X))
    });
    refused("residual", &["Silu"], |engine, state| {
        let (norm, mut saved) = (batch().activation(Activation::Silu), Saved::new());
        norm.forward(engine, Forward::new(&X, &mut [0.0f32; 12]).residual(&X).save(&mut saved))?;
        norm.backward(engine, Backward::new(&X, &X, &saved).dx(&mut state.tensor))
    });
    let short = &mut [5.0f32; 3];
    refused("dx", &["12", "3"], |engine, state| {
        batch().backward(engine, state.gradients(&X).dx(&mut *short))
    });
    refused("dresidual", &["12", "3"], |engine, state| {
        batch().backward(engine, state.gradients(&X).dresidual(&mut *short))
    });
    refused("dweight", &["4", "3"], |engine, state| {
        batch().backward(engine, state.gradients(&X).dweight(&mut *short))
    });
    refused("dbias", &["4", "3"], |engine, state| {
        batch().backward(engine, state.gradients(&X).dbias(&mut *short))
    });
    refused("dslopes", &["Identity"], |engine, state| {
        batch().backward(engine, state.gradients(&X).dslopes(&mut *short))
    });
    assert_eq!(*short, [5.0; 3]);
}

#[test]
fn summaries() {
    let run = |norm: Norm, summary: &Summary, engine: &mut Engine, state: &mut State| {
        let call = Forward::new(&X, &mut state.tensor).save(&mut state.saved);
        norm.forward(engine, call.summary(summary).increment(&mut state.increment))
    };
    for value in [0.0, -2.0, f64::NAN] {
        let (mut size, mut squares) = (Summary::new(4), Summary::new(4));
        (size.batch_size[3], squares.batch_square_sum[3]) = (value, value);
        let values = [&value.to_string(), "column 3"];
        refused("batch_size", &values, |engine, state| run(data(), &size, engine, state));
        refused("batch_square_sum", &values, |engine, state| run(data(), &squares, engine, state));
    }
    let mut summary = Summary::new(4);
    refused("batch_size", &["4", "5"], |engine, state| {
        run(data(), &Summary::new(5), engine, state)
    });
    refused("eps", &["0.001", "0.01"], |engine, state| {
        run(data().eps(0.01), &summary, engine, state)
    });
    refused("increment", &["Batch"], |engine, state| run(batch(), &summary, engine, state));
    refused("summary", &["none"], |engine, state| data().forward(engine, state.plain()));
    assert_names(summary.absorb(&Summary::new(4), 1.5), "decay", &["1.5"]);
    assert_names(summary.absorb(&Summary::new(3), 0.5), "batch_size", &["4", "3"]);
    assert_names(summary.add(&Summary::new(3)), "batch_size", &["4", "3"]);
    assert_eq!(summary, Summary::new(4));
}

#[test]
fn folding_and_updates() {
    let (four, three) = (&X[..4], &X[..3]);
    for (folding, argument, values) in [
        (Folding::new(four, four, -1.0), "eps", &["-1"][..]),
        (Folding::new(four, three, 0.0), "running_var", &["4", "3"]),
        (Folding::new(four, four, 0.0).weight(three), "weight", &["4", "3"]),
        (Folding::new(three, three, 0.0), "scale", &["3", "4"]),
    ] {
        refused(argument, values, |_, state| folding.write(&mut state.mean, &mut state.variance));
    }
    for (shape, layout, argument, values) in [
        (&[12][..], WeightLayout::OutputFirst, "shape", ["2", "[12]"]),
        (&[4, 4], WeightLayout::OutputFirst, "weight", ["16", "12"]),
        (&[4, 3], WeightLayout::OutputLast, "scale", ["3", "4"]),
        (&[3, 2, 2], WeightLayout::Transposed { groups: 2 }, "groups", ["3", "2"]),
        (&[3, 4], WeightLayout::Transposed { groups: 0 }, "groups", ["3", "0"]),
    ] {
        refused(argument, &values, |_, state| {
            fold_into_weights(four, four, &mut state.tensor, shape, layout, &mut state.mean)
        });
    }
    refused("gradient", &["4", "3"], |_, state| update(&mut state.mean, three, 0.1));
    refused("scale", &["NaN"], |_, state| update(&mut state.mean, four, f64::NAN));
}

#[test]
fn statistics_too_many_to_hold_are_an_error() {
    let norm = Norm::instance(&[1 << 29, 1 << 29, 0], ChannelsFirst).unwrap();
    let mut saved = Saved::new();
    let mut empty = [0.0f32; 0];
    let outcome = norm.forward(&mut Engine::new(), Forward::in_place(&mut empty).save(&mut saved));
    assert!(matches!(outcome, Err(Error::OutOfMemory { .. })), "{outcome:?}");
}
