//! Conformance checks that take more than one call, or a bad one, on the CPU interface.

use normkit::{
    Engine, Estimator, Forward, Layout, Moments, Momentum, Norm, WeightLayout, fold_into_weights,
};

use crate::Failure;

/// A check that runs its own calls.
pub type Scenario = fn(&mut Engine) -> Result<(), Failure>;

/// Every scenario, with its name.
pub const SCENARIOS: [(&str, Scenario); 3] =
    [("short buffers", short_buffers), ("empty shard", empty_shard), ("fold axis", fold_axis)];

fn expect<T: PartialEq + std::fmt::Debug>(
    what: &str,
    found: T,
    expected: T,
) -> Result<(), Failure> {
    let wrong = || Failure::Wrong(format!("{what} is {found:?}, not {expected:?}"));
    (found == expected).then_some(()).ok_or_else(wrong)
}

fn short_buffers(engine: &mut Engine) -> Result<(), Failure> {
    let (mut y, mut mean, mut variance) = ([9.0f32; 8], [9.0f32], [9.0f32]);
    let call = Forward::new(&[1.0f32; 8], &mut y);
    let call = call.track(&mut mean, &mut variance, Momentum::New(0.1), Estimator::Unbiased);
    let outcome = Norm::batch(&[2, 4, 1, 1], Layout::ChannelsFirst)?.forward(engine, call);
    let message = outcome.err().map(|error| error.to_string());
    expect("the error", message.as_deref(), Some("running_mean: expected 4 values, found 1"))?;
    expect("what was written", (y, mean, variance), ([9.0; 8], [9.0], [9.0]))
}

fn empty_shard(engine: &mut Engine) -> Result<(), Failure> {
    let rows = [[0.0f32, 1.0, 8.0], [4.0, 1.0, 0.0], [0.0, 3.0, 0.0], [4.0, 3.0, 8.0]];
    let whitened = [[-1.0, -1.0, 1.0], [1.0, -1.0, -1.0], [-1.0, 1.0, -1.0], [1.0; 3]];
    let (mut mean, mut variance) = ([0.0f32; 3], [1.0f32; 3]);
    // The second step, with both shards empty, must change nothing.
    for count in [4, 0] {
        let (x, norm) = (rows[..count].as_flattened(), Norm::sparse(count, 3)?.eps(0.0));
        let (mut empty, mut own) = ([Moments::default(); 3], [Moments::default(); 3]);
        Norm::sparse(0, 3)?.statistics(engine, &x[..0], &mut empty)?;
        norm.statistics(engine, x, &mut own)?;
        let merged = [0, 1, 2].map(|channel| empty[channel].merge(own[channel]));

        let mut y = vec![9.0f32; x.len()];
        let call = Forward::new(x, &mut y).measured(&merged);
        let call = call.track(&mut mean, &mut variance, Momentum::New(0.5), Estimator::Biased);
        norm.forward(engine, call)?;
        expect("the output", &y[..], whitened[..count].as_flattened())?;
        expect("the running state", (mean, variance), ([1.0, 1.0, 2.0], [2.5, 1.0, 8.5]))?;
    }
    Ok(())
}

fn fold_axis(_: &mut Engine) -> Result<(), Failure> {
    let scale = [1.0f32, 2.0, 3.0, 4.0];
    for (groups, expected) in [
        (1, scale.repeat(4)),
        (2, vec![1.0, 2.0, 1.0, 2.0, 3.0, 4.0, 3.0, 4.0]),
        (4, scale.to_vec()),
    ] {
        let (mut weight, mut bias) = (vec![1.0f32; 16 / groups], [1.0f32; 4]);
        let (shape, layout) = ([4, 4 / groups, 1, 1], WeightLayout::Transposed { groups });
        fold_into_weights(&scale, &[0.5f32; 4], &mut weight, &shape, layout, &mut bias)?;
        expect("the folded layer", (weight, bias), (expected, [1.5, 2.5, 3.5, 4.5]))?;
    }
    Ok(())
}
