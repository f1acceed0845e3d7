//! normkit on GPUs: CUDA with the `cuda` feature, and Vulkan, Metal and DX12 with `wgpu`.
//!
//! A call is described as for the CPU, by a [`Norm`](normkit::Norm) and a
//! [`Forward`](normkit::Forward) or [`Backward`](normkit::Backward), but names [`Tensor`]s and
//! runs on a [`Gpu`]. Calls are queued in order and return at once; [`Gpu::download`] waits.
//!
//! ```no_run
//! # #[cfg(feature = "wgpu")] {
//! use normkit::{Activation, Backward, DType, Forward, Norm, Saved};
//! use normkit_gpu::{Extras, Gpu};
//!
//! let (gpu, mut saved) = (Gpu::wgpu()?, Saved::new());
//! let (x, dy) = (gpu.upload(&[1.0f32, 10.0, 3.0, 30.0])?, gpu.upload(&[1.0f32; 4])?);
//! let weight = gpu.upload(&[2.0f32, 2.0])?;
//! let (mut y, mut dx) = (gpu.zeros(4, DType::F32)?, gpu.zeros(4, DType::F32)?);
//!
//! let norm = Norm::sparse(2, 2)?.weight(&weight).activation(Activation::Relu);
//! gpu.forward(&norm, Forward::new(&x, &mut y).save(&mut saved), Extras::default())?;
//! gpu.backward(&norm, Backward::new(&x, &dy, &saved).dx(&mut dx), Extras::default())?;
//! assert_eq!(gpu.download::<f32>(&y)?[0], 0.0);
//! # }
//! # Ok::<(), normkit::Error>(())
//! ```

#![cfg(any(feature = "cuda", feature = "wgpu"))]

mod collective;
#[cfg(feature = "cuda")]
pub mod cuda;
mod extras;
mod gpu;
mod kernel;
mod launch;
mod pass;
mod schedule;
#[cfg(feature = "cuda")]
mod self_test;
mod tensor;
#[cfg(any(test, feature = "testing"))]
#[doc(hidden)]
pub mod testing;
#[cfg(feature = "wgpu")]
mod wgpu;

pub use collective::Collective;
pub use extras::{DeviceSummary, Extras};
pub use gpu::Gpu;
pub use launch::Block;
pub use normkit::backend::Stored;
pub use pass::{saved_bias, saved_statistics};
pub use tensor::{Integers, Tensor, Value};
