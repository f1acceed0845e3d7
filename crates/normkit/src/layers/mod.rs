//! Layers that own their parameters, gradients and running state.

mod extras;
pub mod kind;
mod layer;
mod parameter;
mod step;

pub use extras::{Extras, ExtrasOf};
pub use layer::{Layer, RunningStatistics};
pub use parameter::Parameter;

/// BatchNorm, with running statistics.
///
/// ```
/// use normkit::{Activation, BatchNorm};
///
/// let mut layer = BatchNorm::<f32>::new(8)?.with_activation(Activation::Relu);
/// let x = vec![1.0f32; 4 * 8 * 7 * 7];
/// layer.forward(&x, &[4, 8, 7, 7])?;
/// layer.training = false;
/// let y = layer.forward(&x, &[4, 8, 7, 7])?;
/// # assert!(y[0] > 0.9);
/// # Ok::<(), normkit::Error>(())
/// ```
pub type BatchNorm<P = f32> = Layer<kind::Batch, P>;

/// BatchNorm over `[active sites, planes]`, as SparseConvNet has it.
///
/// ```
/// let mut layer = normkit::SparseBatchNorm::<f32>::leaky_relu(2)?.with_noise(0.1, 7);
/// for sites in [3, 0, 1] {
///     let y = layer.forward(&vec![1.0f32; sites * 2], &[sites, 2])?;
///     assert_eq!(y.len(), sites * 2);
/// }
/// # Ok::<(), normkit::Error>(())
/// ```
pub type SparseBatchNorm<P = f32> = Layer<kind::Sparse, P>;

/// Paddle's DataNorm. A training call updates the summary after computing its output.
///
/// ```
/// let mut layer = normkit::DataNorm::<f32>::new(2)?;
/// assert_eq!(layer.forward(&[1.0f32, 2.0], &[1, 2])?, [1.0, 2.0]);
/// assert_eq!(layer.kind.summary.batch_sum, [1.0, 2.0]);
/// # Ok::<(), normkit::Error>(())
/// ```
pub type DataNorm<P = f32> = Layer<kind::Data, P>;

/// GroupNorm.
///
/// ```
/// let mut layer = normkit::GroupNorm::<f32>::new(1, 2)?.with_eps(0.0);
/// assert_eq!(layer.forward(&[1.0f32, 3.0], &[1, 2])?, [-1.0, 1.0]);
/// # Ok::<(), normkit::Error>(())
/// ```
pub type GroupNorm<P = f32> = Layer<kind::Group, P>;

/// InstanceNorm. As in PyTorch, it has neither parameters nor running statistics unless asked.
///
/// ```
/// let mut layer = normkit::InstanceNorm::<f32>::new(1)?.with_eps(0.0).with_affine(true);
/// assert_eq!(layer.forward(&[1.0f32, 3.0], &[1, 1, 2])?, [-1.0, 1.0]);
/// # Ok::<(), normkit::Error>(())
/// ```
pub type InstanceNorm<P = f32> = Layer<kind::Instance, P>;

/// LayerNorm.
///
/// ```
/// let mut layer = normkit::LayerNorm::<f32>::new(&[2])?.with_eps(0.0);
/// assert_eq!(layer.forward(&[1.0f32, 3.0], &[2])?, [-1.0, 1.0]);
/// # Ok::<(), normkit::Error>(())
/// ```
pub type LayerNorm<P = f32> = Layer<kind::Trailing<true>, P>;

/// RMSNorm, with a weight and no bias. As in PyTorch, `eps` starts as the machine epsilon of `f32`,
/// or of `f64` for parameters of that type.
///
/// ```
/// let mut layer = normkit::RmsNorm::<f32>::new(&[2])?.with_eps(0.0);
/// assert_eq!(layer.forward(&[-2.0f32, 2.0], &[2])?, [-1.0, 1.0]);
/// # Ok::<(), normkit::Error>(())
/// ```
pub type RmsNorm<P = f32> = Layer<kind::Trailing<false>, P>;
