//! Neural-network normalisation, forward and backward, fused with activation and residual.
//!
//! Every norm computes `y = act(weight * xh + bias + residual)`, where
//! `xh = (x - mean) / sqrt(variance + eps)`, on `f32`, `f64`, [`f16`](struct@f16) or [`bf16`] data.
//! The norms differ in which values share a mean and a variance.
//!
//! # Layers
//!
//! A [`Layer`] owns its parameters, their gradients and its running statistics.
//!
//! ```
//! use normkit::{Activation, BatchNorm};
//!
//! let mut layer = BatchNorm::<f32>::new(2)?.with_activation(Activation::Relu);
//! let (x, dy) = ([1.0f32, 10.0, 3.0, 30.0], [1.0f32; 4]);
//! let y = layer.forward(&x, &[2, 2])?;
//! let dx = layer.backward(&x, &dy)?;
//! layer.update(-0.01)?;
//! # assert!(y[0] == 0.0 && (y[3] - 1.0).abs() < 1e-5 && dx.len() == 4);
//! # Ok::<(), normkit::Error>(())
//! ```
//!
//! # Functions over slices
//!
//! A runtime that owns its memory describes the operation with a [`Norm`], names its buffers in a
//! [`Forward`] or [`Backward`], and runs them on an [`Engine`], which holds the threads and the
//! scratch memory.
//!
//! ```
//! use normkit::{Activation, Backward, Engine, Forward, Layout, Norm, Saved};
//!
//! let (x, dy, weight) = (vec![0.5f32; 2 * 8 * 49], vec![1.0f32; 2 * 8 * 49], [1.0f32; 8]);
//! let (mut y, mut dx, mut dweight) = (x.clone(), x.clone(), [0.0f32; 8]);
//! let (mut engine, mut saved) = (Engine::new(), Saved::new());
//!
//! let norm = Norm::group(&[2, 8, 7, 7], Layout::ChannelsFirst, 4)?
//!     .weight(&weight)
//!     .activation(Activation::Silu);
//! norm.forward(&mut engine, Forward::new(&x, &mut y).save(&mut saved))?;
//! norm.backward(&mut engine, Backward::new(&x, &dy, &saved).dx(&mut dx).dweight(&mut dweight))?;
//! # Ok::<(), normkit::Error>(())
//! ```
//!
//! Both fill in the one description of a call, a [`Spec`] and its [`Operands`]. An adapter for a
//! framework's tensors makes that itself.
//!
//! A bad call returns an [`Error`] and changes nothing. On one machine a call gives the same bits
//! on every run, for any number of threads.

pub mod backend;
mod call;
mod cpu;
mod layers;
mod math;
mod ops;
mod problem;

pub use half::{bf16, f16};

pub use call::{
    Collective, Kind, Operand, Operands, Plan, ReplicaGroup, Saved, Spec, Strided, Update,
};
#[cfg(feature = "rayon")]
pub use cpu::Rayon;
pub use cpu::{Engine, Executor, Serial, SimdLevel};
pub use layers::{
    BatchNorm, DataNorm, Extras, GroupNorm, InstanceNorm, Layer, LayerNorm, Parameter, RmsNorm,
    RunningStatistics, SparseBatchNorm, kind,
};
pub use math::{Cost, Costs, Estimator, Moments, Momentum, Noise, Preset, Summary};
pub use ops::{Backward, Folding, Forward, Norm, WeightLayout, fold_into_weights, update};
pub use problem::{Activation, DType, Element, Error, Input, Layout, Output, Result};
