//! What normkit's own tests and its `check` command need.

#[cfg(feature = "cuda")]
pub(crate) mod dry_run;
#[cfg(all(test, feature = "cuda"))]
mod machine_code;

use crate::Gpu;
pub use crate::launch::Limits;

/// The facts that decide how a GPU's work is cut up.
pub fn limits(gpu: &Gpu) -> Limits {
    gpu.limits
}

/// Cuts work up as for another device, so that small tests reach the schedules of large tensors. A
/// binding never grows beyond the device's own limit.
pub fn set_limits(gpu: &mut Gpu, limits: Limits) {
    let binding_bytes = limits.binding_bytes.max(1024).min(gpu.launcher.limits().binding_bytes);
    let processors = limits.processors.clamp(1, 1 << 16);
    gpu.limits = Limits { processors, binding_bytes, ..limits };
}

/// A stand-in for a CUDA device of this compute capability, such as 90, which needs only NVRTC. It
/// compiles the kernels that its calls need and runs none, so all that it downloads is zeros.
#[cfg(feature = "cuda")]
pub fn compile_only(capability: u32) -> normkit::Result<Gpu<'static>> {
    let compiler = crate::cuda::cache::Compiler::new(capability, u32::MAX)?;
    Ok(Gpu::new(dry_run::DryRun {
        name: format!("NVRTC for sm_{capability}"),
        on_load: move |variant: &_| compiler.binary(variant).map(drop),
        on_launch: |_: &_, _: &crate::launch::Launch| {},
        kernels: Default::default(),
    }))
}
