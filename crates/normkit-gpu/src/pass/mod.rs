//! The passes: from a checked call to a few launches, the same for every back end.

mod backward;
mod forward;
mod sweep;
mod window;

use std::fmt::Display;

use normkit::backend::{Checked, Stored};
use normkit::{DType, Error, Input, Operand, Result, Saved};

pub(crate) use backward::backward;
pub(crate) use forward::{absorb, forward, statistics};

use crate::Gpu;
use crate::kernel::{Role, Source, Variant};
use crate::launch::{Binding, Block, KernelId, Launch};

/// Parts of one block start at multiples of this.
const ALIGNMENT: usize = 256;

pub(crate) fn invalid(
    argument: &'static str,
    expected: impl Display,
    found: impl Display,
) -> Error {
    Error::Invalid { argument, expected: expected.to_string(), found: found.to_string() }
}

/// What a forward pass leaves for its backward pass.
#[derive(Debug)]
struct Kept {
    device: usize,
    source: Source,
    /// Whether the statistics are those of several ranks.
    shared: bool,
    /// The statistics, and then the signs.
    block: Option<Block>,
    statistics: usize,
    /// The values that each byte of signs stands for, if there are signs.
    sign_width: Option<usize>,
}

/// The memory that a pass on a GPU left in `saved`, and the number of statistics at its start,
/// laid out as [`Gpu::statistics`] says.
pub fn saved_statistics(saved: &Saved) -> Option<(&Block, usize)> {
    let kept = saved.kept::<Kept>()?;
    kept.block.as_ref().map(|block| (block, kept.statistics))
}

/// The bytes in a table of four numbers an entry, up to where the next part of its block starts.
fn table_bytes(entries: usize, v: &Variant) -> usize {
    entries.saturating_mul(4 * v.real().size()).min(isize::MAX as usize).next_multiple_of(ALIGNMENT)
}

/// A call's buffers, with the scalars of its next launch.
struct Call<'a> {
    gpu: &'a Gpu<'a>,
    launch: Launch<'a>,
    types: [Option<Stored>; Role::ALL.len()],
}

impl<'a> Call<'a> {
    fn new(gpu: &'a Gpu<'a>) -> Self {
        Self { gpu, launch: Launch::new(), types: [None; Role::ALL.len()] }
    }

    /// Binds those of these operands that the pass has.
    fn bind_all(&mut self, checked: &Checked<'a>, operands: &[(Role, Operand)]) -> Result<()> {
        operands.iter().try_for_each(|&(role, at)| self.bind(role, at, checked.get(at)))
    }

    /// Binds one of the caller's buffers, if it is there.
    fn bind(&mut self, role: Role, operand: Operand, values: Option<Input<'a>>) -> Result<()> {
        let Some(values) = values else { return Ok(()) };
        let (launcher, stored, name) = (&self.gpu.launcher, values.stored(), operand.name());
        let Some(owner) = values.owner().filter(|&owner| launcher.owns(owner)) else {
            return Err(invalid(name, "this device's memory", "another's"));
        };
        let is_summary = role as usize >= Role::BatchSize as usize;
        if let (Stored::Float(dtype), false) =
            (stored, is_summary || launcher.computes_with(stored))
        {
            let device = launcher.name();
            return Err(Error::Unsupported(format!("{name} of type {dtype} on {device}")));
        }
        let reach = 0..values.len() * stored.size();
        self.set(role, stored, Some(Binding { owner, address: values.address(), reach }));
        Ok(())
    }

    /// Binds part of a block of the call's own. Without a block, the kernel must not touch it.
    fn bind_part(
        &mut self,
        role: Role,
        stored: Stored,
        block: Option<&'a Block>,
        part: [usize; 2],
    ) {
        let binding = block.filter(|_| part[1] > 0).map(|block| Binding {
            owner: &*block.owner,
            address: block.address + part[0],
            reach: 0..part[1],
        });
        self.set(role, stored, binding);
    }

    fn set(&mut self, role: Role, stored: Stored, binding: Option<Binding<'a>>) {
        self.types[role as usize] = Some(stored);
        self.launch.bindings[role as usize] = binding;
    }

    /// Compiles `variant` with those of these buffers that are bound.
    fn load(&self, mut variant: Variant, roles: &[Role]) -> Result<KernelId> {
        for &role in roles {
            variant.buffers[role as usize] = self.types[role as usize];
            let bytes = self.launch.bindings[role as usize].as_ref().map_or(0, |at| at.reach.end);
            let windowed = role.is_tensor() || role == Role::Shows;
            if !windowed && bytes > self.gpu.launcher.limits().binding_bytes {
                return Err(Error::Unsupported(format!("a table of {bytes} bytes for {role:?}")));
            }
        }
        self.gpu.launcher.load(&variant)
    }

    fn run(&mut self, kernel: KernelId, cubes: usize) -> Result<()> {
        self.launch.cubes = cubes;
        if cubes > 0 { self.gpu.launcher.launch(kernel, &self.launch) } else { Ok(()) }
    }

    fn variant(&self, job: crate::kernel::Job, dtype: DType) -> Variant {
        Variant::new(job, self.gpu.launcher.is_portable(), dtype)
    }
}
