//! The choice of what runs a call.

use candle_core::{DType, Result, Tensor};
use normkit::Operand;

use crate::call::{Call, Extras, Statistics};
use crate::error::require;
use crate::recipe::Recipe;
use crate::{composed, derivatives, fused};

fn has_kernel(call: &Call) -> Result<bool> {
    let is_composed = derivatives::are_kept(call.has_gradients()) && call.x.elem_count() > 0;
    Ok(fused::has_kernels(call.x.device())? && !is_composed)
}

impl Recipe {
    pub fn run(&self, x: &Tensor, extras: Extras, statistics: Statistics) -> Result<Tensor> {
        let mask = extras.mask.map(|mask| self.as_bytes(mask, x.rank())).transpose()?;
        let mut call = Call::new(self, x, extras.offsets, statistics)?;
        add_extras(&mut call, Extras { mask: mask.as_ref(), ..extras })?;
        let fused = if has_kernel(&call)? { fused::run(&mut call)? } else { None };
        self.fusion.finish(match fused {
            Some((y, _)) => y,
            None => composed::run(call)?,
        })
    }

    /// A mask as bytes, with an axis for the channels.
    fn as_bytes(&self, mask: &Tensor, rank: usize) -> Result<Tensor> {
        let (mask, shape) = (mask.detach(), mask.dims());
        let fits = rank == shape.len() || rank == shape.len() + 1;
        require!(fits, "mask", "{rank} axes, or one fewer", "{shape:?}");
        let (mask, axis) = (
            mask.ne(&mask.zeros_like()?)?,
            if self.spec.channel_axis == 1 { 1 } else { shape.len() },
        );
        if mask.rank() < rank { mask.unsqueeze(axis) } else { Ok(mask) }
    }

    /// Returns the norm of `x + gate * branch`, and that total.
    pub fn run_after_add(
        &self,
        x: &Tensor,
        branch: &Tensor,
        extras: Extras,
    ) -> Result<(Tensor, Tensor)> {
        let mut call = Call::new(self, x, extras.offsets, Statistics::Own)?;
        add_extras(&mut call, extras)?;
        call.add(Operand::Branch, Some(branch))?;
        // One of candle's operations has one output, so only a call without gradients can fuse both.
        if has_kernel(&call)?
            && !call.has_gradients()
            && let Some((y, Some(total))) = fused::run(&mut call)?
        {
            return Ok((self.fusion.finish(y)?, total));
        }
        composed::check(&call)?;
        let total = match extras.gate {
            None => (x + branch)?,
            Some(gate) => {
                let wide = |tensor: &Tensor| {
                    tensor.to_dtype(if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 })
                };
                (wide(x)? + wide(branch)?.broadcast_mul(&wide(gate)?)?)?.to_dtype(x.dtype())?
            }
        };
        Ok((self.run(&total, Extras { gate: None, ..extras }, Statistics::Own)?, total))
    }
}

#[inline]
fn add_extras<'a>(call: &mut Call<'a>, extras: Extras<'a>) -> Result<()> {
    call.add(Operand::Residual, extras.residual)?;
    call.add(Operand::Scale, extras.scale)?;
    call.add(Operand::Shift, extras.shift)?;
    call.add(Operand::Gate, extras.gate)?;
    call.add(Operand::Mask, extras.mask)
}
