//! Arrays made ready for the engine, through a copy where their strides leave no other way.

use std::ptr::NonNull;

use normkit::backend;
use normkit::{Input, Output};

use crate::arrangement::Arrangement;
use crate::array::{Array, Host, Object, Scalar};
use crate::error::{Result, Stop};

/// An array whose memory is evenly spaced rows of plain values.
pub struct Buffer<'py> {
    pub array: Array<'py>,
    rows: usize,
    width: usize,
    pitch: usize,
}

impl<'py> Buffer<'py> {
    /// The array itself if it has this arrangement, and a copy if not.
    pub fn tensor(host: &impl Host<'py>, array: Array<'py>, form: &Arrangement) -> Result<Self> {
        array.require_shape(&form.shape)?;
        match form.pitch(&array) {
            Some(pitch) => Ok(Self::new(array, form, pitch)),
            None => Self::copy_of(host, &array, form),
        }
    }

    /// The values in their own order, with no gaps.
    pub fn vector(host: &impl Host<'py>, array: Array<'py>) -> Result<Self> {
        let arranged = || Self::tensor(host, array.clone(), &Arrangement::rows(&array.shape, 0));
        Self::simple(&array).map_or_else(arranged, Ok)
    }

    /// The usual vector or scalar, which needs no arrangement.
    fn simple(array: &Array<'py>) -> Option<Self> {
        let width = array.len();
        (array.plain && matches!(array.strides[..], [] | [1])).then(|| Self {
            array: array.clone(),
            rows: 1,
            width,
            pitch: width,
        })
    }

    /// An optional vector of floating-point values.
    pub fn floats(
        host: &impl Host<'py>,
        name: &'static str,
        object: &Object<'py>,
    ) -> Result<Option<Self>> {
        let Some(array) = host.read_optional(name, object)? else { return Ok(None) };
        array.dtype()?;
        Self::vector(host, array).map(Some)
    }

    /// Uninitialised memory, for an output.
    pub fn fresh(host: &impl Host<'py>, like: &Array<'py>, form: &Arrangement) -> Result<Self> {
        // Axes of size 1 can have any stride, and PyTorch reads a memory format from them.
        let array = if form.pitch(like) == Some(form.row_len()) {
            host.empty(like, &like.strides)?
        } else {
            host.empty(like, &form.dense_strides())?
        };
        Ok(Self::new(array, form, form.row_len()))
    }

    fn copy_of(host: &impl Host<'py>, array: &Array<'py>, form: &Arrangement) -> Result<Self> {
        let copy = Self::fresh(host, array, form)?;
        host.assign(&copy.array, array)?;
        Ok(copy)
    }

    fn new(array: Array<'py>, form: &Arrangement, pitch: usize) -> Self {
        Self { array, rows: form.row_count(), width: form.row_len(), pitch }
    }

    /// Elements from the first to the last, gaps included.
    fn span(&self) -> usize {
        if self.rows == 0 { 0 } else { (self.rows - 1) * self.pitch + self.width }
    }

    pub fn input(&self) -> Result<Input<'_>> {
        let dtype = self.array.dtype()?;
        let input = match self.region() {
            Some(resident) => resident,
            // SAFETY: the array is plain and alive, and no `Target` is made over memory that is read.
            None => unsafe { Input::from_raw_parts(self.array.data, self.span(), dtype) },
        };
        Ok(if self.pitch == self.width { input } else { input.row_stride(self.pitch) })
    }

    /// Its memory, if that is on a GPU and of a type that kernels read. The array must outlive it.
    pub fn region(&self) -> Option<Input<'static>> {
        let device = self.array.device?;
        let stored = match self.array.scalar {
            Scalar::Float(dtype) => backend::Stored::Float(dtype),
            Scalar::Bool => backend::Stored::Bool,
            Scalar::Int32 => backend::Stored::Int32,
            Scalar::Int64 => backend::Stored::Int64,
            Scalar::Other => return None,
        };
        // SAFETY: the array is plain and on that device, and its framework frees memory in the
        // order of the stream that the pass runs on.
        Some(unsafe { Input::on(Some(device), self.array.data, self.span(), stored) })
    }

    /// Checks that its values are of type `T`, wherever they are.
    pub fn require<T: Stored>(&self) -> Result<()> {
        if self.array.scalar == T::SCALAR { Ok(()) } else { Err(self.array.wrong_type(T::NAME)) }
    }

    /// The values of a vector.
    pub fn values<T: Stored>(&self) -> Result<&[T]> {
        // SAFETY: the pointer is to a plain, living vector of `T`.
        Ok(unsafe { self.typed()?.as_ref() })
    }

    fn typed<T: Stored>(&self) -> Result<NonNull<[T]>> {
        self.require::<T>()?;
        if self.array.device.is_some() {
            return Err(Stop::Declined);
        }
        let start = NonNull::new(self.array.data.cast()).filter(|_| self.span() > 0);
        Ok(NonNull::slice_from_raw_parts(start.unwrap_or(NonNull::dangling()), self.span()))
    }

    pub fn is_same_memory(&self, other: &Self) -> bool {
        (self.array.data, self.pitch) == (other.array.data, other.pitch)
    }

    /// Whether the two may share an element. Separate columns of one matrix do not.
    pub fn overlaps(&self, other: &Self) -> bool {
        let bytes = |buffer: &Self| {
            let size = buffer.array.scalar.size();
            let start = buffer.array.data.addr();
            (start, buffer.span() * size, buffer.width * size, buffer.pitch * size)
        };
        let (ours, theirs) = (bytes(self), bytes(other));
        let (start, span, width, pitch) = ours.min(theirs);
        let (later_start, later_span, later_width, later_pitch) = ours.max(theirs);
        let distance = later_start - start;
        if distance >= span || later_span == 0 {
            return false;
        }
        let column = distance % pitch;
        pitch != later_pitch || column < width || column + later_width > pitch
    }
}

/// Memory that a pass writes.
pub struct Target<'py> {
    pub buffer: Buffer<'py>,
    destination: Destination<'py>,
}

enum Destination<'py> {
    Fresh,
    /// The buffer is the caller's array.
    Direct,
    /// The buffer stands in for this array until the pass has succeeded.
    Deferred(Array<'py>),
}

impl<'py> Target<'py> {
    pub fn fresh(host: &impl Host<'py>, like: &Array<'py>, form: &Arrangement) -> Result<Self> {
        Ok(Self { buffer: Buffer::fresh(host, like, form)?, destination: Destination::Fresh })
    }

    /// The caller's array, or a copy if it is arranged otherwise or `is_read` says so of its memory.
    pub fn given(
        host: &impl Host<'py>,
        array: Array<'py>,
        form: &Arrangement,
        is_read: impl Fn(&Buffer<'py>) -> bool,
    ) -> Result<Self> {
        array.require_shape(&form.shape)?;
        array.require_writable()?;
        let direct = form.pitch(&array).map(|pitch| Buffer::new(array.clone(), form, pitch));
        Ok(match direct.filter(|buffer| !is_read(buffer)) {
            Some(buffer) => Self { buffer, destination: Destination::Direct },
            None => Self {
                buffer: Buffer::copy_of(host, &array, form)?,
                destination: Destination::Deferred(array),
            },
        })
    }

    /// A tensor like `x`: the array `out`, or a fresh one if that is `None`.
    pub fn like(
        host: &impl Host<'py>,
        out: &Object<'py>,
        x: &Array<'py>,
        form: &Arrangement,
        is_read: impl Fn(&Buffer<'py>) -> bool,
    ) -> Result<Self> {
        match host.read_optional("out", out)? {
            None => Self::fresh(host, x, form),
            Some(out) if out.scalar == x.scalar => Self::given(host, out, form, is_read),
            Some(out) => Err(out.wrong_type(&format!("the type of x, {}", x.dtype()?))),
        }
    }

    /// A vector that the caller owns.
    pub fn vector(
        host: &impl Host<'py>,
        array: Array<'py>,
        is_read: impl Fn(&Buffer<'py>) -> bool,
    ) -> Result<Self> {
        match Buffer::simple(&array) {
            Some(buffer) if array.writable && !is_read(&buffer) => {
                Ok(Self { buffer, destination: Destination::Direct })
            }
            _ => Self::given(host, array.clone(), &Arrangement::rows(&array.shape, 0), is_read),
        }
    }

    pub fn collides(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.array(), other.array());
        self.buffer.overlaps(&other.buffer) || (ours.data == theirs.data && ours.len() > 0)
    }

    fn array(&self) -> &Array<'py> {
        match &self.destination {
            Destination::Deferred(array) => array,
            _ => &self.buffer.array,
        }
    }

    pub fn output(&mut self) -> Result<Output<'_>> {
        let Buffer { ref array, width, pitch, .. } = self.buffer;
        let (dtype, region) = (array.dtype()?, self.buffer.region());
        // SAFETY: the array is plain, writable and alive, and shares no memory with what is read.
        let output = unsafe {
            let resident = region.map(|region| Output::from_input(region));
            resident
                .unwrap_or_else(|| Output::from_raw_parts(array.data, self.buffer.span(), dtype))
        };
        Ok(if pitch == width { output } else { output.row_stride(pitch) })
    }

    /// The values of a vector that the caller owns.
    pub fn values_mut<T: Stored>(&mut self) -> Result<&mut [T]> {
        // SAFETY: as in `output`, and the pointer is to a vector of `T`.
        Ok(unsafe { self.buffer.typed()?.as_mut() })
    }

    /// Delivers what was written, and returns the array that holds it.
    pub fn finish(self, host: &impl Host<'py>) -> Result<Object<'py>> {
        match self.destination {
            Destination::Fresh => {}
            Destination::Direct => host.mark_changed(&self.buffer.array)?,
            Destination::Deferred(array) => {
                host.assign(&array, &self.buffer.array)?;
                return Ok(array.object.clone());
            }
        }
        Ok(self.buffer.array.object.clone())
    }
}

/// A Rust type that an array's memory can be read as, whatever its bits.
pub trait Stored: Copy {
    const SCALAR: Scalar;
    const NAME: &str;
}

macro_rules! stored {
    ($($type:ty: $scalar:expr, $name:literal;)*) => {$(
        impl Stored for $type {
            const SCALAR: Scalar = $scalar;
            const NAME: &str = $name;
        }
    )*};
}

stored! {
    u8: Scalar::Bool, "booleans";
    i32: Scalar::Int32, "int32";
    i64: Scalar::Int64, "int64";
    f64: Scalar::Float(normkit::DType::F64), "float64";
}
