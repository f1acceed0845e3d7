//! The buffers of one pass, and the kernels that take them.

use normkit::backend::{Checked, Stored};
use normkit::{DType, Error, Input, Operand, Result};

use crate::Gpu;
use crate::kernel::{Buffer, Form, Job, Role, Size, Variant};
use crate::launch::{Binding, Block, KernelId, Launch};

/// A call's buffers, with the scalars of its next launch.
pub struct Call<'a> {
    pub gpu: &'a Gpu<'a>,
    pub launch: Launch<'a>,
    /// As a sweep reaches them.
    pub buffers: [Option<Buffer>; Role::ALL.len()],
    /// The values from one row of a buffer to the next.
    pub pitches: [usize; Role::PITCHED],
}

impl<'a> Call<'a> {
    pub fn new(gpu: &'a Gpu<'a>) -> Self {
        let (buffers, pitches) = ([None; Role::ALL.len()], [0; Role::PITCHED]);
        Self { gpu, launch: Launch::new(), buffers, pitches }
    }

    pub fn has(&self, role: Role) -> bool {
        self.buffers[role as usize].is_some()
    }

    pub fn has_as(&self, role: Role, form: Form) -> bool {
        self.buffers[role as usize].is_some_and(|buffer| buffer.form == form)
    }

    /// Binds those of these operands that the pass has, to be reached value by value.
    pub fn bind_all(&mut self, checked: &Checked<'a>, operands: &[(Role, Operand)]) -> Result<()> {
        operands.iter().try_for_each(|&(role, at)| self.bind(role, at, checked.get(at)))
    }

    /// Likewise for one of the caller's buffers, if it is there.
    pub fn bind(&mut self, role: Role, operand: Operand, values: Option<Input<'a>>) -> Result<()> {
        let Some(values) = values else { return Ok(()) };
        let (launcher, stored, name) = (&self.gpu.launcher, values.stored(), operand.name());
        let Some(owner) = values.owner().filter(|&owner| launcher.owns(owner)) else {
            return Err(Error::invalid(name, "this device's memory", "another's"));
        };
        let is_summary = role as usize >= Role::BatchSize as usize;
        if !(is_summary || launcher.computes_with(stored)) {
            let device = launcher.name();
            return Err(Error::Unsupported(format!("{name} of type {stored} on {device}")));
        }
        let reach = 0..values.len() * stored.size();
        self.set(role, stored, Some(Binding { owner, address: values.address(), reach }));
        Ok(())
    }

    /// Binds the bytes at a start and of a length in a block of the call's own. If there are none,
    /// the kernel must not touch them.
    pub fn bind_part(
        &mut self,
        role: Role,
        stored: Stored,
        block: Option<&'a Block>,
        [start, len]: [usize; 2],
    ) {
        let binding = block.filter(|_| len > 0).map(|block| Binding {
            owner: &*block.owner,
            address: block.address + start,
            reach: 0..len,
        });
        self.set(role, stored, binding);
    }

    fn set(&mut self, role: Role, stored: Stored, binding: Option<Binding<'a>>) {
        let is_table = matches!(role, Role::Statistics | Role::Measured | Role::Partials);
        let form = if is_table { Form::Fours } else { Form::Values };
        self.buffers[role as usize] = Some(Buffer { stored, form });
        self.launch.bindings[role as usize] = binding;
    }

    /// Changes how sweeps reach a buffer, if it is there.
    pub fn reach_as(&mut self, role: Role, form: Form) {
        self.buffers[role as usize].iter_mut().for_each(|buffer| buffer.form = form);
    }

    /// Where a buffer starts, counted in its values.
    pub fn start(&self, role: Role) -> usize {
        let bound = self.launch.bindings[role as usize].as_ref().filter(|at| !at.reach.is_empty());
        bound.zip(self.buffers[role as usize]).map_or(0, |(at, to)| at.address / to.stored.size())
    }

    /// Compiles `variant` with those of these buffers that are bound.
    pub fn load(&self, mut variant: Variant, roles: &[&[Role]]) -> Result<KernelId> {
        let sweeps = matches!(variant.job, Job::Forward | Job::Backward);
        let most = self.gpu.launcher.limits().binding_bytes;
        for &role in roles.iter().copied().flatten() {
            let Some(mut buffer) = self.buffers[role as usize] else { continue };
            if buffer.form == Form::Vectors && !sweeps {
                buffer.form = Form::Values;
            }
            variant.buffers[role as usize] = Some(buffer);
            let bytes = self.launch.bindings[role as usize].as_ref().map_or(0, |at| at.reach.end);
            if bytes > most && buffer.form != Form::Tensor && role != Role::Shows {
                return Err(Error::Unsupported(format!("a table of {bytes} bytes for {role:?}")));
            }
        }
        self.gpu.launcher.load(&variant)
    }

    /// Sets the flags that are listed, and clears the other flags that say what a launch does.
    pub fn only(&mut self, flags: &[(Size, bool)]) {
        for &name in &Size::ALL[Size::Reduces as usize..=Size::Tracks as usize] {
            self.launch.arguments.set(name, false);
        }
        flags.iter().for_each(|&(name, on)| self.launch.arguments.set(name, on));
    }

    pub fn run(&mut self, kernel: KernelId, cubes: usize) -> Result<()> {
        self.launch.cubes = cubes;
        if cubes > 0 { self.gpu.launcher.launch(kernel, &self.launch) } else { Ok(()) }
    }

    pub fn variant(&self, job: Job, dtype: DType) -> Variant {
        Variant::new(job, self.gpu.launcher.is_portable(), dtype)
    }
}
