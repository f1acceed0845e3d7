//! What the tests share.

use std::sync::LazyLock;

use candle_core::{DType, Device, Result, Tensor, Var};
use normkit_candle::{VarBuilder, VarMap};

pub const CPU: &Device = &Device::Cpu;

/// Where the test kit's cases run: on the first GPU with the `cuda` feature.
pub static DEVICE: LazyLock<Device> = LazyLock::new(|| Device::cuda_if_available(0).unwrap());

/// candle's switch for higher derivatives, under which the layers run on its own operations.
pub const COMPOSED: &str = "CANDLE_GRAD_DO_NOT_DETACH";

/// Seeded values between -1 and 1.
pub fn random(seed: u64, shape: &[usize], dtype: DType) -> Result<Tensor> {
    let mut random = fastrand::Rng::with_seed(seed);
    let values = (0..shape.iter().product()).map(|_: usize| 2.0 * random.f64() - 1.0);
    Tensor::from_iter(values, CPU)?.reshape(shape)?.to_dtype(dtype)
}

pub fn variable(seed: u64, shape: &[usize], dtype: DType) -> Result<Tensor> {
    Ok(Var::from_tensor(&random(seed, shape, dtype)?)?.into_inner())
}

pub fn builder(variables: &VarMap, dtype: DType) -> VarBuilder<'static> {
    VarBuilder::from_varmap(variables, dtype, CPU)
}

pub fn named(variables: &VarMap) -> Vec<(String, Var)> {
    let mut all: Vec<_> = variables.data().lock().unwrap().clone().into_iter().collect();
    all.sort_by(|(left, _), (right, _)| left.cmp(right));
    all
}

/// Gives every variable seeded values between 0.5 and 1.5.
pub fn randomize(variables: &VarMap) -> Result<()> {
    named(variables).iter().zip(100..).try_for_each(|((_, variable), seed)| {
        variable.set(&random(seed, variable.dims(), variable.dtype())?.affine(0.5, 1.0)?)
    })
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    if tensor.elem_count() == 0 {
        return Vec::new();
    }
    tensor.to_device(CPU).and_then(|at| at.to_dtype(DType::F64)?.flatten_all()?.to_vec1()).unwrap()
}

/// Asserts the same shape and type, and values that agree as far as candle's own sums do.
#[track_caller]
pub fn assert_close(found: &Tensor, expected: &Tensor) {
    assert_eq!((found.dims(), found.dtype()), (expected.dims(), expected.dtype()));
    let tolerance = match found.dtype() {
        DType::F64 => 1e-10,
        DType::F32 => 1e-4,
        DType::F16 => 1e-2,
        _ => 8e-2,
    };
    let scale = values(expected).iter().fold(1.0, |largest, value| value.abs().max(largest));
    for (index, (found, expected)) in values(found).into_iter().zip(values(expected)).enumerate() {
        let close = (found - expected).abs() <= tolerance * scale;
        assert!(close, "[{index}] is {found}, not {expected}");
    }
}

/// Asserts that two outputs agree, and so do their gradients for each pair of variables.
#[track_caller]
pub fn assert_same_function(found: &Tensor, expected: &Tensor, variables: &[[&Tensor; 2]]) {
    assert_close(found, expected);
    let dy = random(7, found.dims(), found.dtype()).unwrap();
    let [ours, theirs] = [found, expected].map(|y| (y * &dy).unwrap().backward().unwrap());
    for [our_variable, their_variable] in variables {
        match (ours.get(our_variable), theirs.get(their_variable)) {
            (Some(found), Some(expected)) => assert_close(found, expected),
            (found, expected) => assert_eq!(found.is_some(), expected.is_some()),
        }
    }
}
