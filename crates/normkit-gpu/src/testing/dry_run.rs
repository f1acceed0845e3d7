//! A launcher that runs nothing, for looking at the CUDA form of the kernels without a GPU.

use std::cell::RefCell;
use std::sync::Arc;

use normkit::Result;
use normkit::backend::Owner;

use crate::kernel::Variant;
use crate::launch::{Block, KernelId, Launch, Launcher, Limits};

/// Those of an H100.
pub const PROCESSORS: usize = 132;

pub struct DryRun<Load, Run> {
    pub name: String,
    pub on_load: Load,
    pub on_launch: Run,
    pub kernels: RefCell<Vec<Variant>>,
}

/// The owner of its memory.
struct NoMemory;

impl<Load, Run> Launcher for DryRun<Load, Run>
where
    Load: Fn(&Variant) -> Result<()>,
    Run: Fn(&Variant, &Launch),
{
    fn name(&self) -> String {
        self.name.clone()
    }

    fn limits(&self) -> Limits {
        Limits::new(PROCESSORS, usize::MAX)
    }

    fn identity(&self) -> usize {
        0
    }

    fn owns(&self, owner: &Owner) -> bool {
        owner.is::<NoMemory>()
    }

    fn load(&self, variant: &Variant) -> Result<KernelId> {
        let mut kernels = self.kernels.borrow_mut();
        if let Some(id) = kernels.iter().position(|known| known == variant) {
            return Ok(id);
        }
        (self.on_load)(variant)?;
        kernels.push(*variant);
        Ok(kernels.len() - 1)
    }

    fn launch(&self, kernel: KernelId, launch: &Launch) -> Result<()> {
        (self.on_launch)(&self.kernels.borrow()[kernel], launch);
        Ok(())
    }

    fn allocate(&self, _: usize) -> Result<Block> {
        Ok(Block { owner: Arc::new(NoMemory), address: 0 })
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
