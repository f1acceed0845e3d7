//! Where NVRTC may be, and which version to take.

use std::env;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

/// The versions of CUDA that the kernels are known to compile with, newest first.
const MAJORS: [u32; 2] = [13, 12];

/// Where a root keeps libraries: as `torch/lib`, a toolkit, conda or a distribution does, and as
/// the wheels for CUDA 13 and 12 do below their `nvidia` directory. `*` is the major version.
const DIRECTORIES: &[&str] = if cfg!(windows) {
    &["", "bin/x64", "bin", "Library/bin", "cu*/bin/x86_64", "cuda_nvrtc/bin"]
} else {
    &["", "lib64", "lib", "cu*/lib", "cuda_nvrtc/lib"]
};

#[derive(Clone, Default)]
struct Preference {
    major: Option<u32>,
    roots: Vec<PathBuf>,
}

static PREFERENCE: Mutex<Preference> = Mutex::new(Preference { major: None, roots: Vec::new() });

/// Adds a place to look for NVRTC, after `NORMKIT_CUDA_PATH` and before the usual ones: a toolkit,
/// the library's directory, or the `nvidia` directory among Python's packages. Once NVRTC is found,
/// it has no effect.
pub fn add_search_path(root: impl Into<PathBuf>) {
    PREFERENCE.lock().unwrap_or_else(PoisonError::into_inner).roots.push(root.into());
}

/// Looks first for the NVRTC of this major version of CUDA: the one that a framework was built for.
pub fn prefer_version(major: u32) {
    PREFERENCE.lock().unwrap_or_else(PoisonError::into_inner).major = Some(major);
}

pub fn library_name(major: u32) -> String {
    if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
}

pub fn builtins_name(major: i32, minor: i32) -> String {
    match cfg!(windows) {
        true => format!("nvrtc-builtins64_{major}{minor}.dll"),
        false => format!("libnvrtc-builtins.so.{major}.{minor}"),
    }
}

/// The places to try, for a driver that runs the code of CUDA versions up to `newest`.
pub struct Search {
    majors: Vec<u32>,
    roots: Vec<PathBuf>,
    /// Whether the system's loader is asked too.
    by_name: bool,
}

impl Search {
    pub fn new(newest: u32) -> Self {
        let named = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let Preference { major, mut roots } =
            PREFERENCE.lock().unwrap_or_else(PoisonError::into_inner).clone();
        roots.extend(["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(named));
        roots.extend(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
        let chosen = named("NORMKIT_CUDA_PATH");
        let by_name = chosen.is_none();
        Self { majors: majors(major, newest), roots: chosen.map_or(roots, |at| vec![at]), by_name }
    }

    /// The files that exist, and bare names, best first.
    pub fn candidates(&self) -> impl Iterator<Item = PathBuf> {
        self.majors.iter().flat_map(|&major| {
            let within = move |root: &PathBuf, directory: &str| {
                root.join(directory.replace('*', &major.to_string())).join(library_name(major))
            };
            let roots = self.roots.iter();
            let files = roots.flat_map(move |at| DIRECTORIES.iter().map(move |d| within(at, d)));
            files
                .filter(|file| file.exists())
                .chain(self.by_name.then(|| library_name(major).into()))
        })
    }

    /// What to tell a user for whom there is no candidate.
    pub fn advice(&self) -> String {
        if self.majors.is_empty() {
            return "NVIDIA's driver is older than CUDA 12: update it".into();
        }
        let names: Vec<_> = self.majors.iter().map(|&major| library_name(major)).collect();
        format!(
            "cannot find NVRTC ({}) under any of {:?}: install PyTorch's CUDA wheel or a CUDA \
             toolkit, or set NORMKIT_CUDA_PATH to one",
            names.join(" or "),
            self.roots
        )
    }
}

fn majors(preferred: Option<u32>, newest: u32) -> Vec<u32> {
    let others = MAJORS.into_iter().filter(|&major| Some(major) != preferred);
    preferred.into_iter().chain(others).filter(|major| (12..=newest).contains(major)).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_frameworks_version_comes_first_and_none_is_newer_than_the_driver() {
        let directory = tempfile::tempdir().unwrap();
        let search = |preferred, newest| Search {
            majors: majors(preferred, newest),
            roots: vec![directory.path().into()],
            by_name: false,
        };
        assert_eq!(search(None, 13).candidates().count(), 0);
        assert!(search(None, 13).advice().starts_with("cannot find NVRTC"));
        assert!(search(Some(11), 11).advice().contains("older than CUDA 12"));

        let wheels = match cfg!(windows) {
            true => [(12, "cuda_nvrtc/bin"), (13, "cu13/bin/x86_64")],
            false => [(12, "cuda_nvrtc/lib"), (13, "cu13/lib")],
        };
        let [twelve, thirteen] = wheels.map(|(major, within)| {
            let file = directory.path().join(within).join(library_name(major));
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(&file, "").map(|()| file).unwrap()
        });
        for (preferred, newest, expected) in [
            (None, 13, &thirteen),
            (Some(12), 13, &twelve),
            (None, 12, &twelve),
            (Some(14), 14, &thirteen),
        ] {
            assert_eq!(search(preferred, newest).candidates().next().as_ref(), Some(expected));
        }
    }
}
