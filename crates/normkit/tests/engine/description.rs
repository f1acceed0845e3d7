//! The one description of a call: its record, its options and its named operands.

use normkit::backend::Stored;
use normkit::{
    Backward, BatchNorm, DType, Engine, Error, Extras, Forward, Kind, LayerNorm, Layout, Momentum,
    Norm, Operand, Operands, Plan, Preset, Result, RmsNorm, Saved, Spec, Strided, bf16,
};

const X: [f32; 8] = [1.0, 5.0, 2.0, 7.0, 4.0, 6.0, 9.0, 3.0];

#[track_caller]
fn assert_refuses<T: std::fmt::Debug>(name: &str, outcome: Result<T>) {
    let is_named = matches!(outcome, Err(Error::Invalid { argument, .. }) if argument == name);
    assert!(is_named, "{outcome:?}");
}

#[test]
fn a_record_of_other_settings_is_refused() -> Result<()> {
    let (mut engine, mut saved, mut out) = (Engine::new(), Saved::new(), [0.0f32; 8]);
    let norm = || Norm::sparse(4, 2).unwrap().noise(0.5, 1);
    norm().forward(&mut engine, Forward::new(&X, &mut out).save(&mut saved))?;
    let mut backward =
        |norm: Norm| norm.backward(&mut engine, Backward::new(&X, &X, &saved).dx(&mut out));
    for other in [
        norm().eps(0.5),
        norm().remove_mean(false),
        norm().unbiased(true),
        norm().noise(0.5, 2),
        norm().noise(0.0, 1),
    ] {
        assert_refuses("saved", backward(other));
    }
    assert_refuses("weight", backward(norm().weight(&X[..2])));
    backward(norm())
}

#[test]
fn an_option_that_does_not_apply_is_refused() -> Result<()> {
    let (batch, layer) = (Norm::sparse(4, 2)?, Norm::layer(&[4, 2], 1)?);
    let data = Norm::data(&[4, 2], Layout::ChannelsFirst)?;
    for (option, norm) in [
        ("per_step", batch.clone().per_step(true)),
        ("strided_groups", layer.clone().strided_groups(true)),
        ("weight_offset", batch.clone().weight_offset(1.0)),
        ("eps_is_floor", layer.eps_is_floor(true)),
    ] {
        assert_refuses(option, norm.forward(&mut Engine::new(), Forward::in_place(&mut X.clone())));
    }
    assert_refuses("scale", batch.scale(&X[..2], &[1, 2]));
    assert_refuses("mask", data.mask(&[true; 4], &[4, 1]));
    Ok(())
}

#[test]
fn a_layer_norm_with_channels_first_normalises_over_them() -> Result<()> {
    let mut layer = LayerNorm::<f32>::new(&[2])?.with_layout(Layout::ChannelsFirst).with_eps(0.0);
    assert_eq!(layer.forward(&[1.0f32, 7.0, 3.0, 5.0], &[1, 2, 2])?, [-1.0, 1.0, 1.0, -1.0]);
    let mut planes = LayerNorm::<f32>::new(&[2, 2])?.with_layout(Layout::ChannelsFirst);
    assert_refuses("layout", planes.forward(&X, &[2, 2, 2]));
    Ok(())
}

#[test]
fn a_layer_adds_and_modulates_as_its_norm_does() -> Result<()> {
    let (shape, spread, scale, gate) = ([2, 2, 2], [2, 1, 2], &X[..4], &X[4..]);
    let (mut layer, mut saved) =
        (RmsNorm::<f32>::new(&[2])?.with_eps(0.1).with_weight_offset(1.0), Saved::new());
    let extras = Extras::new().scale((scale.into(), &spread)).gate((gate.into(), &spread));
    let [mut y, mut total, mut dx] = [X; 3];
    let mut dgate = [0.0f32; 4];
    layer.forward_with(Forward::new(&X, &mut y).add(&X, &mut total), &shape, extras)?;
    let call = Backward::of_layer(&total, &X).branch(&X).dtotal(&X).dx(&mut dx).dgate(&mut dgate);
    layer.backward_with(call, extras)?;
    let found = (y, total, dx, dgate);

    let (engine, norm) = (&mut Engine::new(), Norm::rms(&shape, 1)?.eps(0.1));
    let norm = norm.scale(scale, &spread)?.gate(gate, &spread)?;
    norm.forward(engine, Forward::new(&X, &mut y).add(&X, &mut total).save(&mut saved))?;
    let call = Backward::new(&total, &X, &saved).branch(&X).dtotal(&X);
    norm.backward(engine, call.dx(&mut dx).dgate(&mut dgate))?;
    assert_eq!(found, (y, total, dx, dgate));
    Ok(())
}

#[test]
fn a_cumulative_average_skips_a_batch_that_is_not_finite() -> Result<()> {
    let preset = Preset { momentum: Momentum::Cumulative { batches_seen: 0 }, ..Preset::PYTORCH };
    let mut layer = BatchNorm::<f32>::new(2)?.with_preset(preset);
    for x in [[f32::NAN, 50.0, 1.0, 50.0], [100.0f32; 4]] {
        layer.forward(&x, &[2, 2])?;
    }
    let running = layer.running.unwrap();
    assert_eq!((running.mean, running.batches), (vec![100.0; 2], 1));
    Ok(())
}

#[test]
fn a_repeated_pass_gives_the_same_bits() -> Result<()> {
    let plan = Plan::new(Spec::new(Kind::Batch), &[4, 2], &[2, 1])?;
    let (mut engine, mut saved, mut y, mut again) = (Engine::new(), Saved::new(), X, X);
    let mut operands = Operands::new(&plan);
    operands
        .read(Operand::X, &X)
        .write(Operand::Y, &mut y)
        .forward(&mut engine, Some(&mut saved))?;
    operands.write(Operand::Y, &mut again).repeat(&mut engine, &saved)?;
    assert_eq!(y.map(f32::to_bits), again.map(f32::to_bits));
    Ok(())
}

#[test]
fn strides_decide_the_layout_and_what_needs_a_copy() -> Result<()> {
    let (shape, spec) = ([2, 3, 4], Spec::new(Kind::Batch));
    let mut memory = [0.0f32; 64];
    for (strides, dense, in_place) in [
        ([12, 4, 1], [12, 4, 1], true),
        ([20, 4, 1], [12, 4, 1], true),
        ([12, 1, 3], [12, 1, 3], true),
        ([20, 1, 5], [12, 1, 3], true),
        ([24, 2, 6], [12, 1, 3], false),
        ([1, 2, 6], [12, 4, 1], false),
    ] {
        let plan = Plan::new(spec, &shape, &strides)?;
        assert_eq!(plan.strides(Operand::Y, &shape)[..], dense);
        let (data, stored) = (memory.as_mut_ptr().cast(), Stored::Float(DType::F32));
        let x = Strided { data, stored, shape: &shape, strides: &strides, device: None };
        // SAFETY: every element lies within the array.
        assert_eq!(unsafe { Operands::new(&plan).bind(Operand::X, x) }?, in_place, "{strides:?}");
    }
    Ok(())
}

#[test]
fn short_rows_equal_a_pass_in_f64() -> Result<()> {
    let mut random = fastrand::Rng::with_seed(0);
    for width in (1..=41).chain([100, 768]) {
        let (rows, remove_mean) = (if width < 768 { 19 } else { 3 }, width % 7 != 3);
        let mean = if width % 2 == 0 { 1e6 } else { 0.0 };
        let mut draw = |len, mean: f32| Vec::from_iter((0..len).map(|_| mean + random.f32()));
        let (x, weight, bias) = (draw(rows * width, mean), draw(width, 0.0), draw(width, 0.0));
        let mut exact = Vec::from_iter(x.iter().copied().map(f64::from));
        let norm = Norm::layer(&[rows, width], 1)?.remove_mean(remove_mean).weight_offset(1.0);
        norm.weight(&weight)
            .bias(&bias)
            .forward(&mut Engine::new(), Forward::in_place(&mut exact))?;

        let mut spec = Spec::new(Kind::Layer { axes: 1 });
        (spec.remove_mean, spec.weight_offset) = (remove_mean, 1.0);
        let y = Engine::new().normalize_short(&spec, &x, &weight, Some(&bias)).unwrap();
        assert!(y.iter().zip(exact).all(|(&y, exact)| (f64::from(y) - exact).abs() < 1e-6));
        assert_eq!(Engine::new().normalize_short(&spec, &x, &weight, Some(&[])), None);

        let [x, weight] =
            [&x, &weight].map(|all| Vec::from_iter(all.iter().copied().map(bf16::from_f32)));
        let [wide, wide_weight] =
            [&x, &weight].map(|all| Vec::from_iter(all.iter().map(|at| at.to_f32())));
        let wide = Engine::new().normalize_short(&spec, &wide, &wide_weight, None).unwrap();
        let y = Engine::new().normalize_short(&spec, &x, &weight, None).unwrap();
        assert!(y.into_iter().eq(wide.into_iter().map(bf16::from_f32)));
        spec.unbiased = true;
        assert_eq!(Engine::new().normalize_short(&spec, &x, &weight, None), None);
    }
    Ok(())
}
