//! The same programs on candle-nn's layers and on these.

use candle_core::{DType, Result, Tensor};
use normkit_candle::*;

use crate::harness::*;

const DTYPES: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::BF16];

/// Variables, and views of them with the shape `[4, 6, 3, 5]`.
fn views(dtype: DType) -> Result<Vec<[Tensor; 2]>> {
    type View = fn(&Tensor) -> Result<Tensor>;
    let recipes: [(&[usize], View); 8] = [
        (&[4, 6, 3, 5], |x| Ok(x.clone())),
        (&[7, 6, 3, 5], |x| x.narrow(0, 2, 4)),
        (&[4, 9, 3, 5], |x| x.narrow(1, 1, 6)),
        (&[4, 6, 3, 8], |x| x.narrow(3, 2, 5)),
        (&[4, 3, 5, 6], |x| x.permute((0, 3, 1, 2))),
        (&[4, 3, 5, 9], |x| x.narrow(3, 2, 6)?.permute((0, 3, 1, 2))),
        (&[6, 4, 5, 3], |x| x.permute((1, 0, 3, 2))),
        (&[6, 1, 5], |x| x.broadcast_as((4, 6, 3, 5))),
    ];
    let view = |(shape, view): (_, View)| {
        let source = variable(1, shape, dtype)?;
        Ok([view(&source)?, source])
    };
    recipes.into_iter().map(view).collect()
}

/// Compares names, starting values, outputs, gradients and state, in training and in evaluation.
fn assert_drop_in<A: ModuleT, B: ModuleT>(
    dtypes: &[DType],
    ours: impl Fn(VarBuilder) -> Result<A>,
    theirs: impl Fn(VarBuilder) -> Result<B>,
    modes: &[bool],
) -> Result<()> {
    for &dtype in dtypes {
        let maps = [VarMap::new(), VarMap::new()];
        let (ours, theirs) = (ours(builder(&maps[0], dtype))?, theirs(builder(&maps[1], dtype))?);
        let [our_state, their_state] = maps.each_ref().map(named);
        assert_eq!(our_state.len(), their_state.len());
        let assert_same_state = || {
            for ((name, found), (their_name, expected)) in our_state.iter().zip(&their_state) {
                assert_eq!(name, their_name);
                assert_close(found, expected);
            }
        };
        assert_same_state();
        maps.iter().try_for_each(randomize)?;
        for [x, source] in views(dtype)? {
            let pairs = our_state.iter().zip(&their_state);
            let mut pairs: Vec<[&Tensor; 2]> = pairs.map(|(a, b)| [&*a.1, &*b.1]).collect();
            pairs.push([&source; 2]);
            for &train in modes {
                let (found, expected) = (ours.forward_t(&x, train)?, theirs.forward_t(&x, train)?);
                assert_same_function(&found, &expected, &pairs);
                assert_same_state();
            }
        }
    }
    Ok(())
}

#[test]
fn batch_norm_matches() -> Result<()> {
    let plain = BatchNormConfig::default();
    for (config, modes) in [
        (plain, &[true, false][..]),
        (BatchNormConfig { affine: false, momentum: 0.4, ..1e-2.into() }, &[true, false]),
        (BatchNormConfig { remove_mean: false, ..plain }, &[true]),
    ] {
        let ours = |vb: VarBuilder| batch_norm(6, config, vb);
        assert_drop_in(&DTYPES[..2], ours, |vb| candle_nn::batch_norm(6, config, vb), modes)?;
    }
    // candle-nn cannot train with half statistics.
    let ours = |vb: VarBuilder| batch_norm(6, plain, vb);
    assert_drop_in(&DTYPES[2..], ours, |vb| candle_nn::batch_norm(6, plain, vb), &[false])
}

#[test]
fn group_norm_matches() -> Result<()> {
    let ours = |vb: VarBuilder| group_norm(3, 6, 1e-3, vb);
    assert_drop_in(&DTYPES, ours, |vb| candle_nn::group_norm(3, 6, 1e-3, vb), &[true])
}

#[test]
fn layer_and_rms_norm_match_the_differentiable_forms() -> Result<()> {
    const EPS: f32 = 1.0 / 1024.0;
    let eps = f64::from(EPS);
    let layer = |vb: VarBuilder| {
        let layer = candle_nn::layer_norm(5, eps, vb)?;
        Ok(move |x: &Tensor| ops::layer_norm_slow(x, layer.weight(), layer.bias().unwrap(), EPS))
    };
    assert_drop_in(&DTYPES, |vb| layer_norm(5, eps, vb), layer, &[true])?;
    let no_bias = |vb: VarBuilder| candle_nn::layer_norm_no_bias(5, eps, vb);
    assert_drop_in(&DTYPES, |vb| layer_norm_no_bias(5, eps, vb), no_bias, &[true])?;
    let rms = |vb: VarBuilder| Ok(candle_nn::rms_norm(5, eps, vb)?.into_inner());
    assert_drop_in(&DTYPES, |vb| rms_norm(5, eps, vb), rms, &[true])
}

#[test]
fn the_graph_is_not_cut() -> Result<()> {
    let variables = VarMap::new();
    let vb = builder(&variables, DType::F32);
    let (linear, rms) = (linear(3, 4, vb.pp("linear"))?, rms_norm(4, 1e-5, vb.pp("rms"))?);
    let (alpha, beta) = (rms.weight(), variable(2, &[4], DType::F32)?);
    let hidden = linear.forward(&random(1, &[5, 3], DType::F32)?)?;
    let all = variables.all_vars();
    let pairs: Vec<_> = all.iter().map(|variable| [variable.as_tensor(); 2]).collect();
    for hidden in [hidden.t()?.contiguous()?.t()?, hidden] {
        let expected = ops::rms_norm_slow(&hidden, alpha, 1e-5)?;
        for y in [
            rms.forward(&hidden)?,
            rms.forward_diff(&hidden)?,
            ops::rms_norm(&hidden, alpha, 1e-5)?,
        ] {
            assert_same_function(&y, &expected, &pairs);
            assert!(y.is_contiguous());
        }
        let expected = ops::layer_norm_slow(&hidden, alpha, &beta, 1e-5)?;
        assert_same_function(&ops::layer_norm(&hidden, alpha, &beta, 1e-5)?, &expected, &pairs);
    }
    Ok(())
}

#[test]
fn parameters_take_the_shapes_that_candle_nn_takes() -> Result<()> {
    let x = variable(1, &[2, 4, 3], DType::F32)?;
    for shape in [&[4, 3][..], &[1, 1, 3], &[1], &[4, 1]] {
        let weight = variable(2, shape, DType::F32)?;
        let ours = LayerNorm::new_no_bias(weight.clone(), 1e-5).forward(&x)?;
        let theirs = candle_nn::LayerNorm::new_no_bias(weight.clone(), 1e-5).forward(&x)?;
        assert_same_function(&ours, &theirs, &[[&x; 2], [&weight; 2]]);
    }
    let source = variable(2, &[4, 2], DType::F32)?;
    let (weight, bias) = (source.narrow(1, 0, 1)?, source.narrow(1, 1, 1)?.squeeze(1)?);
    let ours = GroupNorm::new(weight.clone(), bias.clone(), 4, 2, 1e-5)?.forward(&x)?;
    let theirs = candle_nn::GroupNorm::new(weight, bias, 4, 2, 1e-5)?.forward(&x)?;
    assert_same_function(&ours, &theirs, &[[&x; 2], [&source; 2]]);
    Ok(())
}

#[test]
fn constructors_and_getters_match() -> Result<()> {
    let [m, v, w, b] =
        [2f32, 3.0, 5.0, 7.0].map(|value| move || Tensor::new(&[value], CPU).unwrap());
    macro_rules! layers {
        ($type:ty) => {
            [
                <$type>::new(1, m(), v(), w(), b(), 0.5)?,
                <$type>::new_no_bias(1, m(), v(), 0.5)?,
                <$type>::new_with_momentum(1, m(), v(), w(), b(), 0.5, 0.25)?,
                <$type>::new_no_bias_with_momentum(1, m(), v(), 0.5, 0.25)?,
            ]
        };
    }
    let x = random(1, &[6, 1], DType::F32)?;
    for (ours, theirs) in layers!(BatchNorm).iter().zip(layers!(candle_nn::BatchNorm)) {
        assert_close(&ours.forward_train(&x)?, &theirs.forward_train(&x)?);
        assert_close(ours.running_mean(), theirs.running_mean());
        assert_close(ours.running_var(), theirs.running_var());
        assert_eq!((ours.eps(), ours.momentum()), (theirs.eps(), theirs.momentum()));
        let read = |pair: Option<(_, _)>| pair.map(|(weight, bias)| [weight, bias].map(values));
        assert_eq!(read(ours.weight_and_bias()), read(theirs.weight_and_bias()));
        let vector = x.flatten_all()?;
        assert_close(&ours.forward_t(&vector, false)?, &theirs.forward_t(&vector, false)?);
    }
    let layer = RmsNorm::new(w(), 0.5).into_inner();
    assert!(!layer.remove_mean() && layer.bias().is_none() && layer.eps() == 0.5);

    let old_names = [("gamma".to_string(), w()), ("beta".to_string(), b())].into();
    let layer = layer_norm(1, 1e-5, VarBuilder::from_tensors(old_names, DType::F32, CPU))?;
    assert_eq!([layer.weight(), layer.bias().unwrap()].map(values), [[5.0], [7.0]]);
    Ok(())
}

#[test]
fn checkpoints_pass_both_ways() -> Result<()> {
    let (file, x) = (tempfile::NamedTempFile::new()?, random(1, &[5, 3, 2], DType::F32)?);
    let mut maps = [VarMap::new(), VarMap::new()];
    let layers: [Box<dyn ModuleT>; 2] = [
        Box::new(batch_norm(3, 1e-5, builder(&maps[0], DType::F32))?),
        Box::new(candle_nn::batch_norm(3, 1e-5, builder(&maps[1], DType::F32))?),
    ];
    for (from, to) in [(0, 1), (1, 0)] {
        let y = layers[from].forward_t(&x, true)?;
        SGD::new(maps[from].all_vars(), 0.01)?.backward_step(&y.exp()?.sum_all()?)?;
        let expected = layers[from].forward_t(&x, false)?;
        assert_ne!(values(&layers[to].forward_t(&x, false)?), values(&expected));
        maps[from].save(file.path())?;
        maps[to].load(file.path())?;
        assert_close(&layers[to].forward_t(&x, false)?, &expected);
    }
    Ok(())
}

#[test]
fn one_value_a_channel_keeps_the_running_variance() -> Result<()> {
    let layer = batch_norm(2, 1e-5, builder(&VarMap::new(), DType::F64))?;
    assert_eq!(values(&layer.forward_train(&Tensor::new(&[[10.0, 20.0]], CPU)?)?), [0.0; 2]);
    assert_eq!([layer.running_mean(), layer.running_var()].map(values), [[1.0, 2.0], [1.0; 2]]);
    Ok(())
}

#[test]
fn evaluation_removes_no_mean_if_training_removed_none() -> Result<()> {
    let mut variables = VarMap::new();
    let config = BatchNormConfig { remove_mean: false, ..0.0.into() };
    let layer = batch_norm(1, config, builder(&variables, DType::F64))?;
    variables.set_one("running_mean", Tensor::new(&[5.0], CPU)?)?;
    assert_eq!(values(&layer.forward_t(&Tensor::new(&[[3.0]], CPU)?, false)?), [3.0]);
    Ok(())
}

#[test]
fn a_batch_that_is_not_finite_leaves_the_running_statistics() -> Result<()> {
    let layer = batch_norm(2, 0.0, builder(&VarMap::new(), DType::F64))?;
    let y = values(&layer.forward_train(&Tensor::new(&[[f64::INFINITY, 0.0], [1.0, 2.0]], CPU)?)?);
    assert!(y[0].is_nan() && y[2].is_nan() && [y[1], y[3]] == [-1.0, 1.0]);
    assert_eq!([layer.running_mean(), layer.running_var()].map(values), [[0.0, 0.1], [1.0, 1.1]]);
    Ok(())
}

#[test]
fn second_derivatives_match_if_candle_keeps_them() -> Result<()> {
    let (x, weight) = (variable(1, &[3, 4], DType::F64)?, variable(2, &[4], DType::F64)?);
    let slope = |y: Tensor| y.exp()?.backward().map(|all| all.get(&x).unwrap().clone());
    let ours = slope(LayerNorm::new_no_bias(weight.clone(), 1e-5).forward(&x)?)?;
    let theirs = slope(candle_nn::LayerNorm::new_no_bias(weight.clone(), 1e-5).forward(&x)?)?;
    let kept = [[&x; 2], [&weight; 2]];
    assert_same_function(&ours, &theirs, if std::env::var(COMPOSED).is_ok() { &kept } else { &[] });
    Ok(())
}

#[test]
fn the_switch_may_be_set_after_a_call_on_the_engine() -> Result<()> {
    const ALONE: &str = "NORMKIT_TEST_IS_ALONE";
    if std::env::var(ALONE).is_err() {
        let mut tests = std::process::Command::new(std::env::current_exe()?);
        let run = tests.arg("the_switch_may_be_set").env(ALONE, "1").output()?;
        assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stdout));
        return Ok(());
    }
    let layer = LayerNorm::new_no_bias(variable(2, &[4], DType::F64)?, 1e-5);
    let early = layer.forward(&variable(1, &[3, 4], DType::F64)?)?;
    // SAFETY: this process runs no other test, and has started no pool.
    unsafe { std::env::set_var(COMPOSED, "1") };
    assert!(early.backward().is_err_and(|error| error.to_string().contains(COMPOSED)));
    second_derivatives_match_if_candle_keeps_them()
}
