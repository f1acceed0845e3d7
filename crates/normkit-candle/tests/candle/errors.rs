//! Bad calls.

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Result, Storage, Tensor};
use normkit_candle::*;

use crate::harness::*;

fn ones(shape: &[usize]) -> Tensor {
    Tensor::ones(shape, DType::F32, CPU).unwrap()
}

/// What goes wrong in a list of bad calls, written against either crate.
macro_rules! refusals {
    ($nn:ident) => {{
        use $nn::{BatchNorm, GroupNorm, LayerNorm, RmsNorm, batch_norm, group_norm};
        let (vb, v) = (|| builder(&VarMap::new(), DType::F32), || ones(&[4]));
        let (batch, group) = (batch_norm(4, 1e-5, vb())?, group_norm(2, 4, 1e-5, vb())?);
        let (layer, rms) = (LayerNorm::new(v(), v(), 1e-5), RmsNorm::new(v(), 1e-5));
        let mut refused = vec![
            batch_norm(4, -1.0, vb()).is_err(),
            group_norm(3, 4, 1e-5, vb()).is_err(),
            GroupNorm::new(v(), v(), 4, 0, 1e-5).is_err(),
            BatchNorm::new(4, v(), v(), v(), v(), -1.0).is_err(),
            BatchNorm::new(4, v(), v(), ones(&[3]), v(), 1e-5).is_err(),
            BatchNorm::new_no_bias(4, ones(&[1, 4]), v(), 1e-5).is_err(),
            BatchNorm::new_with_momentum(4, v(), v(), v(), v(), 1e-5, 1.5).is_err(),
            BatchNorm::new_no_bias_with_momentum(4, v(), v(), 1e-5, f64::NAN).is_err(),
            batch.forward_train(&v()).is_err(),
            batch.forward_t(&v(), false).is_err(),
            group.forward(&ones(&[2, 4])).is_err(),
            GroupNorm::new(ones(&[2]), v(), 4, 2, 1e-5)?.forward(&ones(&[2, 4, 3])).is_err(),
            LayerNorm::new(v(), ones(&[1]), 1e-5).forward(&v()).is_err(),
            LayerNorm::new_no_bias(ones(&[3]), 1e-5).forward(&v()).is_err(),
            RmsNorm::new(ones(&[1, 4]), 1e-5).forward(&v()).is_err(),
            $nn::ops::rms_norm(&v(), &ones(&[1]), 1e-5).is_err(),
        ];
        let cube = ones(&[2, 4, 4]);
        for x in
            [ones(&[]), ones(&[2, 5, 3]), cube.to_dtype(DType::F64)?, cube.to_dtype(DType::U8)?]
        {
            for module in [&batch as &dyn ModuleT, &group, &layer, &rms] {
                // candle-nn panics on the square root of an integer.
                let refuses = |train| {
                    let call =
                        std::panic::AssertUnwindSafe(|| module.forward_t(&x, train).is_err());
                    std::panic::catch_unwind(call).unwrap_or(stringify!($nn) == "candle_nn")
                };
                refused.extend([true, false].map(refuses));
            }
        }
        refused
    }};
}

#[test]
fn what_candle_nn_refuses_is_refused() -> Result<()> {
    for refused in [refusals!(candle_nn), refusals!(normkit_candle)] {
        assert_eq!(refused.iter().position(|refused| !refused), None);
    }
    Ok(())
}

#[track_caller]
fn assert_names<T>(argument: &str, outcome: Result<T>) {
    let message = outcome.err().expect("an error").to_string();
    assert!(message.starts_with(&format!("{argument}: expected")), "{message}");
}

#[test]
fn a_bad_call_names_its_argument_and_changes_nothing() -> Result<()> {
    let vb = || builder(&VarMap::new(), DType::F32);
    let (x, none) = (random(1, &[2, 4, 3], DType::F32)?, Extras::new());
    let batch = batch_norm(4, 1e-5, vb())?;
    let train = |extras| batch.forward_with(&x, extras, true);
    let (short, wide) = (ones(&[2, 4, 1]), x.to_dtype(DType::F64)?);
    assert_names("residual", train(none.residual(&short)));
    assert_names("residual", train(none.residual(&wide)));
    assert_names("mask", train(none.mask(&x)));
    assert_names("offsets", train(none.offsets(&[0, 2])));
    let with = |fusion: Fusion| batch.clone().with_activation(fusion).forward_train(&x);
    assert_names("activation", with(Activation::LeakyRelu(f64::NAN).into()));
    assert_names("slopes", with(PReLU::new(ones(&[3]), false).into()));
    assert_eq!([batch.running_mean(), batch.running_var()].map(values), [[0.0; 4], [1.0; 4]]);

    let config = BatchNormConfig { momentum: 2.0, ..Default::default() };
    assert_names("momentum", batch_norm(4, config, vb())?.forward_train(&x));
    assert_names("eps", rms_norm(3, -1.0, vb())?.forward(&x));
    assert_names("mask", rms_norm(3, 1e-5, vb())?.forward_with(&x, none.mask(&short)));
    let packed =
        |offsets| group_norm(2, 4, 1e-5, vb())?.forward_with(&ones(&[3, 4]), none.offsets(offsets));
    assert_names("offsets", packed(&[0, 2, 1, 3]));
    assert_names("offsets", packed(&[]));
    assert_names("x", sparse_batch_norm(4, 1e-5, vb())?.forward_t(&x, true));
    Ok(())
}

#[test]
fn bad_settings_make_no_variable() {
    let variables = VarMap::new();
    let vb = || builder(&variables, DType::F32);
    let (sparse, data) = (SparseBatchNormConfig::default(), DataNormConfig::default());
    assert_names("eps", instance_norm(4, f64::NAN, vb()));
    assert_names("groups", group_norm(3, 4, 1e-5, vb()));
    assert_names(
        "leakiness",
        sparse_batch_norm(4, SparseBatchNormConfig { leakiness: 2.0, ..sparse }, vb()),
    );
    assert_names(
        "noise",
        sparse_batch_norm(4, SparseBatchNormConfig { noise: -1.0, ..sparse }, vb()),
    );
    assert_names("eps", data_norm(4, 0.1, vb()));
    assert_names("decay", data_norm(4, DataNormConfig { decay: 1.5, ..data }, vb()));
    assert_names("slot_dim", data_norm(4, DataNormConfig { slot_dim: Some(3), ..data }, vb()));
    assert!(variables.all_vars().is_empty());
}

#[test]
fn a_layout_that_leaves_its_storage_is_refused_on_the_engine() -> Result<()> {
    let short = |shape: &[usize], is_variable| {
        let storage = Storage::Cpu(CpuStorage::F32(vec![1.0; 3]));
        Tensor::from_storage(storage, shape, BackpropOp::none(), is_variable)
    };
    let v = || ones(&[4]);
    assert_names("x", LayerNorm::new(v(), v(), 1e-5).forward(&short(&[2, 4], false)));
    let layer = BatchNorm::new(4, short(&[4], true), v(), v(), v(), 1e-5)?;
    assert_names("running_mean", layer.forward_train(&ones(&[2, 4])));
    Ok(())
}

#[test]
fn an_odd_axis_for_swiglu_changes_no_statistics() -> Result<()> {
    let layer = batch_norm(4, 1e-5, builder(&VarMap::new(), DType::F32))?;
    let layer = layer.with_activation(Activation::Swiglu);
    assert_names("x", layer.forward_train(&ones(&[2, 4, 3])));
    assert_eq!(layer.running_mean().to_vec1::<f32>()?, [0.0; 4]);
    Ok(())
}
