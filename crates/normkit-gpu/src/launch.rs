//! What a back end does for the passes: it holds memory, and compiles and launches kernels.

use std::ops::Range;
use std::sync::Arc;

use normkit::Result;
use normkit::backend::{Owner, Stored};

use crate::kernel::{Arguments, Role, Variant};

/// An estimate, which no device has confirmed.
const LAUNCH_KILOBYTES: usize = 56;

/// The facts about a device that decide how work is cut up.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Multiprocessors to keep busy.
    pub processors: usize,
    /// The bytes that one cube streams in the time of the two more launches that a split costs.
    pub launch_bytes: usize,
    /// The most bytes of one tensor that one launch can reach.
    pub binding_bytes: usize,
}

impl Limits {
    pub(crate) fn new(processors: usize, binding_bytes: usize) -> Self {
        Self { processors, launch_bytes: LAUNCH_KILOBYTES << 10, binding_bytes }
    }
}

/// Device memory, which lasts as long as its owner.
#[derive(Clone, Debug)]
pub struct Block {
    /// What frees it when dropped.
    pub owner: Arc<Owner>,
    /// Where it starts.
    pub address: usize,
}

/// The memory behind one of a kernel's buffers.
#[derive(Clone)]
#[cfg_attr(not(feature = "wgpu"), expect(dead_code, reason = "CUDA needs only the address"))]
pub struct Binding<'a> {
    pub owner: &'a Owner,
    /// Where index 0 is.
    pub address: usize,
    /// The bytes from there on that the launch touches.
    pub reach: Range<usize>,
}

/// Everything that a kernel is given.
#[derive(Clone)]
pub struct Launch<'a> {
    pub bindings: [Option<Binding<'a>>; Role::ALL.len()],
    pub arguments: Arguments,
    pub cubes: usize,
}

impl Launch<'_> {
    pub fn new() -> Self {
        Self { bindings: [const { None }; Role::ALL.len()], arguments: Arguments::new(), cubes: 0 }
    }
}

/// A compiled kernel, as its launcher numbers them.
pub type KernelId = usize;

pub trait Launcher {
    fn name(&self) -> String;

    fn limits(&self) -> Limits;

    /// Whether its kernels are WGSL.
    fn is_portable(&self) -> bool {
        false
    }

    /// Tells one device from another.
    fn identity(&self) -> usize;

    /// Whether memory with this owner is on this device.
    fn owns(&self, owner: &Owner) -> bool;

    /// Whether kernels can read and write tensors of this type.
    fn computes_with(&self, _: Stored) -> bool {
        true
    }

    /// Compiles a kernel, unless it has been.
    fn load(&self, variant: &Variant) -> Result<KernelId>;

    /// Queues a launch of at least one cube.
    fn launch(&self, kernel: KernelId, launch: &Launch) -> Result<()>;

    /// Ends a call: what it queued must start without more being asked.
    fn flush(&self) -> Result<()> {
        Ok(())
    }

    /// Memory for a tensor.
    fn allocate(&self, bytes: usize) -> Result<Block>;

    /// Memory for scratch or for a record, if the caller supplies that.
    fn borrow(&self, _bytes: usize) -> Option<Result<Block>> {
        None
    }

    fn write(&self, to: &Block, bytes: &[u8]) -> Result<()>;

    fn clear(&self, block: &Block, bytes: usize) -> Result<()>;

    /// Waits for what is queued, and then reads.
    fn read(&self, from: &Block, bytes: &mut [u8]) -> Result<()>;

    fn copy(&self, from: &Block, to: &Block, bytes: usize) -> Result<()>;

    fn synchronize(&self) -> Result<()>;
}
