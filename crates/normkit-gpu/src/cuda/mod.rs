//! The CUDA launcher: kernels are compiled by NVRTC, and run in the device's primary context.
//!
//! [`Gpu::cuda`] manages its own memory. A framework runs calls on its own pointers and stream
//! through [`Input::on`](normkit::Input::on) and [`Device::on_stream`]; such a call neither waits,
//! nor copies to the host, nor allocates from CUDA, so a graph can capture it.

pub(crate) mod cache;
mod device;
mod driver;
mod library;
mod nvrtc;
mod search;
mod stream;

use std::ffi::c_void;

use normkit::Result;

pub use self::device::Device;
pub use self::search::{add_search_path, prefer_version};
use self::stream::Stream;
use crate::{Block, Gpu};

/// Supplies a call's scratch and what it keeps for the backward pass: this many bytes, aligned to
/// 256 and ready on the call's stream. A scratch block is dropped while the stream still uses it.
pub type Allocator<'a> = dyn Fn(usize) -> Result<Block> + Sync + 'a;

/// Runs the compilation that it is given, once. That takes a while, so a caller who holds an
/// interpreter's lock can let go of it meanwhile.
pub type Compiling<'a> = dyn Fn(&mut (dyn FnMut() + Send)) + Sync + 'a;

impl Gpu<'static> {
    /// The CUDA [device](Device::get) with this number, on its default stream.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Ok(Self::new(Stream::new(Device::get(ordinal)?, 0, None)))
    }
}

impl Device {
    /// Queues calls on the caller's stream, with working memory from `allocator`. Any kernel is
    /// compiled within `compiling`.
    ///
    /// # Safety
    ///
    /// `stream` must be a `CUstream` of this device's primary context, and the allocator must keep
    /// [its promises](Allocator). A [`Tensor`](crate::Tensor) belongs to the default stream.
    pub unsafe fn on_stream<'a>(
        &'static self,
        stream: *mut c_void,
        allocator: &'a Allocator<'a>,
        compiling: &'a Compiling<'a>,
    ) -> Gpu<'a> {
        let mut stream = Stream::new(self, stream.expose_provenance(), Some(allocator));
        stream.compiling = compiling;
        Gpu::new(stream)
    }
}
