//! A CUDA device, and the kernels loaded on it.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::{Mutex, PoisonError, RwLock};

use cudarc::driver::sys::{self, CUdevice_attribute::*, CUresult};
use normkit::{Error, Result};

use super::cache;
use crate::kernel::Variant;
use crate::launch::KernelId;

const DRIVER: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// A CUDA device. There is one value for each, which lasts as long as the process.
#[derive(Debug)]
pub struct Device {
    pub(super) name: String,
    pub(super) processors: usize,
    capability: u32,
    context: usize,
    kernels: RwLock<Kernels>,
}

#[derive(Debug, Default)]
struct Kernels {
    ids: HashMap<Variant, KernelId>,
    functions: Vec<Function>,
}

#[derive(Clone, Copy, Debug)]
pub struct Function {
    pub handle: usize,
    pub variant: Variant,
    pub shared_bytes: u32,
}

pub fn check(status: CUresult) -> Result<()> {
    status.result().map_err(|error| Error::Device(format!("CUDA: {error}")))
}

impl Device {
    /// The device with this number.
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static DEVICES: Mutex<BTreeMap<usize, &Device>> = Mutex::new(BTreeMap::new());
        let mut devices = DEVICES.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = devices.get(&ordinal) {
            return Ok(device);
        }
        let device = Box::leak(Box::new(Self::open(ordinal)?));
        Ok(devices.entry(ordinal).or_insert(device))
    }

    fn open(ordinal: usize) -> Result<Self> {
        // cudarc panics without the driver.
        // SAFETY: the driver is safe to load.
        let _driver = unsafe { libloading::Library::new(DRIVER) }.map_err(|_| {
            Error::Device(format!("found no NVIDIA driver: {DRIVER} cannot be loaded"))
        })?;
        let (mut device, mut context, mut name) = (0, ptr::null_mut(), [0u8; 256]);
        // SAFETY: each call writes only through its first argument, within the length given.
        unsafe {
            check(sys::cuInit(0))?;
            check(sys::cuDeviceGet(&raw mut device, ordinal.try_into().unwrap_or(i32::MAX)))?;
            check(sys::cuDevicePrimaryCtxRetain(&raw mut context, device))?;
            check(sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: it writes only `value`.
            check(unsafe { sys::cuDeviceGetAttribute(&raw mut value, which, device) })
                .map(|()| value as u32)
        };
        Ok(Self {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            processors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            capability: 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            context: context.expose_provenance(),
            kernels: RwLock::default(),
        })
    }

    /// Runs `work` with this device's context current, and then restores the thread's own.
    pub(super) fn in_context<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let mut current = ptr::null_mut();
        // SAFETY: the calls write only `current`, and the context is retained for good.
        unsafe {
            check(sys::cuCtxGetCurrent(&raw mut current))?;
            if current.addr() == self.context {
                return Ok(work());
            }
            check(sys::cuCtxPushCurrent_v2(ptr::with_exposed_provenance_mut(self.context)))?;
            let outcome = work();
            check(sys::cuCtxPopCurrent_v2(&raw mut current)).map(|()| outcome)
        }
    }

    pub(super) fn call(&self, work: impl FnOnce() -> CUresult) -> Result<()> {
        check(self.in_context(work)?)
    }

    pub(super) fn function(&self, kernel: KernelId) -> Function {
        self.kernels.read().unwrap_or_else(PoisonError::into_inner).functions[kernel]
    }

    pub(super) fn load(&self, variant: &Variant) -> Result<KernelId> {
        if let Some(&id) =
            self.kernels.read().unwrap_or_else(PoisonError::into_inner).ids.get(variant)
        {
            return Ok(id);
        }
        let binary = cache::binary(variant, self.capability)?;
        let name = CString::new(variant.name()).expect("a name without NUL");
        let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the image is what NVRTC made, and the calls write only their first arguments.
        unsafe {
            self.call(|| sys::cuModuleLoadData(&raw mut module, binary.image.as_ptr().cast()))?;
            self.call(|| sys::cuModuleGetFunction(&raw mut function, module, name.as_ptr()))?;
        }
        let Kernels { ids, functions } =
            &mut *self.kernels.write().unwrap_or_else(PoisonError::into_inner);
        let (handle, shared_bytes) = (function.expose_provenance(), binary.shared_bytes);
        functions.push(Function { handle, variant: *variant, shared_bytes });
        Ok(*ids.entry(*variant).or_insert(functions.len() - 1))
    }
}
