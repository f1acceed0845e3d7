//! Arrays as the operands of one pass, through a copy where their memory leaves no other way.

use normkit::backend::Stored;
use normkit::{DType, Input, Operand, Operands, Output, Plan};
use smallvec::SmallVec;

use crate::array::{Array, Host, Object, Pass};
use crate::collective::Exchange;
use crate::error::{Result, bad_value, decline_if};

/// The types of the tensors that a device takes in another than x's, as autocast leaves them.
#[derive(Clone, Copy, Default)]
pub struct Mixed {
    pub y: Option<DType>,
    pub residual: Option<DType>,
    pub branch: Option<DType>,
}

impl Mixed {
    /// A gradient has the type of its tensor.
    #[inline]
    pub fn of(self, operand: Operand) -> Option<DType> {
        match operand {
            Operand::Y | Operand::Dy => self.y,
            Operand::Residual | Operand::Dresidual => self.residual,
            Operand::Branch | Operand::Dbranch => self.branch,
            _ => None,
        }
    }
}

pub struct Binder<'a, 'py, H> {
    host: &'a H,
    x: &'a Array<'py>,
    pub operands: Operands<'a>,
    pub mixed: Mixed,
    /// Each copy, with the caller's array that it stands in for if the pass writes it.
    copies: Vec<(Object<'py>, Option<Object<'py>>)>,
    /// The caller's arrays that get a new version.
    written: SmallVec<[Object<'py>; 4]>,
    /// All of the caller's arrays that the pass writes.
    claimed: SmallVec<[(Operand, Object<'py>); 4]>,
}

impl<'a, 'py, H: Host<'py>> Binder<'a, 'py, H> {
    #[inline]
    pub fn new(host: &'a H, plan: &'a Plan, x: &'a Array<'py>) -> Self {
        let (mixed, copies, written, claimed) = Default::default();
        Self { host, x, operands: Operands::new(plan), mixed, copies, written, claimed }
    }

    pub fn read(&self, operand: Operand, object: &Object<'py>) -> Result<Array<'py>> {
        self.host.read(self.name(operand), object)
    }

    fn name(&self, operand: Operand) -> &'static str {
        if matches!(operand, Operand::Y | Operand::Dx) {
            "out"
        } else {
            self.operands.plan().name(operand)
        }
    }

    /// Binds one of the caller's arrays, which must outlive the pass. Inputs come before outputs.
    pub fn bind(&mut self, operand: Operand, array: &Array<'py>) -> Result<()> {
        let written = self.operands.writes(operand);
        if written {
            self.claim(operand, array)?;
        }
        if self.try_bind(operand, array)? {
            return Ok(());
        }
        let copy = self.allocate(operand, array)?;
        assert!(self.try_bind(operand, &copy)?, "a fresh array has the plan's strides");
        self.host.assign(&copy.object, &array.object)?;
        self.copies.push((copy.object, written.then(|| array.object.clone())));
        Ok(())
    }

    /// Lets an input keep its type, if a device can add it as it is and the result's is no narrower.
    pub fn admit(&mut self, operand: Operand, array: &Array<'py>) {
        let (Some(Stored::Float(own)), Some(Stored::Float(x))) = (array.stored, self.x.stored)
        else {
            return;
        };
        let fits = |result: DType| operand.mixes(own, x) && own.size() <= result.size();
        match operand {
            Operand::Residual if fits(self.mixed.y.unwrap_or(x)) => self.mixed.residual = Some(own),
            Operand::Branch if fits(x) => self.mixed.branch = Some(own),
            _ => {}
        }
    }

    /// Binds a fresh output like an array that is bound already. It must outlive the pass.
    pub fn fresh(&mut self, operand: Operand, like: &Array<'py>) -> Result<Object<'py>> {
        let array = self.allocate(operand, like)?;
        let (stored, len) = (self.stored(operand, &array)?, array.len());
        // SAFETY: it is dense and aligned, and nothing else has it.
        let values =
            unsafe { Output::from_input(Input::on(array.device, array.data, len, stored)) };
        self.operands.write(operand, values);
        Ok(array.object)
    }

    #[inline]
    fn allocate(&self, operand: Operand, like: &Array<'py>) -> Result<Array<'py>> {
        let plan = self.operands.plan();
        let empty = |strides: &[isize]| match self.mixed.of(operand) {
            Some(dtype) => self.host.empty_as(like, strides, dtype),
            None => self.host.empty(like, strides),
        };
        // Axes of size 1 can have any stride, and PyTorch reads a memory format from them.
        if operand.is_like_x() && plan.is_dense(&like.strides) {
            empty(&like.strides)
        } else {
            empty(&plan.strides(operand, &like.shape))
        }
    }

    /// Binds an input's memory as an output, if it suits. Nothing else has it, so its version stays.
    pub fn overwrite(
        &mut self,
        operand: Operand,
        input: &Array<'py>,
    ) -> Result<Option<Object<'py>>> {
        let suits = input.writable
            && input.strides == self.x.strides
            && self.operands.plan().is_dense(&input.strides);
        Ok((suits && self.try_bind(operand, input)?).then(|| input.object.clone()))
    }

    fn claim(&mut self, operand: Operand, array: &Array<'py>) -> Result<()> {
        let name = self.name(operand);
        if !array.writable {
            return Err(bad_value(name, "an array that can be written", "a read-only one"));
        }
        self.claimed.push((operand, array.object.clone()));
        // PyTorch's BatchNorm saves these for its backward pass, and does not count its own update.
        if !matches!(operand, Operand::RunningMean | Operand::RunningVar) {
            self.written.push(array.object.clone());
        }
        Ok(())
    }

    fn try_bind(&mut self, operand: Operand, array: &Array<'py>) -> Result<bool> {
        let stored = self.stored(operand, array)?;
        // SAFETY: the array is plain, and stays alive until the pass has run or been queued on the
        // stream in whose order its memory is freed. One that is written was found writable.
        Ok(array.plain && unsafe { self.operands.bind(operand, array.strided(stored)) }?)
    }

    fn stored(&self, operand: Operand, array: &Array<'py>) -> Result<Stored> {
        let Some(stored) = array.stored.filter(|&stored| operand.takes(stored)) else {
            return Err(array.wrong_type(self.name(operand), operand.types()));
        };
        match self.mixed.of(operand).map(Stored::Float).or(self.x.stored) {
            Some(ours) if ours != stored && operand.is_like_x() => {
                decline_if(H::HAS_AUTOGRAD && !self.operands.writes(operand))?;
                Err(array.wrong_type(self.name(operand), &format!("the type of x, {ours}")))
            }
            _ => Ok(stored),
        }
    }

    /// The engine cannot see that two outputs overlap, once either has been copied.
    #[cold]
    fn check_claims(&self) -> Result<()> {
        for (index, (operand, object)) in self.claimed.iter().enumerate() {
            for (other, theirs) in &self.claimed[..index] {
                if self.read(*operand, object)?.overlaps(&self.read(*other, theirs)?) {
                    let found = format!("that of {}", self.name(*other));
                    return Err(bad_value(self.name(*operand), "memory of its own", found));
                }
            }
        }
        Ok(())
    }

    /// Runs the pass, and delivers what it wrote to copies.
    pub fn run(&mut self, pass: Pass, exchange: Option<&Exchange>) -> Result<()> {
        if self.copies.iter().any(|(_, original)| original.is_some()) {
            self.check_claims()?;
        }
        self.host.run(self.x.object.py(), &mut self.operands, pass, exchange)?;
        for (copy, original) in &self.copies {
            original.iter().try_for_each(|original| self.host.assign(original, copy))?;
        }
        if self.written.is_empty() { Ok(()) } else { self.host.mark_changed(&self.written) }
    }
}
