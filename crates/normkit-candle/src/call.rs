//! One forward pass: its checks, and the choice of what runs it.

use std::sync::LazyLock;

use candle_core::{DType, Result, Tensor, Var};
use candle_nn::{Init, VarBuilder};
use normkit::Summary;

use crate::error::require;
use crate::recipe::{Kind, Recipe};
use crate::{composed, fused};

/// What a layer's `forward_with` takes beside its input.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Extras<'a> {
    pub(crate) residual: Option<&'a Tensor>,
    pub(crate) mask: Option<&'a Tensor>,
    pub(crate) offsets: Option<&'a [usize]>,
}

impl<'a> Extras<'a> {
    /// Nothing extra.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor of the input's shape and type before the activation.
    pub fn residual(self, residual: &'a Tensor) -> Self {
        Self { residual: Some(residual), ..self }
    }

    /// Leaves out the positions where `mask` is 0: whatever they hold, they enter no statistic, and
    /// their output and gradients are 0. For batch, group and instance norm.
    ///
    /// It has the input's shape, with the channel axis left out or of size 1. Other axes of size 1
    /// broadcast.
    pub fn mask(self, mask: &'a Tensor) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Takes a `[rows, channels]` input as packed samples, sample `i` being the rows
    /// `offsets[i]..offsets[i + 1]`. For group and instance norm.
    pub fn offsets(self, offsets: &'a [usize]) -> Self {
        Self { offsets: Some(offsets), ..self }
    }
}

/// Running statistics, which share their storage with the `VarMap` that they came from.
#[derive(Clone, Debug)]
pub struct Running {
    pub mean: Var,
    pub variance: Var,
    /// The weight of a new batch.
    pub momentum: f64,
}

impl Running {
    pub fn new(mean: &Tensor, variance: &Tensor, momentum: f64) -> Result<Self> {
        Ok(Self { mean: Var::from_tensor(mean)?, variance: Var::from_tensor(variance)?, momentum })
    }

    pub fn load(features: usize, names: [&str; 2], momentum: f64, vb: &VarBuilder) -> Result<Self> {
        let mean = vb.get_with_hints(features, names[0], Init::Const(0.0))?;
        Self::new(&mean, &vb.get_with_hints(features, names[1], Init::Const(1.0))?, momentum)
    }

    pub fn statistics(&self, train: bool) -> Statistics<'_> {
        if train { Statistics::Tracked(self) } else { Statistics::Given(self) }
    }
}

/// What a call normalises by.
pub enum Statistics<'a> {
    Own,
    /// The input's own, which also update the running ones.
    Tracked(&'a Running),
    Given(&'a Running),
    /// DataNorm's summary, and where to put the batch's increment.
    Summary(&'a Summary, Option<&'a mut Summary>),
}

/// The strength and the seed of sparse BatchNorm's noise.
pub type Noise = (f64, u64);

pub struct Call<'a> {
    pub recipe: &'a Recipe,
    pub x: &'a Tensor,
    pub extras: Extras<'a>,
    pub statistics: Statistics<'a>,
    pub noise: Option<Noise>,
}

/// candle's switch for derivatives of gradients, which only its own operations can give.
static HIGHER_DERIVATIVES: LazyLock<bool> = LazyLock::new(|| {
    std::env::var("CANDLE_GRAD_DO_NOT_DETACH").is_ok_and(|value| !matches!(&*value, "" | "0"))
});

impl Recipe {
    pub fn run(&self, x: &Tensor, extras: Extras, statistics: Statistics) -> Result<Tensor> {
        Call { recipe: self, x, extras, statistics, noise: None }.run()
    }
}

impl Call<'_> {
    pub fn run(self) -> Result<Tensor> {
        self.check()?;
        let (x, fusion) = (self.x, &self.recipe.fusion);
        let has_kernel =
            fused::has_kernels(x.device())? && !(*HIGHER_DERIVATIVES && x.elem_count() > 0);
        fusion.finish(if has_kernel { fused::run(self) } else { composed::run(self) }?)
    }

    /// The mask as bytes, with an axis for the channels.
    pub fn mask(&self) -> Result<Option<Tensor>> {
        let Some(mask) = self.extras.mask else { return Ok(None) };
        let (mask, rank) = (mask.detach(), self.x.rank());
        let mask = mask.ne(&mask.zeros_like()?)?;
        if mask.rank() + 1 == rank {
            return mask.unsqueeze(self.recipe.channel_axis(rank)).map(Some);
        }
        Ok(Some(mask))
    }

    fn check(&self) -> Result<()> {
        let Self { recipe, x, extras, .. } = *self;
        let (shape, dtype, features) = (x.dims(), x.dtype(), recipe.features);
        fused::element_type("x", dtype)?;
        let least = match recipe.kind {
            Kind::Layer => 1,
            Kind::Group(_) | Kind::Instance if extras.offsets.is_none() => 3,
            _ => 2,
        };
        require!(shape.len() >= least, "x", "at least {least} axes", "the shape {shape:?}");
        let axis = recipe.channel_axis(shape.len());
        require!(
            shape[axis] == features,
            "x",
            "{features} features on axis {axis}",
            "the shape {shape:?}"
        );
        if let Some(residual) = extras.residual {
            self.check_device("residual", residual)?;
            let (found, found_type) = (residual.dims(), residual.dtype());
            require!(found == shape, "residual", "the shape of x, {shape:?}", "{found:?}");
            require!(found_type == dtype, "residual", "the type of x, {dtype:?}", "{found_type:?}");
        }
        if let Some(mask) = extras.mask {
            self.check_device("mask", mask)?;
        }
        for (name, vector) in ["weight", "bias", "slopes"].into_iter().zip(recipe.parameters()) {
            vector.map_or(Ok(()), |vector| self.check_vector(name, vector))?;
        }
        if let Statistics::Tracked(running) | Statistics::Given(running) = self.statistics {
            self.check_vector("running_mean", &running.mean)?;
            self.check_vector("running_var", &running.variance)?;
        }
        Ok(())
    }

    fn check_vector(&self, name: &'static str, vector: &Tensor) -> Result<()> {
        self.check_device(name, vector)?;
        let (dtype, found) = (self.x.dtype(), vector.dtype());
        require!(
            found == dtype || (found == DType::F32 && dtype != DType::F64),
            name,
            "the type of x, {dtype:?}, or F32 beside a half type",
            "{found:?}"
        );
        let (features, shape) = (self.recipe.features, vector.dims());
        let shared = name == "slopes" && vector.elem_count() == 1;
        require!(shape == [features] || shared, name, "the shape [{features}]", "{shape:?}");
        Ok(())
    }

    fn check_device(&self, name: &'static str, tensor: &Tensor) -> Result<()> {
        let (device, found) = (self.x.device(), tensor.device());
        require!(found.same_device(device), name, "the device of x, {device:?}", "{found:?}");
        Ok(())
    }
}
