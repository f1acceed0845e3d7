//! A launcher that only compiles, for checking the CUDA form of the kernels without a GPU.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::Arc;

use normkit::Result;
use normkit::backend::{Owner, Stored};

use super::{cache, nvrtc};
use crate::kernel::Variant;
use crate::launch::{Block, KernelId, Launch, Launcher, Limits};

pub struct Rehearsal {
    capability: u32,
    compiled: RefCell<HashSet<Variant>>,
}

/// The owner of its memory, which is none.
struct Imagined;

impl Rehearsal {
    pub fn new(capability: u32) -> Result<Self> {
        nvrtc::Nvrtc::get().map(|_| Self { capability, compiled: RefCell::default() })
    }
}

impl Launcher for Rehearsal {
    fn name(&self) -> String {
        format!("NVRTC for sm_{}", self.capability)
    }

    fn limits(&self) -> Limits {
        Limits::new(132, usize::MAX)
    }

    fn is_portable(&self) -> bool {
        false
    }

    fn identity(&self) -> usize {
        0
    }

    fn owns(&self, owner: &Owner) -> bool {
        owner.is::<Imagined>()
    }

    fn computes_with(&self, _: Stored) -> bool {
        true
    }

    fn load(&self, variant: &Variant) -> Result<KernelId> {
        if !self.compiled.borrow().contains(variant) {
            cache::binary(variant, self.capability)?;
            self.compiled.borrow_mut().insert(*variant);
        }
        Ok(0)
    }

    fn launch(&self, _: KernelId, _: &Launch) -> Result<()> {
        Ok(())
    }

    fn allocate(&self, _: usize) -> Result<Block> {
        Ok(Block { owner: Arc::new(Imagined), address: 0 })
    }

    fn write(&self, _: &Block, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn clear(&self, _: &Block, _: usize) -> Result<()> {
        Ok(())
    }

    fn read(&self, _: &Block, _: &mut [u8]) -> Result<()> {
        Ok(())
    }

    fn copy(&self, _: &Block, _: &Block, _: usize) -> Result<()> {
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}
