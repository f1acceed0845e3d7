//! What candle-nn does not have.

use candle_core::{DType, Result, Tensor, Var};
use normkit_candle::*;

use crate::harness::*;

#[test]
fn candles_activations_mean_the_same_when_fused() -> Result<()> {
    use Activation::*;
    let variables = VarMap::new();
    let plain = batch_norm(4, 1e-5, builder(&variables, DType::F32))?;
    randomize(&variables)?;
    let (x, weight) = (variable(1, &[3, 4, 6], DType::F32)?, plain.weight_and_bias().unwrap().0);
    let residual = (&x * 9.0)?;
    let z = (plain.forward_train(&x)? + &residual)?;
    let assert_fuses = |fusion: Fusion, expected: Tensor, parameter: &Tensor| {
        let layer = plain.clone().with_activation(fusion);
        let found = layer.forward_with(&x, Extras::new().residual(&residual), true).unwrap();
        assert_same_function(&found, &expected, &[[&x; 2], [parameter; 2]]);
    };
    let smooth = [Gelu, NewGelu, GeluPytorchTanh, Silu, Swish, Sigmoid, Mish, Swiglu, Elu(0.5)];
    for activation in
        [Relu, Relu2, Relu6, HardSigmoid, HardSwish, LeakyRelu(0.2)].iter().chain(&smooth)
    {
        assert_fuses((*activation).into(), activation.forward(&z)?, weight);
    }
    for channels in [None, Some(4)] {
        let prelu = prelu(channels, builder(&VarMap::new(), DType::F32))?;
        assert_fuses(prelu.clone().into(), prelu.forward(&z)?, prelu.weight());
    }
    Ok(())
}

#[test]
fn a_mask_may_be_of_any_type_and_lack_the_channel_axis() -> Result<()> {
    let layer = instance_norm(2, 1e-5, builder(&VarMap::new(), DType::F32))?;
    let x = random(1, &[1, 2, 4], DType::F32)?;
    let expected = layer.forward_t(&x.narrow(2, 0, 3)?, true)?.pad_with_zeros(2, 0, 1)?;
    for dtype in [DType::U8, DType::U32, DType::I64, DType::F32] {
        let mask = Tensor::new(&[[1u8, 1, 1, 0]], CPU)?.to_dtype(dtype)?;
        assert_close(&layer.forward_with(&x, Extras::new().mask(&mask), true)?, &expected);
    }
    Ok(())
}

#[test]
fn a_permuted_input_keeps_its_strides_on_the_engine() -> Result<()> {
    let x = random(1, &[2, 3, 5, 4], DType::F32)?.permute((0, 3, 1, 2))?;
    let y = batch_norm(4, 1e-5, builder(&VarMap::new(), DType::F32))?.forward_train(&x)?;
    assert_eq!(y.stride(), x.stride());
    Ok(())
}

#[test]
fn sparse_batch_norm_has_sparseconvnets_names_and_momentum() -> Result<()> {
    let vector = |name: &str, value: f64| (name.to_string(), Tensor::new(&[value], CPU).unwrap());
    let tensors = [vector("runningMean", 4.0), vector("runningVar", 8.0)].into();
    let config =
        SparseBatchNormConfig { momentum: 0.75, affine: false, leakiness: 0.5, ..0.0.into() };
    let layer = sparse_batch_norm(1, config, VarBuilder::from_tensors(tensors, DType::F64, CPU))?;
    assert_eq!(values(&layer.forward_t(&Tensor::new(&[[-1.0], [1.0]], CPU)?, true)?), [-0.5, 1.0]);
    assert_eq!([layer.running_mean(), layer.running_var()].map(values), [[3.0], [6.5]]);
    Ok(())
}

#[test]
fn noise_follows_its_seed_and_changes_at_each_training_step() -> Result<()> {
    let x = random(1, &[5, 3], DType::F32)?;
    let steps = |noise, train| -> Result<_> {
        let config = SparseBatchNormConfig { noise, seed: Some(3), ..Default::default() };
        let layer = sparse_batch_norm(3, config, builder(&VarMap::new(), DType::F32))?;
        Ok([values(&layer.forward_t(&x, train)?), values(&layer.forward_t(&x, train)?)])
    };
    let noisy = steps(0.5, true)?;
    assert_ne!(noisy[0], noisy[1]);
    assert_eq!(steps(0.5, true)?, noisy);
    assert_eq!(steps(0.5, false)?, steps(0.0, false)?);
    Ok(())
}

#[test]
fn data_norm_keeps_its_summary_in_the_var_map_as_f64() -> Result<()> {
    let variables = VarMap::new();
    let config = DataNormConfig { decay: 0.5, ..0.0.into() };
    let layer = data_norm(1, config, builder(&variables, DType::F16))?;
    let x = Tensor::new(&[[1f32], [3.0]], CPU)?.to_dtype(DType::F16)?;
    for train in [false, true] {
        assert_eq!(layer.summary()?, Summary::new(1));
        assert_close(&layer.forward_t(&x, train)?, &x);
    }
    let state = named(&variables);
    let state: Vec<_> =
        state.iter().map(|(name, sums)| (&name[..], sums.to_vec1::<f64>().unwrap()[0])).collect();
    assert_eq!(state, [("batch_size", 5002.0), ("batch_square_sum", 5010.0), ("batch_sum", 4.0)]);
    Ok(())
}

#[test]
fn threads_can_share_a_layer_and_a_graph() -> Result<()> {
    let layer = group_norm(4, 8, 1e-5, builder(&VarMap::new(), DType::F32))?;
    let x = variable(1, &[8, 8, 4096], DType::F32)?;
    let y = layer.forward(&x)?;
    let gradient = |y: &Tensor| values(y.exp().unwrap().backward().unwrap().get(&x).unwrap());
    let expected = gradient(&y);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| assert!(gradient(&y) == expected));
            scope.spawn(|| assert!(gradient(&layer.forward(&x).unwrap()) == expected));
        }
    });
    Ok(())
}

#[test]
fn a_step_between_the_passes_does_not_move_a_fused_relu() -> Result<()> {
    let variables = VarMap::new();
    let layer = batch_norm(2, 1e-5, builder(&variables, DType::F32))?;
    let x = Tensor::new(&[[-1f32, 1.0], [1.0, -1.0]], CPU)?;
    let loss = layer.with_activation(Activation::Relu).forward_train(&x)?.sum_all()?;
    let bias = variables.data().lock().unwrap()["bias"].clone();
    bias.set(&Tensor::new(&[9f32, 9.0], CPU)?)?;
    assert_eq!(loss.backward()?.get(&bias).unwrap().to_vec1::<f32>()?, [1.0, 1.0]);
    Ok(())
}

#[test]
fn a_step_between_the_passes_reaches_no_view_or_modulation() -> Result<()> {
    let filled = |value: f64, shape: &[usize]| Tensor::full(value, shape, CPU);
    let [one, bias, extra] = [1.0, 0.0, 0.0].map(|at| Var::new(&[at, at], CPU).unwrap());
    let gradient = |y: Tensor, stepped: &Var, of: &Var| -> Result<Vec<f64>> {
        stepped.set(&filled(1.5, &[2])?)?;
        let found = values(y.sum_all()?.backward()?.get(of).unwrap());
        stepped.set(&filled(0.0, &[2])?).map(|()| found)
    };
    let x = Tensor::new(&[[1.0, 3.0]], CPU)?;
    let group = GroupNorm::new(one.unsqueeze(0)?, bias.unsqueeze(0)?, 2, 1, 0.0)?;
    let y = group.with_activation(Activation::Relu).forward(&x.unsqueeze(2)?)?;
    assert_eq!(gradient(y, &bias, &bias)?, [0.0, 1.0]);
    let layer = LayerNorm::new(one.as_tensor().clone(), bias.as_tensor().clone(), 0.0);
    let y = layer.forward_with(&x, Extras::new().scale(&extra))?;
    assert_eq!(gradient(y, &bias, &extra)?, [-1.0, 1.0]);
    let layer = layer.with_activation(Activation::Relu);
    let y = layer.forward_with(&x, Extras::new().shift(&extra))?;
    assert_eq!(gradient(y, &extra, &extra)?, [0.0, 1.0]);
    let (rows, shift) = (x.repeat((2, 1))?, extra.broadcast_as((2, 2))?);
    let y = layer.forward_with(&rows, Extras::new().shift(&shift))?;
    assert_eq!(gradient(y, &extra, &extra)?, [0.0, 2.0]);
    Ok(())
}

#[test]
fn an_infinity_spoils_its_whole_row_in_a_short_call() -> Result<()> {
    let layer = RmsNorm::new(Tensor::ones(3, DType::F32, CPU)?, 1e-5);
    let y = layer.forward(&Tensor::new(&[f32::INFINITY, 1.0, 2.0], CPU)?)?;
    assert!(y.to_vec1::<f32>()?.iter().all(|y| y.is_nan()));
    Ok(())
}

#[test]
fn a_scale_that_the_engine_does_not_walk_keeps_the_accuracy() -> Result<()> {
    let layer = group_norm(1, 4, 1e-5, builder(&VarMap::new(), DType::F32))?;
    let values = (0..1 << 20).map(|at| if at % 3 == 0 { 0.1f32 } else { 0.7 });
    let x = Tensor::from_iter(values, CPU)?.reshape((1, 4, 512, 512))?;
    let scale = Tensor::zeros((512, 512), DType::F32, CPU)?;
    let difference = (layer.forward_with(&x, Extras::new().scale(&scale))? - layer.forward(&x)?)?;
    assert!(difference.abs()?.max_all()?.to_scalar::<f32>()? < 1e-5);
    Ok(())
}
