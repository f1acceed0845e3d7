//! The separate stages, merged statistics and costs.

use normkit::{Activation, Cost, DType, Engine, Layout, Moments, Norm, update};
use normkit_testkit::{
    Case, CpuCall, Distribution, Gradients, Inputs, Operation, Outputs, Statistics, judge,
    random_case,
};

use crate::harness::{assert_close, assert_each, engines, random_values, round_cases, seeds};

/// Random cases that the stages can serve.
fn staged_cases() -> impl Iterator<Item = Case> {
    let cases =
        seeds(800).map(|seed| random_case(seed, if seed % 40 == 0 { 400_000 } else { 3000 }));
    let gradients = Gradients { dslopes: false, ..Gradients::ALL };
    let own = move |case| Case {
        statistics: Statistics::Own,
        residual: None,
        in_place: false,
        noise: 0.0,
        gradients,
        ..case
    };
    cases.chain(round_cases(150)).map(own).filter(Case::uses_own_statistics)
}

fn measure(norm: &Norm, engine: &mut Engine, inputs: &Inputs) -> normkit::Result<Vec<Moments>> {
    let mut moments = vec![Moments::new(9.0, 9.0, 9.0); norm.statistic_count()];
    norm.statistics(engine, inputs.x.input(), &mut moments)?;
    Ok(moments)
}

#[test]
fn the_stages_together_make_a_step() {
    assert_each(staged_cases(), |engine, case, inputs| {
        let (norm, mut outputs) = (CpuCall::new(case, inputs)?.norm, Outputs::blank(case, inputs)?);
        let (x, dy) = (inputs.x.input(), inputs.dy.as_ref().unwrap().input());
        let [dx, dweight, dbias] = [&mut outputs.dx, &mut outputs.dweight, &mut outputs.dbias]
            .map(|gradient| gradient.as_mut().unwrap().output());
        let moments = measure(&norm, engine, inputs)?;
        norm.normalize(engine, x, &moments, outputs.y.output())?;
        norm.parameter_gradients(engine, x, dy, &moments, dweight, dbias)?;
        norm.input_gradient(engine, x, dy, &moments, dx)?;
        judge(case, inputs, &outputs)
    });
}

#[test]
fn whitening_leaves_out_the_parameters_and_the_activation() {
    assert_each(staged_cases(), |engine, case, inputs| {
        let (activation, gradients) = (Activation::Identity, Gradients::NONE);
        let bare = Case { activation, gradients, weight: None, bias: None, ..case.clone() };
        let (norm, bare_inputs) = (CpuCall::new(case, inputs)?.norm, Inputs::of(&bare)?);
        let mut outputs = Outputs::blank(&bare, &bare_inputs)?;
        let moments = measure(&norm, engine, inputs)?;
        norm.whiten(engine, inputs.x.input(), &moments, outputs.y.output())?;
        judge(&bare, &bare_inputs, &outputs)
    });
}

#[test]
fn merged_shards_normalise_like_the_whole_at_any_mean() {
    const CHANNELS: usize = 5;
    let case = |mean| Case {
        dtype: DType::F64,
        gradients: Gradients::NONE,
        x: Distribution::Bell { mean, deviation: 1.0 },
        ..Case::new(Operation::Sparse, &[1000, CHANNELS])
    };
    assert_each([0.0, 1e8, -1e15].map(case), |engine, case, inputs| {
        let x: Vec<_> = inputs.x.values().collect();
        let mut whole = [Moments::default(); CHANNELS];
        for rows in [0..0, 700..1000, 0..1, 1..1, 1..700] {
            let (norm, mut shard) = (Norm::sparse(rows.len(), CHANNELS)?, whole);
            norm.statistics(engine, &x[rows.start * CHANNELS..rows.end * CHANNELS], &mut shard)?;
            let sent = shard.map(Moments::to_array).map(Moments::from_array);
            whole = std::array::from_fn(|channel| whole[channel].merge(sent[channel]));
        }
        let mut outputs = Outputs::blank(case, inputs)?;
        CpuCall::new(case, inputs)?.norm.normalize(engine, &x, &whole, outputs.y.output())?;
        judge(case, inputs, &outputs)
    });
}

#[test]
fn statistics_are_ordered_by_sample_and_then_by_group() {
    let x = [1.0f32, 2.0, 5.0, 8.0, 0.0, 0.0, 2.0, 4.0];
    let contiguous = [[1.5, 0.5], [6.5, 4.5], [0.0, 0.0], [3.0, 2.0]];
    let strided = [[3.0, 8.0], [5.0, 18.0], [1.0, 2.0], [2.0, 8.0]];
    for mut engine in engines() {
        for (is_strided, expected) in [(false, contiguous), (true, strided)] {
            let norm = Norm::group(&[2, 4], Layout::ChannelsFirst, 2).unwrap();
            let mut moments = [Moments::default(); 4];
            norm.strided_groups(is_strided).statistics(&mut engine, &x, &mut moments).unwrap();
            assert_eq!(moments.map(|each| each.count()), [2.0; 4]);
            let found = moments.map(|each| [each.mean(), each.square_sum()]);
            assert_close(found.as_flattened(), expected.as_flattened(), 1e-6);
        }
    }
}

#[test]
fn the_update_adds_the_scaled_gradient() {
    let (mut weight, gradient) = (random_values(1, 37), random_values(2, 37));
    let expected: Vec<_> =
        weight.iter().zip(&gradient).map(|(old, step)| old - step / 8.0).collect();
    update(&mut weight, &gradient, -0.125).unwrap();
    assert_eq!(weight, expected);
}

#[test]
fn costs_count_elements_statistics_and_parameters() {
    let (shape, layout, elements) = (&[2, 6, 5, 7], Layout::ChannelsFirst, 420);
    for (norm, statistics, parameters) in [
        (Norm::batch(shape, layout), 6, 6),
        (Norm::group(shape, layout, 2), 4, 6),
        (Norm::instance(shape, layout), 12, 6),
        (Norm::layer(shape, 1), 60, 7),
        (Norm::rms(shape, 2), 12, 35),
    ] {
        let norm = norm.unwrap();
        let cost = |flops, tensors: u64| Cost { flops, bytes: tensors * elements * 2 };
        let (plain, with_residual) = (norm.costs(DType::F16, false), norm.costs(DType::F16, true));
        assert_eq!(plain.forward, cost(6 * elements + 5 * statistics, 2));
        assert_eq!(plain.forward_given, cost(2 * elements, 2));
        assert_eq!(plain.backward, cost(8 * elements + 2 * statistics, 3));
        assert_eq!(plain.weight_update, cost(3 * elements + 4 * parameters, 2));
        assert_eq!(with_residual.forward, cost(plain.forward.flops, 3));
        assert_eq!(with_residual.backward, cost(plain.backward.flops, 4));
    }
}
