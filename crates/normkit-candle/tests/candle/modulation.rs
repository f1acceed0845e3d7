//! An axis, modulation and the add, against candle's own operations.

use candle_core::{DType, Result, Tensor};
use normkit_candle::*;

use crate::harness::*;

const SHAPE: [usize; 3] = [3, 4, 5];

fn written_out(x: &Tensor, axis: usize, centred: bool, weight: &Tensor) -> Result<Tensor> {
    let x = if centred { x.broadcast_sub(&x.mean_keepdim(axis)?)? } else { x.clone() };
    let xh = x.broadcast_div(&(x.sqr()?.mean_keepdim(axis)? + 1e-3)?.sqrt()?)?;
    xh.transpose(axis, 2)?.broadcast_mul(&(weight + 1.0)?)?.transpose(axis, 2)
}

#[test]
fn the_add_and_modulation_for_any_axis_layout_and_way_to_broadcast() -> Result<()> {
    let spreads: [&[usize]; 6] = [&[5], &[4, 1], &[3, 1, 5], &[3, 4, 1], &SHAPE, &[3, 1, 1]];
    for (spread, axis, permuted) in spreads
        .into_iter()
        .flat_map(|at| [(at, 2, false), (at, 1, false), (at, 1, true), (at, 0, true)])
    {
        let leaf = |seed, shape| variable(seed, shape, DType::F64);
        let stored = leaf(0, if permuted { &[3, 5, 4] } else { &SHAPE })?;
        let x = if permuted { stored.transpose(1, 2)? } else { stored.clone() };
        let (branch, weight) = (leaf(1, &SHAPE)?, leaf(2, &SHAPE[axis..=axis])?);
        let (scale, shift, gate) = (leaf(3, spread)?, leaf(4, spread)?, leaf(5, spread)?);
        let total = (&x + branch.broadcast_mul(&gate)?)?;
        let leaves = [&stored, &branch, &weight, &scale, &shift, &gate].map(|leaf| [leaf; 2]);
        for centred in [false, true] {
            let layer = |weight| {
                let new = if centred { LayerNorm::new_no_bias } else { LayerNorm::rms_norm };
                new(weight, 1e-3).with_axis(axis as isize).with_weight_offset(1.0)
            };
            let y = written_out(&total, axis, centred, &weight)?;
            let y = y.broadcast_mul(&(&scale + 1.0)?)?.broadcast_add(&shift)?;
            let extras = Extras::new().scale(&scale).shift(&shift).gate(&gate);
            let found = layer(weight.clone()).forward_after_add(&x, &branch, extras)?;
            assert_same_function(&(found.0 + found.1)?, &(&y + &total)?, &leaves);

            let [x, branch, scale, shift, gate] =
                [&x, &branch, &scale, &shift, &gate].map(Tensor::detach);
            let extras = Extras::new().scale(&scale).shift(&shift).gate(&gate);
            let found = layer(weight.detach()).forward_after_add(&x, &branch, extras)?;
            assert_close(&found.0, &y);
            assert_close(&found.1, &total);
        }
    }
    Ok(())
}

#[test]
fn group_norm_takes_slices_of_one_tensor_as_its_scale_and_shift() -> Result<()> {
    let (x, both) = (variable(0, &SHAPE, DType::F64)?, variable(1, &[3, 8, 1], DType::F64)?);
    let (scale, shift) = (both.narrow(1, 0, 4)?, both.narrow(1, 4, 4)?);
    let layer = group_norm(2, 4, 1e-5, builder(&VarMap::new(), DType::F64))?;
    let expected = layer.forward(&x)?.broadcast_mul(&(&scale + 1.0)?)?.broadcast_add(&shift)?;
    let found = layer.forward_with(&x, Extras::new().scale(&scale).shift(&shift))?;
    assert_same_function(&found, &expected, &[[&x; 2], [&both; 2]]);
    assert!(layer.forward_with(&x, Extras::new().gate(&scale)).is_err());
    Ok(())
}

#[test]
fn eps_as_a_floor_normalises_to_unit_length() -> Result<()> {
    let (x, root) = (Tensor::new(&[[3.0, 4.0], [3e-3, 4e-3]], CPU)?, 0.5f64.sqrt());
    let layer = RmsNorm::new(Tensor::full(root, 2, CPU)?, root).with_eps_as_floor(true);
    assert_close(&layer.forward(&x)?, &Tensor::new(&[[0.6, 0.8], [3e-3, 4e-3]], CPU)?);
    Ok(())
}
