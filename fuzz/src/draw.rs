//! Arguments from a fuzzer's bytes: mostly ones that fit together, and sometimes any at all.

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use normkit::{Activation, DType, Element, Input, Output, bf16, f16};

/// No buffer is longer, so a call on more values must be refused.
pub const MOST_VALUES: usize = 1 << 23;

pub struct Draw<'a>(pub Unstructured<'a>);

/// Values in an allocation of their exact size, whose ends a sanitizer watches.
pub struct Buffer {
    values: Values,
    start: usize,
    stride: Option<usize>,
}

enum Values {
    F32(Box<[f32]>),
    F64(Box<[f64]>),
    F16(Box<[f16]>),
    BF16(Box<[bf16]>),
}

macro_rules! with_values {
    ($values:expr, $name:ident => $body:expr) => {
        match $values {
            Values::F32($name) => $body,
            Values::F64($name) => $body,
            Values::F16($name) => $body,
            Values::BF16($name) => $body,
        }
    };
}

impl Buffer {
    pub fn input(&self) -> Input<'_> {
        let input = with_values!(&self.values, values => Input::from(&values[self.start..]));
        self.stride.into_iter().fold(input, Input::row_stride)
    }

    pub fn output(&mut self) -> Output<'_> {
        let output =
            with_values!(&mut self.values, values => Output::from(&mut values[self.start..]));
        self.stride.into_iter().fold(output, Output::row_stride)
    }
}

fn repeated<T: Element>(pattern: &[f64], len: usize) -> Box<[T]> {
    let pattern: Vec<T> = pattern.iter().map(|&value| T::from_f64(value)).collect();
    let mut values = pattern.repeat(len.div_ceil(pattern.len()));
    values.truncate(len);
    values.into()
}

impl Draw<'_> {
    pub fn coin(&mut self) -> Result<bool> {
        self.0.arbitrary()
    }

    fn rarely(&mut self) -> Result<bool> {
        Ok(self.0.arbitrary::<u8>()? > 252)
    }

    pub fn maybe<T>(&mut self, draw: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        self.coin()?.then(|| draw(self)).transpose()
    }

    pub fn size(&mut self) -> Result<usize> {
        Ok(match self.0.arbitrary::<u8>()? {
            255 => usize::MAX >> self.0.int_in_range(0..=8)?,
            240.. => self.0.arbitrary::<u16>()?.into(),
            200.. => self.0.arbitrary::<u8>()?.into(),
            small => usize::from(small + 1) % 20,
        })
    }

    /// The right size, or rarely another.
    pub fn about(&mut self, right: usize) -> Result<usize> {
        Ok(match (self.rarely()?, self.coin()?) {
            (false, _) => right,
            (true, false) => right.wrapping_add_signed(self.0.int_in_range(-2..=2)?),
            (true, true) => self.size()?,
        })
    }

    pub fn number(&mut self, usual: f64) -> Result<f64> {
        if self.rarely()? { self.0.arbitrary() } else { Ok(usual) }
    }

    pub fn shape(&mut self) -> Result<Vec<usize>> {
        (0..self.0.int_in_range(0..=7)?).map(|_| self.size()).collect()
    }

    pub fn dtype(&mut self) -> Result<DType> {
        self.0.choose(&DType::ALL).copied()
    }

    pub fn activation(&mut self) -> Result<Activation> {
        use Activation::*;
        let (alpha, beta) = (self.number(0.25)?, self.number(0.5)?);
        let (linear, hard) =
            ([Identity, Relu, LeakyRelu(alpha), ClampedRelu(alpha)], HardSigmoid { alpha, beta });
        let smooth = [Prelu, Elu(alpha), Sigmoid, Tanh, hard, HardSwish, Silu, Gelu, GeluTanh];
        let family = if self.coin()? { &smooth[..] } else { &linear };
        self.0.choose(family).copied()
    }

    pub fn values(&mut self, len: usize) -> Result<Vec<f64>> {
        let pattern = self.pattern()?;
        Ok(repeated(&pattern, self.about(len)?.min(MOST_VALUES)).into())
    }

    fn pattern(&mut self) -> Result<[f64; 3]> {
        Ok([self.number(0.5)?, self.number(2.0)?, self.number(7.0)?])
    }

    pub fn vector(&mut self, len: usize) -> Result<Buffer> {
        let dtype = self.dtype()?;
        let stride = self.rarely()?.then(|| self.size()).transpose()?;
        self.buffer(len, stride, dtype)
    }

    pub fn tensor(&mut self, [rows, width]: [usize; 2], dtype: DType) -> Result<Buffer> {
        let dtype = if self.rarely()? { self.dtype()? } else { dtype };
        let gap = self.maybe(|draw| draw.0.int_in_range(0..=17))?;
        let stride = gap.map(|gap| self.about(width.saturating_add(gap))).transpose()?;
        let span = |last: usize| last.saturating_mul(stride.unwrap_or(width)).saturating_add(width);
        self.buffer(rows.checked_sub(1).map_or(0, span), stride, dtype)
    }

    fn buffer(&mut self, len: usize, stride: Option<usize>, dtype: DType) -> Result<Buffer> {
        let (start, pattern) = (self.0.int_in_range(0..=3)?, self.pattern()?);
        let len = start + Some(self.about(len)?).filter(|&len| len <= MOST_VALUES).unwrap_or(9);
        let values = match dtype {
            DType::F32 => Values::F32(repeated(&pattern, len)),
            DType::F64 => Values::F64(repeated(&pattern, len)),
            DType::F16 => Values::F16(repeated(&pattern, len)),
            DType::BF16 => Values::BF16(repeated(&pattern, len)),
        };
        Ok(Buffer { values, start, stride })
    }
}
