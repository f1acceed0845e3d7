//! The layers, against the slice interface that the other modules check against the reference.

use normkit::{
    Activation, Backward, BatchNorm, DataNorm, Engine, Extras, Forward, GroupNorm, InstanceNorm,
    LayerNorm, Layout, Momentum, Norm, Preset, RmsNorm, Saved, SparseBatchNorm, Summary, bf16,
};

fn wave(len: usize, rate: f32) -> Vec<f32> {
    (0..len).map(|index| (index as f32 * rate).sin() * 2.0 + 0.5).collect()
}

fn assert_near(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    assert!(
        found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5),
        "{found:?} != {expected:?}"
    );
}

/// The output, and the gradients of the input and the weight.
fn step(norm: Norm, x: &[f32], dy: &[f32]) -> [Vec<f32>; 3] {
    let (mut engine, mut saved) = (Engine::new(), Saved::new());
    let (mut y, mut dx, mut dweight) = (x.to_vec(), x.to_vec(), vec![0.0; norm.parameter_count()]);
    norm.forward(&mut engine, Forward::new(x, &mut y).save(&mut saved)).unwrap();
    let call = Backward::new(x, dy, &saved).dx(&mut dx).dweight(&mut dweight);
    norm.backward(&mut engine, call).unwrap();
    [y, dx, dweight]
}

#[test]
fn each_layer_is_its_norm() -> normkit::Result<()> {
    let (shape, first, last) = ([3, 4, 6], Layout::ChannelsFirst, Layout::ChannelsLast);
    let (x, dy) = (wave(72, 0.7), wave(72, 1.3));
    macro_rules! check {
        ($layer:expr, $shape:expr, $norm:expr) => {
            let mut layer = $layer.with_activation(Activation::Silu);
            let weight = wave($norm.parameter_count(), 2.1);
            layer.weight.as_mut().unwrap().values = weight.clone();
            let (y, dx) = (layer.forward(&x, &$shape)?, layer.backward(&x, &dy)?);
            let expected = step($norm.weight(&weight).activation(Activation::Silu), &x, &dy);
            assert_eq!([y, dx, layer.weight.clone().unwrap().gradient], expected, "{layer}");
        };
    }
    check!(BatchNorm::<f32>::new(4)?, shape, Norm::batch(&shape, first)?);
    check!(BatchNorm::<f32>::for_shape(&shape, last)?, shape, Norm::batch(&shape, last)?);
    check!(SparseBatchNorm::<f32>::new(6)?, [12, 6], Norm::sparse(12, 6)?);
    check!(GroupNorm::<f32>::new(2, 4)?, shape, Norm::group(&shape, first, 2)?);
    check!(
        GroupNorm::<f32>::for_shape(&shape, last, 2)?.with_strided_groups(true).with_unbiased(true),
        shape,
        Norm::group(&shape, last, 2)?.strided_groups(true).unbiased(true)
    );
    check!(InstanceNorm::<f32>::for_shape(&shape, first)?, shape, Norm::instance(&shape, first)?);
    check!(LayerNorm::<f32>::new(&[4, 6])?, shape, Norm::layer(&shape, 2)?);
    check!(
        RmsNorm::<f32>::for_shape(&shape)?,
        shape,
        Norm::rms(&shape, 1)?.eps(f32::EPSILON.into())
    );
    Ok(())
}

#[test]
fn evaluation_uses_the_running_statistics_and_equals_the_folded_form() -> normkit::Result<()> {
    let (x, shape) = ([0.0f32, 2.0], [2, 1]);
    let mut layer = BatchNorm::<f32>::new(1)?;
    layer.forward(&x, &shape)?;
    let trained = layer.running.clone().unwrap();
    assert_eq!(
        (&trained.mean[..], &trained.variance[..], trained.batches),
        (&[0.1][..], &[1.1][..], 1)
    );

    layer.training = false;
    let y = layer.forward(&x, &shape)?;
    assert_near(&y, &x.map(|x| (x - 0.1) / 1.10001f32.sqrt()));
    assert_near(&layer.backward(&x, &[1.0; 2])?, &[1.0 / 1.10001f32.sqrt(); 2]);
    assert_eq!(layer.running, Some(trained));
    let (scale, offset) = layer.fold()?;
    assert_near(&y, &x.map(|x| scale[0] * x + offset[0]));
    Ok(())
}

#[test]
fn a_cumulative_average_counts_only_batches_with_values() -> normkit::Result<()> {
    let momentum = Momentum::Cumulative { batches_seen: 0 };
    let mut layer = BatchNorm::<f32>::new(1)?.with_preset(Preset { momentum, ..Preset::PYTORCH });
    for x in [&[1.0f32, 3.0][..], &[], &[7.0, 9.0]] {
        layer.forward(x, &[x.len(), 1])?;
    }
    let running = layer.running.unwrap();
    assert_eq!((running.mean, running.variance, running.batches), (vec![5.0], vec![2.0], 2));
    Ok(())
}

#[test]
fn gradient_descent_fits_the_weight_the_bias_and_the_slope() -> normkit::Result<()> {
    let (x, shape) = (wave(64, 0.9), [64, 1]);
    let mut teacher = BatchNorm::<f32>::new(1)?.with_activation(Activation::Prelu);
    let mut student = teacher.clone();
    for (parameter, value) in
        [(&mut teacher.weight, 1.5), (&mut teacher.bias, 0.3), (&mut teacher.slopes, 0.6)]
    {
        parameter.as_mut().unwrap().values[0] = value;
    }
    let target = teacher.forward(&x, &shape)?;
    for _ in 0..1500 {
        let y = student.forward(&x, &shape)?;
        student.backward(
            &x,
            &y.iter().zip(&target).map(|(y, target)| y - target).collect::<Vec<_>>(),
        )?;
        student.update(-0.01)?;
    }
    let learned =
        [&student.weight, &student.bias, &student.slopes].map(|at| at.as_ref().unwrap().values[0]);
    assert_near(&learned, &[1.5, 0.3, 0.6]);
    student.reset();
    assert_eq!(
        student.forward(&x, &shape)?,
        BatchNorm::<f32>::new(1)?.with_activation(Activation::Prelu).forward(&x, &shape)?
    );
    Ok(())
}

#[test]
fn a_residual_gets_its_gradient() -> normkit::Result<()> {
    let (x, skip, dy) = ([1.0f32, 3.0], [0.5f32; 2], [4.0f32, 7.0]);
    let (mut y, mut dskip) = ([0.0f32; 2], [0.0f32; 2]);
    let extras = Extras { residual: Some((&skip).into()), ..Extras::default() };
    let mut layer = SparseBatchNorm::<f32>::relu(1)?.with_eps(0.0);
    layer.forward_into(&x, &[2, 1], extras, &mut y)?;
    layer.backward_into(&x, &dy, extras, None, Some((&mut dskip).into()))?;
    assert_eq!((y, dskip), ([0.0, 1.5], [0.0, 7.0]));
    Ok(())
}

#[test]
fn sparse_noise_is_seeded_new_at_each_step_and_absent_in_evaluation() -> normkit::Result<()> {
    let (x, shape) = (wave(20, 0.7), [5, 4]);
    let noisy = || SparseBatchNorm::<f32>::new(4).unwrap().with_noise(0.5, 9);
    let (mut layer, mut twin, mut quiet) = (noisy(), noisy(), SparseBatchNorm::<f32>::new(4)?);
    assert!(twin.forward(&x, &[4, 5]).is_err());
    for _ in 0..2 {
        let y = layer.forward(&x, &shape)?;
        assert_eq!(y, twin.forward(&x, &shape)?);
        assert_ne!(y, quiet.forward(&x, &shape)?);
        assert_ne!(y, twin.clone().forward(&x, &shape)?);
        // With a weight of 1 and no bias, the weight's gradient sums `dy * y`.
        layer.backward(&x, &y)?;
        let expected: f32 = y.iter().step_by(4).map(|y| y * y).sum();
        assert_near(&[layer.weight.as_ref().unwrap().gradient[0] / expected], &[1.0]);
    }
    (layer.training, quiet.training) = (false, false);
    assert_eq!(layer.forward(&x, &shape)?, quiet.forward(&x, &shape)?);
    Ok(())
}

#[test]
fn a_sparse_layer_takes_one_row_prints_itself_and_drops_its_buffers() -> normkit::Result<()> {
    let mut layer = SparseBatchNorm::<f32>::leaky_relu(2)?;
    layer.bias.as_mut().unwrap().values = vec![2.0, -1.0];
    let x = [4.0, 8.0].map(bf16::from_f32);
    assert_eq!(layer.forward(&x, &[1, 2])?, [2.0, -0.333].map(bf16::from_f32));
    assert_eq!(layer.running.as_ref().unwrap().variance, [1.0, 1.0]);
    assert_near(&layer.running.as_ref().unwrap().mean, &[0.4, 0.8]);
    assert_eq!(
        layer.to_string(),
        "SparseBatchNorm(2, eps=0.00001, momentum=Old(0.9), affine=true, activation=LeakyRelu(0.333), noise=0)"
    );
    assert_eq!(layer.input_shape(&[7, 2]), [7, 2]);
    layer.clear_buffers();
    assert!(layer.backward(&x, &x).unwrap_err().to_string().contains("a forward pass before it"));
    Ok(())
}

#[test]
fn data_norm_differentiates_by_the_summary_that_it_used() -> normkit::Result<()> {
    let x = [300.0f32, 500.0];
    let mut layer = DataNorm::<f32>::new(1)?.with_decay(0.5)?;
    let mut deferred = layer.clone().with_deferred_update();
    assert_eq!(layer.forward(&x, &[2, 1])?, x);
    assert_eq!(layer.backward(&x, &[1.0, 2.0])?, [1.0, 2.0]);
    assert_eq!(
        (layer.kind.summary.batch_size[0], layer.kind.summary.batch_sum[0]),
        (5002.0, 800.0)
    );

    deferred.forward(&x, &[2, 1])?;
    assert_eq!(deferred.kind.summary, Summary::new(1));
    deferred.kind.summary.absorb(&deferred.kind.increment, 0.5)?;
    layer.training = false;
    layer.forward(&x, &[2, 1])?;
    assert_eq!(layer.kind.summary, deferred.kind.summary);
    Ok(())
}

#[test]
fn bad_settings_and_shapes_are_errors_that_change_nothing() -> normkit::Result<()> {
    let mut layer = BatchNorm::<f32>::new(4)?;
    let messages = [
        (
            layer.forward(&[1.0f32; 6], &[2, 3]).err(),
            "shape: expected 4 channels, found 3 in [2, 3]",
        ),
        (layer.forward(&[1.0f32; 6], &[2, 4]).err(), "x: expected 8 values, found 6"),
        (BatchNorm::<f32>::for_shape(&[4], Layout::ChannelsLast).err(), "at least 2 axes"),
        (LayerNorm::<f32>::for_shape(&[4]).err(), "at least 2 axes"),
        (GroupNorm::<f32>::new(3, 4).err(), "groups"),
        (DataNorm::<f32>::new(4)?.with_slots(3).err(), "slot_dim"),
        (DataNorm::<f32>::new(4)?.with_decay(2.0).err(), "decay"),
        (SparseBatchNorm::<f32>::new(4)?.with_leakiness(-0.1).err(), "leakiness"),
        (LayerNorm::<f32>::new(&[2, 3]).unwrap().forward(&[0.0f32; 6], &[3, 2]).err(), "[2, 3]"),
    ];
    for (error, expected) in messages {
        assert!(
            error.as_ref().is_some_and(|error| error.to_string().contains(expected)),
            "{error:?}"
        );
    }
    assert_eq!(layer.running, BatchNorm::<f32>::new(4)?.running);
    Ok(())
}

#[test]
fn a_layer_too_large_to_hold_is_an_error() {
    for size in [usize::MAX, 1 << 50] {
        let errors = [BatchNorm::<f32>::new(size).err(), DataNorm::<f64>::new(size).err()];
        assert!(
            errors.iter().all(|error| matches!(error, Some(normkit::Error::OutOfMemory { .. })))
        );
    }
}

#[test]
fn a_layer_refuses_a_call_that_brings_its_own_state() -> normkit::Result<()> {
    let (mut layer, x, shape) = (BatchNorm::<f32>::new(2)?, wave(8, 1.0), [4, 2]);
    let (mut y, mut dweight, mut saved) = ([0.0f32; 8], [0.0f32; 2], Saved::new());
    let given = Forward::new(&x, &mut y).given(&[0.0f32; 2], &[1.0f32; 2]);
    assert!(layer.forward_with(given, &shape, Extras::new()).is_err());
    let saving = Forward::new(&x, &mut y).save(&mut saved);
    assert!(layer.forward_with(saving, &shape, Extras::new()).is_err());

    layer.forward(&x, &shape)?;
    assert!(layer.backward_with(Backward::new(&x, &x, &saved), Extras::new()).is_err());
    let call = Backward::of_layer(&x, &x).dweight(&mut dweight);
    assert!(layer.backward_with(call, Extras::new()).is_err());
    Ok(())
}

#[test]
fn a_weight_offset_leaves_the_bias_alone() -> normkit::Result<()> {
    let mut layer = LayerNorm::<f32>::new(&[2])?.with_eps(0.0);
    layer.bias.as_mut().expect("it is affine").values = vec![5.0, 6.0];
    assert_near(&layer.with_weight_offset(1.0).forward(&[0.0f32, 2.0], &[1, 2])?, &[4.0, 7.0]);
    Ok(())
}
