//! wgpu's buffers.

use std::sync::{Arc, mpsc};

use cubecl::wgpu::wgpu::{self, BufferUsages};
use normkit::backend::Owner;
use normkit::{Error, Result};

use super::{Wgpu, failed};
use crate::launch::{Block, Launcher};

/// Buffers, bindings and copies have a multiple of this many bytes.
pub const GRAIN: usize = 4;

pub struct Allocation {
    buffer: wgpu::Buffer,
    pub device: Arc<wgpu::Device>,
}

impl Allocation {
    /// The buffer behind memory that the launcher [owns](Launcher::owns).
    pub fn buffer(owner: &Owner) -> &wgpu::Buffer {
        &owner.downcast_ref::<Self>().expect("memory of this device").buffer
    }
}

pub fn storage(bytes: usize) -> wgpu::BufferDescriptor<'static> {
    wgpu::BufferDescriptor {
        label: None,
        size: bytes.max(1).next_multiple_of(GRAIN) as u64,
        usage: BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
        mapped_at_creation: false,
    }
}

pub(super) fn allocate(gpu: &Wgpu, bytes: usize) -> Result<Block> {
    let most = gpu.limits.max_buffer_size;
    if bytes as u64 > most {
        let name = &gpu.name;
        return Err(Error::Unsupported(format!(
            "a tensor of {bytes} bytes, where {name} allows {most},"
        )));
    }
    let buffer = gpu.checked(|| gpu.device.create_buffer(&storage(bytes)));
    let buffer = buffer.map_err(|_| Error::OutOfMemory { bytes })?;
    Ok(Block { owner: Arc::new(Allocation { buffer, device: gpu.device.clone() }), address: 0 })
}

pub(super) fn write(gpu: &Wgpu, to: &Block, bytes: &[u8]) -> Result<()> {
    let (whole, rest) = bytes.split_at(bytes.len() / GRAIN * GRAIN);
    let (buffer, mut last) = (Allocation::buffer(&*to.owner), [0; GRAIN]);
    last[..rest.len()].copy_from_slice(rest);
    gpu.checked(|| {
        gpu.queue.write_buffer(buffer, 0, whole);
        if !rest.is_empty() {
            gpu.queue.write_buffer(buffer, whole.len() as u64, &last);
        }
        gpu.queue.submit([]);
    })
}

pub(super) fn read(gpu: &Wgpu, from: &Block, bytes: &mut [u8]) -> Result<()> {
    let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
    let staging = gpu.checked(|| {
        gpu.device.create_buffer(&wgpu::BufferDescriptor { usage, ..storage(bytes.len()) })
    })?;
    let from = Allocation::buffer(&*from.owner);
    gpu.submit(|encoder| encoder.copy_buffer_to_buffer(from, 0, &staging, 0, staging.size()))?;
    let (sender, receiver) = mpsc::channel();
    staging.map_async(wgpu::MapMode::Read, .., move |outcome| drop(sender.send(outcome)));
    gpu.synchronize()?;
    receiver.recv().map_err(failed)?.map_err(failed)?;
    bytes.copy_from_slice(&staging.get_mapped_range(..).map_err(failed)?[..bytes.len()]);
    Ok(())
}
