//! Turning a variant into source text. Every call of CubeCL's compilers is here.

use cubecl::Compiler;
use cubecl::ir::{
    DeviceIdentity, DeviceProperties, HardwareProperties, MemoryDeviceProperties, TargetProperties,
};
use cubecl::prelude::*;
use cubecl::profile::TimingMethod;
use normkit::{Error, Result};

use super::{Job, Variant, access, backward, band, forward, merge, summary};

/// The kernels' own source, which tells a cached binary from a stale one.
#[cfg(feature = "cuda")]
pub const SOURCES: &[&str] = &[
    include_str!("abi.rs"),
    include_str!("access.rs"),
    include_str!("activation.rs"),
    include_str!("backward.rs"),
    include_str!("band.rs"),
    include_str!("coefficients.rs"),
    include_str!("emit.rs"),
    include_str!("forward.rs"),
    include_str!("merge.rs"),
    include_str!("moments.rs"),
    include_str!("ptx.rs"),
    include_str!("ragged.rs"),
    include_str!("running.rs"),
    include_str!("summary.rs"),
    include_str!("team.rs"),
    include_str!("unit.rs"),
    include_str!("variant.rs"),
];

/// CubeCL wants a device described. The kernels depend on nothing in it but its types.
fn properties() -> DeviceProperties {
    let hardware = HardwareProperties {
        load_width: 128,
        vector_register_count: None,
        plane_size_min: 32,
        plane_size_max: 32,
        max_bindings: 32,
        max_shared_memory_size: 48 << 10,
        max_cube_count: (65535, 65535, 1),
        max_units_per_cube: 1024,
        max_cube_dim: (1024, 1, 1),
        num_streaming_multiprocessors: None,
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: None,
        last_level_cache_size: None,
        max_vector_size: VectorSize::MAX,
        cube_mma_reserved_shared_memory: 0,
    };
    let identity = DeviceIdentity { name: "any".into(), fingerprint: "any".into(), physical: None };
    let memory = MemoryDeviceProperties::new(u64::MAX, 256);
    DeviceProperties::new(Default::default(), memory, hardware, TimingMethod::Device, identity)
}

fn define(v: Variant, properties: &DeviceProperties) -> KernelDefinition {
    let addresses = if v.portable { AddressType::U32 } else { AddressType::U64 };
    let cube = *CubeDim::new_1d(Variant::THREADS);
    let settings = KernelSettings::new(cube, ExecutionMode::Unchecked, addresses);
    let mut builder = KernelBuilder::new(settings.kernel_name(v.name()));
    builder.runtime_properties(TargetProperties::default());
    builder.device_properties(properties);
    access::declare(&mut builder, v);
    let body = match v.job {
        Job::Forward => forward::forward::expand,
        Job::Backward if v.is_banded() => band::band::expand,
        Job::Backward => backward::backward::expand,
        Job::MergeMoments | Job::MergeSums | Job::MergeModulation | Job::Track => {
            merge::merge::expand
        }
        Job::Average => merge::average::expand,
        Job::Absorb => summary::absorb::expand,
    };
    body(&builder.scope, v);
    builder.build()
}

fn failed(v: Variant, error: impl std::fmt::Display) -> Error {
    Error::Device(format!("cannot translate the kernel {v:?}: {error}"))
}

/// CUDA C++, and the bytes of shared memory that a cube needs.
#[cfg(feature = "cuda")]
pub fn cuda_source(v: Variant, capability: u32) -> Result<(String, usize)> {
    use cubecl_cpp::shared::{CompilationOptions, CppCompiler};

    let v = Variant { rounds_pairs: capability >= 80, ..v };
    let (mut options, mut properties) = (CompilationOptions::default(), properties());
    options.supports_features.grid_constants = true;
    cubecl_cpp::register_supported_types(&mut properties);
    let mut compiler = CppCompiler::<cubecl_cpp::target::Cuda>::default();
    let kernel = compiler.compile(define(v, &properties), &options).map_err(|e| failed(v, e))?;
    // CubeCL has no setting for the second bound.
    let bounds = format!("__launch_bounds__({}", Variant::THREADS);
    let source = kernel.source.replacen(&bounds, &format!("{bounds}, {}", v.resident), 1);
    // Nor one for buffers that alias, without which a load could move behind a store.
    let source = if v.in_place { source.replace("__restrict__", "") } else { source };
    Ok((source, kernel.shared_memory_size))
}

/// WGSL. The buffers' bindings are numbered in order, and the scalars' comes after them.
#[cfg(feature = "wgpu")]
pub fn wgsl_source(v: Variant) -> Result<String> {
    let shader = cubecl::wgpu::WgslCompiler.compile(define(v, &properties()), &Default::default());
    Ok(shader.map_err(|error| failed(v, error))?.to_string())
}
