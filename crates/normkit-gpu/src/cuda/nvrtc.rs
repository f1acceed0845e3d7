//! Finding NVRTC and its headers, and compiling with them.

use std::env;
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::{Mutex, OnceLock, PoisonError};

use libloading::{Library, Symbol};
use normkit::{Error, Result};

/// Where a root keeps the library and the headers: as a toolkit or conda does, and as the wheels
/// for CUDA 13 and for CUDA 12 do below their `nvidia` directory.
const LAYOUTS: [(&str, &str); 7] = [
    ("lib64", "include"),
    ("lib", "include"),
    ("lib", "targets/*/include"),
    ("lib/*-linux-gnu", "include"),
    ("bin/**", "include"),
    ("cu[0-9]*/lib", "cu[0-9]*/include"),
    ("cuda_nvrtc/*", "cuda_runtime/include"),
];

const LIBRARY: &str = if cfg!(windows) { "nvrtc64_*_0.dll" } else { "libnvrtc.so.*" };
const BUILTINS: &str =
    if cfg!(windows) { "nvrtc-builtins64_*.dll" } else { "libnvrtc-builtins.so.*" };
const HEADER: &str = "cuda_bf16.h";

static SEARCH_PATHS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Adds a place to look for NVRTC, after `NORMKIT_CUDA_PATH` and before the usual ones: a toolkit,
/// or the `nvidia` directory among Python's packages. Once NVRTC is found, it has no effect.
pub fn add_search_path(root: impl Into<PathBuf>) {
    SEARCH_PATHS.lock().unwrap_or_else(PoisonError::into_inner).push(root.into());
}

fn roots() -> Vec<PathBuf> {
    let named = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    if let Some(chosen) = named("NORMKIT_CUDA_PATH") {
        return vec![chosen];
    }
    let mut roots = SEARCH_PATHS.lock().unwrap_or_else(PoisonError::into_inner).clone();
    roots.extend(["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(named));
    roots.extend(["/usr/local/cuda", "/opt/cuda", "/usr"].map(PathBuf::from));
    roots
}

/// The last match, which is the newest version.
fn find(root: &Path, pattern: &str) -> Option<PathBuf> {
    let root = glob::Pattern::escape(root.to_str()?);
    glob::glob(&format!("{root}/{pattern}")).ok()?.flatten().last()
}

/// The library and the directory of headers.
fn locate(roots: &[PathBuf]) -> Result<(PathBuf, PathBuf)> {
    let mut missing = format!("NVRTC ({LIBRARY})");
    for root in roots {
        for (libraries, headers) in LAYOUTS {
            let Some(library) = find(root, &format!("{libraries}/{LIBRARY}")) else { continue };
            match find(root, &format!("{headers}/{HEADER}")).as_deref().and_then(Path::parent) {
                Some(headers) => return Ok((library, headers.into())),
                None => {
                    missing = format!("CUDA's headers ({HEADER}) to go with {}", library.display())
                }
            }
        }
    }
    Err(Error::Device(format!(
        "cannot find {missing} under any of {roots:?}: install PyTorch's CUDA wheel or a CUDA \
         toolkit, or set NORMKIT_CUDA_PATH to one"
    )))
}

pub struct Nvrtc {
    library: Library,
    /// NVRTC loads this by name, which works only if it is on the loader's path or already loaded.
    _builtins: Option<Library>,
    headers: PathBuf,
    pub version: [c_int; 2],
}

type Program = *mut c_void;
type Texts = *const *const c_char;

fn failed(error: impl std::fmt::Display) -> Error {
    Error::Device(format!("NVRTC: {error}"))
}

impl Nvrtc {
    pub fn get() -> Result<&'static Self> {
        static NVRTC: OnceLock<Nvrtc> = OnceLock::new();
        if let Some(nvrtc) = NVRTC.get() {
            return Ok(nvrtc);
        }
        let nvrtc = Self::load()?;
        Ok(NVRTC.get_or_init(|| nvrtc))
    }

    fn load() -> Result<Self> {
        let (path, headers) = locate(&roots())?;
        let open = |path: PathBuf| {
            // SAFETY: NVIDIA's libraries are safe to load.
            unsafe { Library::new(&path) }.map_err(|e| failed(format!("{path:?}: {e}")))
        };
        let builtins = path.parent().and_then(|directory| find(directory, BUILTINS));
        let _builtins = builtins.map(open).transpose()?;
        let mut nvrtc = Self { library: open(path)?, _builtins, headers, version: [0; 2] };
        let [mut major, mut minor] = nvrtc.version;
        // SAFETY: that is the function's type, and it writes only the two numbers.
        unsafe {
            let version: Symbol<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int> =
                nvrtc.library.get("nvrtcVersion").map_err(failed)?;
            version(&raw mut major, &raw mut minor);
        }
        nvrtc.version = [major, minor];
        Ok(nvrtc)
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

    /// Reads one of a program's results, whose size another function gives.
    ///
    /// # Safety
    ///
    /// The program must be alive, and `name` be such a function.
    unsafe fn result(&self, program: Program, name: &str) -> Result<Vec<u8>> {
        // SAFETY: those are the functions' types, and the second writes what the first counted.
        unsafe {
            let measure: Symbol<unsafe extern "C" fn(Program, *mut usize) -> c_int> =
                self.library.get(format!("{name}Size").as_str()).map_err(failed)?;
            let fetch: Symbol<unsafe extern "C" fn(Program, *mut u8) -> c_int> =
                self.library.get(name).map_err(failed)?;
            let mut size = 0;
            measure(program, &raw mut size);
            let mut bytes = vec![0; size];
            match fetch(program, bytes.as_mut_ptr()) {
                0 => Ok(bytes),
                status => Err(failed(format!("{name} returned {status}"))),
            }
        }
    }

    pub fn compile(&self, source: &str, options: &[String]) -> Result<Vec<u8>> {
        let headers = format!("--include-path={}", self.headers.display());
        let text = |text: &str| CString::new(text).map_err(failed);
        let options: Vec<_> =
            options.iter().chain([&headers]).map(|at| text(at)).collect::<Result<_>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (source, mut program) = (text(source)?, ptr::null_mut());
        // SAFETY: those are the functions' types, and the program lives from first to last.
        unsafe {
            type Create = unsafe extern "C" fn(
                *mut Program,
                *const c_char,
                *const c_char,
                c_int,
                Texts,
                Texts,
            ) -> c_int;
            let create: Symbol<Create> = self.library.get("nvrtcCreateProgram").map_err(failed)?;
            let compile: Symbol<unsafe extern "C" fn(Program, c_int, Texts) -> c_int> =
                self.library.get("nvrtcCompileProgram").map_err(failed)?;
            let destroy: Symbol<unsafe extern "C" fn(*mut Program) -> c_int> =
                self.library.get("nvrtcDestroyProgram").map_err(failed)?;
            let (name, none) = (c"normkit.cu".as_ptr(), ptr::null());
            if create(&raw mut program, source.as_ptr(), name, 0, none, none) != 0 {
                return Err(failed("cannot create a program"));
            }
            let outcome = match compile(program, options.len() as c_int, options.as_ptr()) {
                0 => self.result(program, "nvrtcGetCUBIN"),
                _ => self.result(program, "nvrtcGetProgramLog").and_then(|log| {
                    Err(failed(String::from_utf8_lossy(&log).trim_end_matches('\0')))
                }),
            };
            destroy(&raw mut program);
            outcome
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn it_names_what_is_missing_and_finds_what_a_wheel_brings() {
        let directory = tempfile::tempdir().unwrap();
        let roots = [directory.path().to_path_buf()];
        let add = |name: &str| {
            let path = roots[0].join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, "").map(|()| path).unwrap()
        };
        assert!(locate(&roots).unwrap_err().to_string().starts_with("cannot find NVRTC"));
        let library = add(&format!("cuda_nvrtc/lib/{}", LIBRARY.replace('*', "12")));
        assert!(locate(&roots).unwrap_err().to_string().starts_with("cannot find CUDA's headers"));
        let header = add("cuda_runtime/include/cuda_bf16.h");
        assert_eq!(locate(&roots), Ok((library, header.parent().unwrap().into())));
    }
}
