//! Compiling with NVRTC. The kernels include no header, so the library is all that is needed.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr;
use std::sync::OnceLock;

use libloading::Library;
use normkit::{Error, Result};

use super::library::{functions, reason};
use super::search::{Search, builtins_name};

type Program = *mut c_void;
type Texts = *const *const c_char;

functions! {
    /// As `nvrtc.h` declares them.
    Functions {
        version = nvrtcVersion(*mut c_int, *mut c_int);
        create = nvrtcCreateProgram(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts);
        compile = nvrtcCompileProgram(Program, c_int, Texts);
        destroy = nvrtcDestroyProgram(*mut Program);
        binary_size = nvrtcGetCUBINSize(Program, *mut usize);
        binary = nvrtcGetCUBIN(Program, *mut u8);
        log_size = nvrtcGetProgramLogSize(Program, *mut usize);
        log = nvrtcGetProgramLog(Program, *mut u8);
    }
}

#[derive(Debug)]
pub struct Nvrtc {
    functions: Functions,
    /// NVRTC loads this by name, which works only if it is on the loader's path or already loaded.
    _builtins: Option<Library>,
    pub version: [c_int; 2],
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::Device(format!("NVRTC: {error}"))
}

impl Nvrtc {
    /// One whose major version is at most `newest`.
    pub fn get(newest: u32) -> Result<&'static Self> {
        static NVRTC: OnceLock<Nvrtc> = OnceLock::new();
        if let Some(nvrtc) = NVRTC.get() {
            return Ok(nvrtc);
        }
        let (search, mut failure) = (Search::new(newest), None);
        for path in search.candidates() {
            match Self::open(&path) {
                Ok(nvrtc) => return Ok(NVRTC.get_or_init(|| nvrtc)),
                Err(reason) if path.exists() => {
                    failure.get_or_insert(format!("cannot use NVRTC, {path:?}: {reason}"));
                }
                Err(_) => {}
            }
        }
        Err(Error::Device(failure.unwrap_or_else(|| search.advice())))
    }

    fn open(path: &Path) -> std::result::Result<Self, String> {
        let [mut major, mut minor] = [0; 2];
        // SAFETY: NVIDIA's libraries are safe to load, those are the functions' types, and the
        // call writes only the two numbers.
        unsafe {
            let functions = Functions::bind(Library::new(path).map_err(|error| reason(&error))?)?;
            (functions.version)(&raw mut major, &raw mut minor);
            let _builtins = Library::new(path.with_file_name(builtins_name(major, minor))).ok();
            Ok(Self { functions, _builtins, version: [major, minor] })
        }
    }

    pub fn options(capability: u32) -> Vec<String> {
        vec![
            format!("--gpu-architecture=sm_{capability}"),
            // The passes must round alike, so only the fused operations in the source are fused.
            "--fmad=false".into(),
            // Division to two units in the last place, as in WGSL.
            "--prec-div=false".into(),
        ]
    }

    pub fn compile(&self, source: &str, options: &[String]) -> Result<Vec<u8>> {
        let text = |text: &str| CString::new(text).map_err(failed);
        let options: Vec<_> = options.iter().map(|option| text(option)).collect::<Result<_>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (nvrtc, source, mut program) = (&self.functions, text(source)?, ptr::null_mut());
        let (name, none) = (c"normkit.cu".as_ptr(), ptr::null());
        // SAFETY: the program lives from first to last, and `fetch` writes what `measure` counted.
        unsafe {
            if (nvrtc.create)(&raw mut program, source.as_ptr(), name, 0, none, none) != 0 {
                return Err(failed("cannot create a program"));
            }
            let compiled = (nvrtc.compile)(program, options.len() as c_int, options.as_ptr()) == 0;
            let (measure, fetch) = match compiled {
                true => (nvrtc.binary_size, nvrtc.binary),
                false => (nvrtc.log_size, nvrtc.log),
            };
            let mut size = 0;
            measure(program, &raw mut size);
            let mut bytes = vec![0; size];
            let status = fetch(program, bytes.as_mut_ptr());
            (nvrtc.destroy)(&raw mut program);
            match (status, compiled) {
                (0, true) => Ok(bytes),
                (0, false) => Err(failed(String::from_utf8_lossy(&bytes).trim_end_matches('\0'))),
                _ => Err(failed(format!("reading its result returned {status}"))),
            }
        }
    }
}
