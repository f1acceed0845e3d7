//! How the engine sees a call: everything that its two passes share.

use std::borrow::Cow;

use candle_core::{Result, Tensor};
use normkit::{Layout, Norm};

use super::storage::{Locked, Readable, row_stride};
use crate::call::{Call, Noise};
use crate::error::IntoCandle;
use crate::recipe::{Kind, Recipe};

/// The order of an input's axes in memory.
#[derive(Clone, Copy)]
pub struct Order {
    layout: Layout,
    rank: usize,
    /// The strides put the channels at the other end than the shape does.
    flipped: bool,
}

impl Order {
    fn of(x: &Tensor, recipe: &Recipe) -> Result<Self> {
        let plain = Self { layout: recipe.layout, rank: x.rank(), flipped: false };
        if x.is_contiguous() || x.rank() < 3 || recipe.kind == Kind::Layer {
            return Ok(plain);
        }
        let layout = match recipe.layout {
            Layout::ChannelsFirst => Layout::ChannelsLast,
            Layout::ChannelsLast => Layout::ChannelsFirst,
        };
        let flipped = Self { layout, flipped: true, ..plain };
        let view = flipped.to_memory(x)?;
        let fits = view.is_contiguous() || row_stride(&view, flipped.row_axis()).is_some();
        Ok(if fits { flipped } else { plain })
    }

    pub fn row_axis(self) -> usize {
        if self.layout == Layout::ChannelsFirst { 1 } else { self.rank - 1 }
    }

    /// The permutation that moves the channels to the end, or from the end to axis 1.
    fn moving_channels(self, last: bool) -> Vec<usize> {
        let mut axes: Vec<_> = (0..self.rank).collect();
        if last {
            axes[1..].rotate_left(1)
        } else {
            axes[1..].rotate_right(1)
        }
        axes
    }

    fn to_memory(self, tensor: &Tensor) -> Result<Cow<'_, Tensor>> {
        if !self.flipped || tensor.rank() != self.rank {
            return Ok(Cow::Borrowed(tensor));
        }
        let axes = self.moving_channels(self.layout == Layout::ChannelsLast);
        tensor.detach().permute(axes).map(Cow::Owned)
    }

    /// A view with the axes in the caller's order.
    pub fn restore(self, tensor: Tensor) -> Result<Tensor> {
        if !self.flipped {
            return Ok(tensor);
        }
        tensor.permute(self.moving_channels(self.layout == Layout::ChannelsFirst))
    }
}

/// A call's tensors in memory order. It borrows them until a backward pass needs its own.
pub struct Plan<'a> {
    pub recipe: Cow<'a, Recipe>,
    pub order: Order,
    pub x: Readable<'a>,
    pub residual: Option<Readable<'a>>,
    /// Dense bytes.
    pub mask: Option<Tensor>,
    pub offsets: Option<Cow<'a, [usize]>>,
    noise: Option<Noise>,
}

impl<'a> Plan<'a> {
    pub fn of(call: &Call<'a>) -> Result<Self> {
        let order = Order::of(call.x, call.recipe)?;
        let readable = |tensor| Readable::new(order.to_memory(tensor)?, order.row_axis());
        Ok(Self {
            recipe: Cow::Borrowed(call.recipe),
            order,
            x: readable(call.x)?,
            residual: call.extras.residual.map(readable).transpose()?,
            mask: call.mask()?.map(|mask| order.to_memory(&mask)?.contiguous()).transpose()?,
            offsets: call.extras.offsets.map(Cow::Borrowed),
            noise: call.noise,
        })
    }

    pub fn into_owned(self) -> Plan<'static> {
        let needs_residual = self.recipe.fusion.activation.backward_needs_residual();
        Plan {
            recipe: Cow::Owned(self.recipe.into_owned()),
            order: self.order,
            x: self.x.into_owned(),
            residual: self.residual.filter(|_| needs_residual).map(Readable::into_owned),
            mask: self.mask,
            offsets: self.offsets.map(|offsets| Cow::Owned(offsets.into_owned())),
            noise: self.noise,
        }
    }

    /// Gives `pass` the core's norm, but for its mask and offsets, while its parameters are locked.
    pub fn with_norm(&self, pass: impl FnOnce(Norm) -> Result<()>) -> Result<()> {
        let recipe = &*self.recipe;
        let [weight, bias, slopes] = recipe.parameters().map(|each| each.map(Readable::vector));
        let vectors = [weight.transpose()?, bias.transpose()?, slopes.transpose()?];
        let locks = vectors.each_ref().map(|vector| vector.as_ref().map(Readable::lock));
        let [weight, bias, slopes] = locks.each_ref().map(|lock| lock.as_ref().map(Locked::input));

        let mut norm = recipe.kind.norm(self.x.tensor.dims(), self.order.layout).candle()?;
        norm = norm.eps(recipe.eps).remove_mean(recipe.remove_mean);
        norm = norm.activation(recipe.fusion.activation);
        if let Some(weight) = weight {
            norm = norm.weight(weight);
        }
        if let Some(bias) = bias {
            norm = norm.bias(bias);
        }
        if let Some(slopes) = slopes {
            norm = norm.prelu(slopes);
        }
        if let Some((strength, seed)) = self.noise {
            norm = norm.noise(strength, seed);
        }
        pass(norm)
    }
}
