//! NumPy arrays, on rayon's threads.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::thread::LocalKey;

use normkit::{DType, Engine, Executor, Rayon};
use numpy::npyffi::{
    _PyArray_GET_ITEM_DATA, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, get_type_object,
};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyEllipsis, PyTuple};

use crate::array::{Array, Description, Host, Object, Scalar, Shape, Strides};
use crate::backward::{Each, backward};
use crate::call::{Call, count, extract, fraction};
use crate::error::{Result, bad_type, bad_value, to_python};
use crate::forward::forward;
use crate::plan::Record;
use crate::state::{Update, read_summary};
use crate::threads::ForkSafe;

static MAX_THREADS: AtomicUsize = AtomicUsize::new(usize::MAX);
static POOL_OWNER: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static ENGINE: RefCell<Engine> =
        Engine::new().with_executor(ForkSafe { pool: Limited, owner: &POOL_OWNER }).into();
}

/// Rayon's threads, as many as `set_num_threads` allows.
struct Limited;

impl Executor for Limited {
    fn threads(&self) -> usize {
        Rayon { max_threads: Some(MAX_THREADS.load(Ordering::Relaxed)) }.threads()
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        Rayon::default().run(jobs, job);
    }
}

struct NumPy;

fn scalar(dtype: &Bound<PyArrayDescr>) -> PyResult<Scalar> {
    Ok(match (dtype.kind(), dtype.char(), dtype.itemsize()) {
        (b'f', b'e', 2) => Scalar::Float(DType::F16),
        (b'f', _, 4) => Scalar::Float(DType::F32),
        (b'f', _, 8) => Scalar::Float(DType::F64),
        (b'b', _, 1) => Scalar::Bool,
        (b'i', _, 4) => Scalar::Int32,
        (b'i', _, 8) => Scalar::Int64,
        (_, _, 2) if dtype.typeobj().name()? == "bfloat16" => Scalar::Float(DType::BF16),
        _ => Scalar::Other,
    })
}

impl<'py> Host<'py> for NumPy {
    const SHARES_GRADIENTS: bool = false;
    const ENGINE: &'static LocalKey<RefCell<Engine>> = &ENGINE;

    fn read(&self, name: &'static str, object: &Object<'py>) -> Result<Array<'py>> {
        let Ok(array) = object.cast::<PyUntypedArray>() else {
            return Err(bad_type(name, "a NumPy array", object.get_type().name()?));
        };
        let dtype = array.dtype();
        let size = dtype.itemsize().max(1) as isize;
        // SAFETY: the pointer is to the living array.
        let raw = unsafe { &*_PyArray_GET_ITEM_DATA(array.as_array_ptr()) };
        let swapped = dtype.is_native_byteorder() == Some(false);
        let whole_steps = array.strides().iter().all(|stride| stride % size == 0);
        Ok(Array::new(Description {
            name,
            object: object.clone(),
            data: raw.data.cast(),
            device: None,
            scalar: scalar(&dtype)?,
            shape: Shape::from_slice(array.shape()),
            strides: array.strides().iter().map(|stride| stride / size).collect(),
            plain: !swapped && whole_steps && raw.data.addr().is_multiple_of(size as usize),
            writable: raw.flags & NPY_ARRAY_WRITEABLE != 0,
        }))
    }

    fn empty(&self, like: &Array<'py>, strides: &[isize]) -> Result<Array<'py>> {
        let py = like.object.py();
        let mut dtype = like.object.cast::<PyUntypedArray>().map_err(PyErr::from)?.dtype();
        if dtype.is_native_byteorder() == Some(false) {
            dtype =
                PyArrayDescr::new(py, dtype.call_method1(intern!(py, "newbyteorder"), ("=",))?)?;
        }
        let mut shape: Strides = like.shape.iter().map(|&size| size as isize).collect();
        let mut bytes: Strides =
            strides.iter().map(|step| step * dtype.itemsize() as isize).collect();
        // SAFETY: the strides are dense, so they stay within what NumPy allocates for the shape.
        let object = unsafe {
            let array = PY_ARRAY_API.PyArray_NewFromDescr(
                py,
                get_type_object(py, NpyTypes::PyArray_Type),
                dtype.into_dtype_ptr(),
                shape.len() as _,
                shape.as_mut_ptr(),
                bytes.as_mut_ptr(),
                std::ptr::null_mut(),
                0,
                std::ptr::null_mut(),
            );
            Bound::from_owned_ptr_or_err(py, array)?
        };
        self.read(like.name, &object)
    }

    fn assign(&self, destination: &Array<'py>, source: &Array<'py>) -> Result<()> {
        let everything = PyEllipsis::get(source.object.py());
        Ok(destination.object.set_item(everything, &source.object)?)
    }

    fn mark_changed(&self, _: &Array<'py>) -> Result<()> {
        Ok(())
    }
}

#[pyfunction]
pub fn numpy_forward<'py>(
    call: &Bound<'py, PyTuple>,
    save: bool,
) -> PyResult<Option<(Object<'py>, Option<Record>)>> {
    to_python(forward(&NumPy, &Call::new(call), save))
}

#[pyfunction]
pub fn numpy_backward<'py>(
    record: &Record,
    arrays: &Bound<'py, PyTuple>,
    dy: &Object<'py>,
    wanted: Each<bool>,
    out: &Object<'py>,
) -> PyResult<Option<Each<Option<Object<'py>>>>> {
    to_python(backward(&NumPy, record, &Call::new(arrays), dy, wanted, out, None))
}

#[pyfunction]
pub fn absorb<'py>(
    summary: &Object<'py>,
    increment: &Object<'py>,
    decay: &Object<'py>,
) -> PyResult<()> {
    let run = || {
        let update = Update::absorbed(&NumPy, summary, fraction("decay", decay)?, &|_| false)?;
        update.apply(&NumPy, read_summary(&NumPy, summary)?, read_summary(&NumPy, increment)?)
    };
    to_python(run()).map(drop)
}

#[pyfunction]
pub fn fold<'py>(
    layer: [Object<'py>; 4],
    eps: &Object<'py>,
    pair: [Object<'py>; 2],
) -> PyResult<()> {
    let run = |eps| crate::fold::scale_and_offset(&NumPy, &layer, eps, &pair);
    to_python(extract("eps", "a number", eps).and_then(run)).map(drop)
}

#[pyfunction]
pub fn fold_into_weights<'py>(
    pair: [Object<'py>; 2],
    layer: [Object<'py>; 2],
    layout: &str,
    groups: &Object<'py>,
) -> PyResult<()> {
    let run = |groups| crate::fold::into_weights(&NumPy, &pair, &layer, layout, groups);
    to_python(count("groups", groups).and_then(run)).map(drop)
}

/// Limits the threads that `normkit.numpy` uses. The default is one for each core.
#[pyfunction]
pub fn set_num_threads(threads: &Object) -> PyResult<()> {
    let set = |threads| match threads {
        0 => Err(bad_value("threads", "at least 1", 0)),
        _ => Ok(MAX_THREADS.swap(threads, Ordering::Relaxed)),
    };
    to_python(count("threads", threads).and_then(set)).map(drop)
}
