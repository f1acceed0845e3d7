//! Launches, allocations and copies on one CUDA stream.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use normkit::backend::Owner;
use normkit::{Error, Result};

use super::device::{Device, Function};
use super::driver::{Handle, OUT_OF_MEMORY};
use super::{Allocator, Compiling};
use crate::kernel::{Arguments, Role, Variant};
use crate::launch::{Block, KernelId, Launch, Launcher, Limits};

pub struct Stream<'a> {
    device: &'static Device,
    handle: Handle,
    allocator: Option<&'a Allocator<'a>>,
    pub compiling: &'a Compiling<'a>,
}

/// Memory that belongs to a stream.
struct Allocation {
    device: &'static Device,
    stream: Handle,
    address: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Self { device, stream, address } = *self;
        // SAFETY: the address came from the matching function, and is freed after its uses.
        // An error here has no one to go to, and the next call will meet it too.
        let _ = device.call(|at| unsafe {
            let Some(free) = at.free.filter(|_| !device.has_pools) else {
                return (at.free_in_order)(address, stream);
            };
            (at.synchronize)(stream);
            free(address)
        });
    }
}

impl<'a> Stream<'a> {
    pub fn new(
        device: &'static Device,
        handle: Handle,
        allocator: Option<&'a Allocator<'a>>,
    ) -> Self {
        Self { device, handle, allocator, compiling: &|compile| compile() }
    }
}

impl Launcher for Stream<'_> {
    fn name(&self) -> String {
        self.device.name.clone()
    }

    fn limits(&self) -> Limits {
        Limits::new(self.device.processors, usize::MAX)
    }

    fn identity(&self) -> usize {
        ptr::from_ref(self.device).addr()
    }

    fn owns(&self, owner: &Owner) -> bool {
        let allocated = || owner.downcast_ref::<Allocation>().map(|allocation| allocation.device);
        owner.downcast_ref::<Device>().or_else(allocated).is_some_and(|at| ptr::eq(at, self.device))
    }

    fn load(&self, variant: &Variant) -> Result<KernelId> {
        let (device, mut kernel) = (self.device, self.device.find(variant).map(Ok));
        if kernel.is_none() {
            (self.compiling)(&mut || kernel = Some(device.load(variant)));
        }
        kernel.unwrap_or_else(|| Err(Error::invalid("compiling", "one that compiles", "another")))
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
        let (cubes, threads, stream) = (launch.cubes as u32, Variant::THREADS, self.handle);
        let (parameters, extra) = (parameters.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the parameters are the kernel's, and the pass has checked all sizes against the
        // regions, whose makers promised that they are valid.
        self.device.call(|at| unsafe {
            (at.launch)(handle, cubes, 1, 1, threads, 1, 1, shared_bytes, stream, parameters, extra)
        })
    }

    fn allocate(&self, bytes: usize) -> Result<Block> {
        let (device, stream, mut address) = (self.device, self.handle, 0);
        // SAFETY: each writes only `address`.
        let status = device.status_of(|at| unsafe {
            match at.allocate.filter(|_| !device.has_pools) {
                None => (at.allocate_in_order)(&raw mut address, bytes.max(1), stream),
                Some(allocate) => allocate(&raw mut address, bytes.max(1)),
            }
        })?;
        if status == OUT_OF_MEMORY {
            return Err(Error::OutOfMemory { bytes });
        }
        device.driver.check(status)?;
        let owner = Arc::new(Allocation { device, stream, address });
        Ok(Block { owner, address: address as usize })
    }

    fn borrow(&self, bytes: usize) -> Option<Result<Block>> {
        self.allocator.map(|allocator| allocator(bytes))
    }

    fn write(&self, to: &Block, bytes: &[u8]) -> Result<()> {
        let (to, from, len) = (to.address as u64, bytes.as_ptr(), bytes.len());
        // SAFETY: the block has that many bytes, and the wait below outlasts the copy.
        self.device.call(|at| unsafe { (at.upload)(to, from, len, self.handle) })?;
        self.synchronize()
    }

    fn clear(&self, block: &Block, bytes: usize) -> Result<()> {
        // SAFETY: the block has that many bytes.
        self.device.call(|at| unsafe { (at.fill)(block.address as u64, 0, bytes, self.handle) })
    }

    fn read(&self, from: &Block, bytes: &mut [u8]) -> Result<()> {
        let (to, from, len) = (bytes.as_mut_ptr(), from.address as u64, bytes.len());
        // SAFETY: the block has that many bytes, and the wait below outlasts the copy.
        self.device.call(|at| unsafe { (at.download)(to, from, len, self.handle) })?;
        self.synchronize()
    }

    fn copy(&self, from: &Block, to: &Block, bytes: usize) -> Result<()> {
        let (to, from) = (to.address as u64, from.address as u64);
        // SAFETY: both blocks have that many bytes.
        self.device.call(|at| unsafe { (at.copy)(to, from, bytes, self.handle) })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is valid.
        self.device.call(|at| unsafe { (at.synchronize)(self.handle) })
    }
}
