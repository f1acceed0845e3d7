//! candle-nn with faster normalisation layers, whose gradients are never cut.
//!
//! The crate re-exports all of `candle_nn` and replaces its norms, so changing the crate's name in
//! a `use` line is the whole migration.
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use normkit_candle::{Activation, Extras, VarBuilder, VarMap, batch_norm};
//!
//! let variables = VarMap::new();
//! let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
//! let norm = batch_norm(8, 1e-5, vb.pp("bn"))?.with_activation(Activation::Relu);
//!
//! let x = Tensor::randn(0f32, 1.0, (4, 8, 7, 7), &Device::Cpu)?;
//! let y = norm.forward_with(&x, Extras::new().residual(&x), true)?;
//! let gradients = y.sum_all()?.backward()?;
//! # assert!(gradients.get(norm.weight_and_bias().unwrap().0).is_some());
//! # Ok::<(), candle_core::Error>(())
//! ```

pub mod batch_norm;
mod call;
mod composed;
mod data_norm;
mod derivatives;
mod error;
mod fold;
mod fused;
mod fusion;
pub mod group_norm;
mod instance_norm;
pub mod layer_norm;
pub mod ops;
mod recipe;
mod run;
mod sparse_batch_norm;

pub use candle_nn::*;
pub use normkit::{self, Layout, Summary};

pub use batch_norm::{BatchNorm, batch_norm};
pub use call::Extras;
pub use data_norm::{DataNorm, DataNormConfig, data_norm};
pub use fold::Foldable;
pub use fusion::Fusion;
pub use group_norm::{GroupNorm, group_norm};
pub use instance_norm::{InstanceNorm, InstanceNormConfig, instance_norm};
pub use layer_norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use sparse_batch_norm::{SparseBatchNorm, SparseBatchNormConfig, sparse_batch_norm};
