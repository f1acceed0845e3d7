//! The CUDA launcher: kernels are compiled by NVRTC, and run in the device's primary context.
//!
//! [`Gpu::cuda`] manages its own memory. A framework runs calls on its own pointers and stream
//! through [`Device::region`] and [`Device::on_stream`]; such a call neither waits, nor copies to
//! the host, nor allocates from CUDA, so a graph can capture it.

mod cache;
mod device;
mod nvrtc;
mod rehearsal;

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;
use normkit::Input;
use normkit::Result;
use normkit::backend::{Owner, Stored};

pub use self::device::Device;
use self::device::{Function, check};
pub use self::nvrtc::add_search_path;
use crate::Gpu;
use crate::kernel::{Arguments, Role, Variant};
use crate::launch::{Block, KernelId, Launch, Launcher, Limits};

/// Supplies a call's scratch and what it keeps for the backward pass: this many bytes, aligned to
/// 256 and ready on the call's stream. A scratch block is dropped while the stream still uses it.
pub type Allocator<'a> = dyn Fn(usize) -> Result<Block> + Sync + 'a;

struct Stream<'a> {
    device: &'static Device,
    handle: usize,
    allocator: Option<&'a Allocator<'a>>,
}

/// Memory of the default stream.
struct Allocation {
    device: &'static Device,
    address: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address came from `cuMemAllocAsync`, and the stream frees it after its uses.
        // An error here has no one to go to, and the next call will meet it too.
        let _ = self.device.call(|| unsafe { sys::cuMemFreeAsync(self.address, ptr::null_mut()) });
    }
}

impl Gpu<'static> {
    /// The CUDA device with this number, on its default stream.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Ok(Self::new(Stream { device: Device::get(ordinal)?, handle: 0, allocator: None }))
    }

    /// A stand-in for a CUDA device of this compute capability, such as 90, which needs only NVRTC.
    /// It compiles the kernels that its calls need and runs none, so all that it downloads is zeros.
    pub fn cuda_compiler(capability: u32) -> Result<Self> {
        Ok(Self::new(rehearsal::Rehearsal::new(capability)?))
    }
}

impl Device {
    /// Describes the caller's memory.
    ///
    /// # Safety
    ///
    /// `address` must be that of `len` aligned values on this device. They must stay valid until
    /// the calls that are given them have run.
    pub unsafe fn region(
        &'static self,
        address: usize,
        len: usize,
        stored: Stored,
    ) -> Input<'static> {
        // SAFETY: the caller's promise.
        unsafe { Input::on(Some(self), std::ptr::without_provenance(address), len, stored) }
    }

    /// Queues calls on the caller's stream, with working memory from `allocator`.
    ///
    /// # Safety
    ///
    /// `stream` must be a `CUstream` of this device's primary context, and the allocator must keep
    /// [its promises](Allocator). A [`Tensor`](crate::Tensor) belongs to the default stream.
    pub unsafe fn on_stream<'a>(
        &'static self,
        stream: *mut c_void,
        allocator: &'a Allocator<'a>,
    ) -> Gpu<'a> {
        Gpu::new(Stream {
            device: self,
            handle: stream.expose_provenance(),
            allocator: Some(allocator),
        })
    }
}

impl Stream<'_> {
    fn raw(&self) -> sys::CUstream {
        ptr::with_exposed_provenance_mut(self.handle)
    }
}

impl Launcher for Stream<'_> {
    fn name(&self) -> String {
        self.device.name.clone()
    }

    fn limits(&self) -> Limits {
        Limits::new(self.device.processors, usize::MAX)
    }

    fn is_portable(&self) -> bool {
        false
    }

    fn identity(&self) -> usize {
        ptr::from_ref(self.device).addr()
    }

    fn owns(&self, owner: &Owner) -> bool {
        let allocated = || owner.downcast_ref::<Allocation>().map(|allocation| allocation.device);
        owner.downcast_ref::<Device>().or_else(allocated).is_some_and(|at| ptr::eq(at, self.device))
    }

    fn computes_with(&self, _: Stored) -> bool {
        true
    }

    fn load(&self, variant: &Variant) -> Result<KernelId> {
        self.device.load(variant)
    }

    fn launch(&self, kernel: KernelId, launch: &Launch) -> Result<()> {
        const BUFFERS: usize = Role::ALL.len();
        let Function { handle, variant, shared_bytes } = self.device.function(kernel);
        // A pointer for each buffer, and then one structure: the scalars, and a word of CubeCL's
        // own for each buffer, which no kernel reads.
        let mut words = [0u64; BUFFERS + Arguments::FIRST_ORIGIN + BUFFERS];
        for (word, binding) in words.iter_mut().zip(&launch.bindings) {
            *word = binding.as_ref().map_or(0, |binding| binding.address as u64);
        }
        launch.arguments.write(&mut words[BUFFERS..], |size| size, f64::to_bits);
        let first = words.as_mut_ptr();
        let mut parameters = [first.wrapping_add(BUFFERS).cast::<c_void>(); BUFFERS + 1];
        for (parameter, role) in parameters.iter_mut().zip(variant.roles()) {
            *parameter = first.wrapping_add(role as usize).cast();
        }
        let (function, cubes) = (ptr::with_exposed_provenance_mut(handle), launch.cubes as u32);
        // SAFETY: the parameters are the kernel's, and the pass has checked all sizes against the
        // regions, whose makers promised that they are valid.
        self.device.call(|| unsafe {
            let (stream, parameters) = (self.raw(), parameters.as_mut_ptr());
            sys::cuLaunchKernel(
                function,
                cubes,
                1,
                1,
                variant.threads,
                1,
                1,
                shared_bytes,
                stream,
                parameters,
                ptr::null_mut(),
            )
        })
    }

    fn allocate(&self, bytes: usize) -> Result<Block> {
        let mut address = 0;
        // SAFETY: it writes only `address`.
        let allocate =
            || unsafe { sys::cuMemAllocAsync(&raw mut address, bytes.max(1), ptr::null_mut()) };
        match self.device.in_context(allocate)? {
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                return Err(normkit::Error::OutOfMemory { bytes });
            }
            status => check(status)?,
        }
        let owner = Arc::new(Allocation { device: self.device, address });
        Ok(Block { owner, address: address as usize })
    }

    fn borrow(&self, bytes: usize) -> Option<Result<Block>> {
        self.allocator.map(|allocator| allocator(bytes))
    }

    fn write(&self, to: &Block, bytes: &[u8]) -> Result<()> {
        // SAFETY: the block has that many bytes, and the wait below outlasts the copy.
        self.device.call(|| unsafe {
            sys::cuMemcpyHtoDAsync_v2(
                to.address as u64,
                bytes.as_ptr().cast(),
                bytes.len(),
                self.raw(),
            )
        })?;
        self.synchronize()
    }

    fn clear(&self, block: &Block, bytes: usize) -> Result<()> {
        // SAFETY: the block has that many bytes.
        self.device
            .call(|| unsafe { sys::cuMemsetD8Async(block.address as u64, 0, bytes, self.raw()) })
    }

    fn read(&self, from: &Block, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the block has that many bytes, and the wait below outlasts the copy.
        self.device.call(|| unsafe {
            sys::cuMemcpyDtoHAsync_v2(
                bytes.as_mut_ptr().cast(),
                from.address as u64,
                bytes.len(),
                self.raw(),
            )
        })?;
        self.synchronize()
    }

    fn copy(&self, from: &Block, to: &Block, bytes: usize) -> Result<()> {
        // SAFETY: both blocks have that many bytes.
        self.device.call(|| unsafe {
            sys::cuMemcpyDtoDAsync_v2(to.address as u64, from.address as u64, bytes, self.raw())
        })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is valid.
        self.device.call(|| unsafe { sys::cuStreamSynchronize(self.raw()) })
    }
}
