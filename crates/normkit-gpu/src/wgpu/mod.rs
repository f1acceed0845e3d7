//! The portable launcher: WGSL, through wgpu.

mod memory;

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use cubecl::wgpu::wgpu;
use normkit::backend::{Owner, Stored};
use normkit::{DType, Error, Result};
use pollster::block_on;
use wgpu::util::DeviceExt;

use self::memory::Allocation;
use crate::Gpu;
use crate::kernel::{Arguments, Role, Variant, wgsl_source};
use crate::launch::{Block, KernelId, Launch, Launcher, Limits};

/// wgpu does not say how large a GPU is. Too many cubes cost a small one little.
const ASSUMED_PROCESSORS: usize = 128;

/// Room in a binding for the bytes between an aligned start and the first value.
const SLACK: usize = 512;

struct Kernel {
    variant: Variant,
    pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
}

struct Wgpu {
    device: Arc<wgpu::Device>,
    queue: wgpu::Queue,
    name: String,
    limits: wgpu::Limits,
    ids: RefCell<HashMap<Variant, KernelId>>,
    kernels: RefCell<Vec<Kernel>>,
    /// Stands in for a buffer that a kernel has and a launch does not touch.
    unused: wgpu::Buffer,
    /// The launches of the call in hand.
    queued: RefCell<Vec<(KernelId, wgpu::BindGroup, usize)>>,
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::Device(format!("wgpu: {error}"))
}

impl Gpu<'static> {
    /// The most capable GPU that Vulkan, Metal or DX12 offers. The variables `WGPU_BACKEND` and
    /// `WGPU_POWER_PREF` narrow the choice.
    pub fn wgpu() -> Result<Self> {
        let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
        descriptor.backends = wgpu::Backends::PRIMARY;
        let instance = wgpu::Instance::new(descriptor.with_env());
        let power_preference =
            wgpu::PowerPreference::from_env().unwrap_or(wgpu::PowerPreference::HighPerformance);
        let options = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
        let adapter = block_on(instance.request_adapter(&options)).map_err(|error| {
            Error::Device(format!("found no GPU with a Vulkan, Metal or DX12 driver: {error}"))
        })?;
        let (device, queue) = block_on(adapter.request_device(&wgpu::DeviceDescriptor {
            required_features: adapter.features() & wgpu::Features::SHADER_F16,
            required_limits: adapter.limits(),
            ..Default::default()
        }))
        .map_err(failed)?;
        let (info, limits) = (adapter.get_info(), device.limits());
        Ok(Self::new(Wgpu {
            unused: device.create_buffer(&memory::storage(SLACK)),
            device: Arc::new(device),
            queue,
            name: format!("{} ({})", info.name, info.backend),
            limits,
            ids: RefCell::default(),
            kernels: RefCell::default(),
            queued: RefCell::default(),
        }))
    }
}

impl Wgpu {
    /// Runs `work`, and returns the error that wgpu would otherwise panic with.
    fn checked<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let scopes =
            [Internal, OutOfMemory, Validation].map(|kind| self.device.push_error_scope(kind));
        let outcome = work();
        let errors: Vec<_> =
            scopes.into_iter().rev().filter_map(|scope| block_on(scope.pop())).collect();
        errors.first().map_or(Ok(outcome), |error| Err(failed(error)))
    }

    fn compile(&self, variant: Variant, source: String) -> Kernel {
        let entry = |binding: usize, read_only| wgpu::BindGroupLayoutEntry {
            binding: binding as u32,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let buffers = variant.roles().count();
        let entries: Vec<_> = (0..=buffers).map(|index| entry(index, index == buffers)).collect();
        let layout = wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries };
        let layout = self.device.create_bind_group_layout(&layout);
        let module = wgpu::ShaderModuleDescriptor {
            label: None,
            source: wgpu::ShaderSource::Wgsl(source.into()),
        };
        // SAFETY: the kernels' loops end and their indices stay within the checked sizes.
        let module = unsafe {
            self.device.create_shader_module_trusted(module, wgpu::ShaderRuntimeChecks::unchecked())
        };
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(&variant.name()),
            layout: Some(&self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                bind_group_layouts: &[Some(&layout)],
                ..Default::default()
            })),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        Kernel { variant, pipeline, layout }
    }

    /// A binding must start on the device's alignment, so the kernel is told where index 0 lies.
    fn bind(&self, kernel: &Kernel, launch: &Launch) -> wgpu::BindGroup {
        // CubeCL's own word for each buffer follows, which no kernel reads.
        let mut words = [0u32; Arguments::WORDS + Role::ALL.len() + 2];
        launch.arguments.write(&mut words, |size| size as u32, |number| (number as f32).to_bits());
        let alignment = self.limits.min_storage_buffer_offset_alignment as usize;
        let mut entries = Vec::new();
        for role in kernel.variant.roles() {
            let bound = launch.bindings[role as usize].as_ref().filter(|at| !at.reach.is_empty());
            let resource = bound.map_or(self.unused.as_entire_binding(), |binding| {
                let start = (binding.address + binding.reach.start) / alignment * alignment;
                let end = (binding.address + binding.reach.end).next_multiple_of(memory::GRAIN);
                let origin =
                    (binding.address as i64 - start as i64) / kernel.variant.bytes(role) as i64;
                words[Arguments::FIRST_ORIGIN + role as usize] = origin as u32;
                wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                    buffer: Allocation::buffer(binding.owner),
                    offset: start as u64,
                    size: wgpu::BufferSize::new((end - start) as u64),
                })
            });
            entries.push(wgpu::BindGroupEntry { binding: entries.len() as u32, resource });
        }
        let scalars = self.device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
            label: None,
            contents: bytemuck::cast_slice(&words),
            usage: wgpu::BufferUsages::STORAGE,
        });
        let resource = scalars.as_entire_binding();
        entries.push(wgpu::BindGroupEntry { binding: entries.len() as u32, resource });
        let group =
            wgpu::BindGroupDescriptor { label: None, layout: &kernel.layout, entries: &entries };
        self.device.create_bind_group(&group)
    }

    fn submit(&self, record: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<()> {
        self.checked(|| {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            record(&mut encoder);
            self.queue.submit([encoder.finish()]);
        })
    }
}

impl Launcher for Wgpu {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn limits(&self) -> Limits {
        let binding = usize::try_from(self.limits.max_storage_buffer_binding_size);
        let binding_bytes = binding.unwrap_or(usize::MAX).min(1 << 31) - SLACK;
        Limits::new(ASSUMED_PROCESSORS, binding_bytes)
    }

    fn is_portable(&self) -> bool {
        true
    }

    fn identity(&self) -> usize {
        Arc::as_ptr(&self.device).addr()
    }

    fn owns(&self, owner: &Owner) -> bool {
        owner.downcast_ref::<Allocation>().is_some_and(|at| Arc::ptr_eq(&at.device, &self.device))
    }

    fn computes_with(&self, stored: Stored) -> bool {
        match stored {
            Stored::Float(DType::F16) => {
                self.device.features().contains(wgpu::Features::SHADER_F16)
            }
            Stored::Float(dtype) => dtype == DType::F32,
            _ => true,
        }
    }

    fn load(&self, variant: &Variant) -> Result<KernelId> {
        if let Some(&id) = self.ids.borrow().get(variant) {
            return Ok(id);
        }
        let source = wgsl_source(*variant)?;
        let kernel = self.checked(|| self.compile(*variant, source))?;
        let mut kernels = self.kernels.borrow_mut();
        self.ids.borrow_mut().insert(*variant, kernels.len());
        kernels.push(kernel);
        Ok(kernels.len() - 1)
    }

    fn launch(&self, kernel: KernelId, launch: &Launch) -> Result<()> {
        let group = self.checked(|| self.bind(&self.kernels.borrow()[kernel], launch));
        // A call that fails part of the way runs none of its launches.
        let group = group.inspect_err(|_| self.queued.borrow_mut().clear())?;
        self.queued.borrow_mut().push((kernel, group, launch.cubes));
        Ok(())
    }

    fn flush(&self) -> Result<()> {
        let (kernels, most) =
            (self.kernels.borrow(), self.limits.max_compute_workgroups_per_dimension);
        self.submit(|encoder| {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for (kernel, group, cubes) in self.queued.take() {
                let rows = cubes.div_ceil(most as usize);
                pass.set_pipeline(&kernels[kernel].pipeline);
                pass.set_bind_group(0, &group, &[]);
                pass.dispatch_workgroups(cubes.div_ceil(rows) as u32, rows as u32, 1);
            }
        })
    }

    fn allocate(&self, bytes: usize) -> Result<Block> {
        memory::allocate(self, bytes)
    }

    fn write(&self, to: &Block, bytes: &[u8]) -> Result<()> {
        memory::write(self, to, bytes)
    }

    /// wgpu hands out buffers of zeros, and only fresh ones are cleared.
    fn clear(&self, _: &Block, _: usize) -> Result<()> {
        Ok(())
    }

    fn read(&self, from: &Block, bytes: &mut [u8]) -> Result<()> {
        memory::read(self, from, bytes)
    }

    fn copy(&self, from: &Block, to: &Block, bytes: usize) -> Result<()> {
        let [from, to] = [from, to].map(|block| Allocation::buffer(&*block.owner));
        let bytes = bytes.next_multiple_of(memory::GRAIN) as u64;
        self.submit(|encoder| encoder.copy_buffer_to_buffer(from, 0, to, 0, bytes))
    }

    fn synchronize(&self) -> Result<()> {
        self.device.poll(wgpu::PollType::wait_indefinitely()).map(drop).map_err(failed)
    }
}
