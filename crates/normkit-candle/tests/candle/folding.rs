//! Folding a BatchNorm into candle-nn's layers.

use candle_core::{DType, Result};
use normkit_candle::*;

use crate::harness::*;

fn assert_folds<L: Foldable + Module>(
    shape: &[usize],
    make: impl Fn(VarBuilder) -> Result<L>,
) -> Result<()> {
    for (affine, remove_mean) in [(true, true), (false, true), (true, false)] {
        let (variables, x) = (VarMap::new(), random(1, shape, DType::F32)?);
        let vb = builder(&variables, DType::F32);
        let config = BatchNormConfig { affine, remove_mean, ..Default::default() };
        let (layer, norm) = (make(vb.pp("layer"))?, batch_norm(8, config, vb.pp("norm"))?);
        randomize(&variables)?;
        let folded = norm.fold_into(&layer)?;
        assert_close(&x.apply(&folded)?, &x.apply(&layer)?.apply_t(&norm, false)?);
    }
    Ok(())
}

#[test]
fn every_layer_gives_the_same_output() -> Result<()> {
    assert_folds(&[3, 4], |vb| linear(4, 8, vb))?;
    assert_folds(&[3, 4], |vb| linear_no_bias(4, 8, vb))?;
    assert_folds(&[2, 8, 3, 3], |vb| conv_transpose2d(8, 8, 2, Default::default(), vb))?;
    for groups in [1, 2, 4] {
        let config = Conv1dConfig { groups, padding: 1, ..Default::default() };
        assert_folds(&[2, 4, 5], |vb| conv1d(4, 8, 3, config, vb))?;
        let config = Conv2dConfig { groups, stride: 2, ..Default::default() };
        assert_folds(&[2, 4, 5, 5], |vb| conv2d_no_bias(4, 8, 3, config, vb))?;
        let config = ConvTranspose1dConfig { groups, ..Default::default() };
        assert_folds(&[2, 4, 5], |vb| conv_transpose1d(4, 8, 3, config, vb))?;
    }
    Ok(())
}

#[test]
fn candles_absorb_bn_takes_the_layer() -> Result<()> {
    let variables = VarMap::new();
    let vb = builder(&variables, DType::F32);
    let conv = conv2d(2, 3, 1, Default::default(), vb.pp("conv"))?;
    let norm = batch_norm(3, 1e-5, vb.pp("norm"))?;
    randomize(&variables)?;
    assert_close(conv.absorb_bn(&norm)?.bias().unwrap(), norm.fold_into(&conv)?.bias().unwrap());
    Ok(())
}

#[test]
fn an_activation_or_another_size_is_refused() -> Result<()> {
    let vb = VarBuilder::zeros(DType::F32, CPU);
    let norm = batch_norm(3, 1e-5, vb.clone())?;
    assert!(norm.fold_into(&linear(3, 4, vb.clone())?).is_err());
    assert!(norm.with_activation(Activation::Relu).fold_into(&linear(4, 3, vb)?).is_err());
    Ok(())
}
