//! Turns kernel sources into machine code with NVRTC, and caches that on disk.

use std::ffi::{CStr, CString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use cudarc::nvrtc::result::{self, NvrtcError};
use cudarc::nvrtc::sys;

use crate::Error;
use crate::cuda::abi::layout_assertions;

const HEADERS: &str = concat!(
    include_str!("../kernels/prelude.cuh"),
    include_str!("../kernels/epilogue.cuh")
);

/// One `.cu` file with values for its parameters.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(in crate::cuda) struct KernelSource {
    pub name: &'static str,
    pub source: &'static str,
    pub defines: Vec<(&'static str, usize)>,
}

/// Where compiled kernels are kept: `$ACTORLM_CACHE/kernels`, or under the user's cache folder.
pub(in crate::cuda) fn cache_folder() -> Option<PathBuf> {
    let root = std::env::var_os("ACTORLM_CACHE").map(PathBuf::from);
    let root = root.or_else(|| Some(dirs::cache_dir()?.join("actorlm")))?;
    Some(root.join("kernels"))
}

impl KernelSource {
    /// The source after the headers that all kernels share.
    pub fn text(&self) -> String {
        format!("{HEADERS}#line 1\n{}", self.source)
    }

    /// The cubin for `sm_{arch}`. A cache that is damaged or cannot be written only costs time.
    pub fn cubin(&self, arch: usize, cache: Option<&Path>) -> Result<Vec<u8>, Error> {
        let mut options = vec![
            // The suffix brings the instructions that Hopper alone has.
            format!("-arch=sm_{arch}{}", if arch == 90 { "a" } else { "" }),
            "--fmad=false".into(),
            "-std=c++17".into(),
            // Each unit leaves some of the shared headers unused.
            "-diag-suppress=177".into(),
        ];
        options.extend(
            self.defines
                .iter()
                .map(|(name, value)| format!("-D{name}={value}")),
        );
        let mut source = self.text();
        source += &layout_assertions(&source);
        let key = checksum(&(&source, &options, nvrtc_version()));
        let path = cache.map(|folder| folder.join(format!("{}-{key:016x}.cubin", self.name)));
        if let Some(cubin) = path.as_deref().and_then(read_cached) {
            return Ok(cubin);
        }
        let cubin = compile(self.name, source, &options).map_err(|log| {
            Error::DeviceUnavailable(format!(
                "NVRTC cannot build {}.cu for sm_{arch}; install the NVRTC that matches the \
                 driver. It said: {log}",
                self.name
            ))
        })?;
        if let Some(path) = path
            && let Err(cause) = write_cached(&path, &cubin)
        {
            tracing::warn!(?path, %cause, "cannot cache a kernel; set ACTORLM_CACHE to a writable folder");
        }
        Ok(cubin)
    }
}

fn checksum(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A cached file is the cubin and then its checksum, so a torn or racing write is just a miss.
fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let bytes = std::fs::read(path).ok()?;
    let (cubin, stored) = bytes.split_last_chunk()?;
    (checksum(&cubin) == u64::from_le_bytes(*stored)).then(|| cubin.to_vec())
}

fn write_cached(path: &Path, cubin: &[u8]) -> std::io::Result<()> {
    std::fs::create_dir_all(path.parent().expect("the path is inside a folder"))?;
    std::fs::write(path, [cubin, &checksum(&cubin).to_le_bytes()].concat())
}

pub(in crate::cuda) fn nvrtc_version() -> (i32, i32) {
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: both pointers are to live integers.
    unsafe { sys::nvrtcVersion(&raw mut major, &raw mut minor) };
    (major, minor)
}

fn compile(name: &str, source: String, options: &[String]) -> Result<Vec<u8>, String> {
    let describe = |error: NvrtcError| format!("{:?}", error.0);
    let source = CString::new(source).expect("sources hold no NUL");
    let name = CString::new(format!("{name}.cu")).expect("names hold no NUL");
    let program = result::create_program(&source, Some(&name)).map_err(describe)?;
    // SAFETY: the program and its strings live until it is destroyed at the end, the log ends in a
    // NUL, and the cubin's buffer has the size that NVRTC gave.
    unsafe {
        let cubin = result::compile_program(program, options).and_then(|()| {
            let mut len = 0;
            sys::nvrtcGetCUBINSize(program, &raw mut len).result()?;
            let mut cubin = vec![0_u8; len];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result()?;
            Ok(cubin)
        });
        let cubin = cubin.map_err(|error| match result::get_program_log(program) {
            Ok(log) => CStr::from_ptr(log.as_ptr()).to_string_lossy().into_owned(),
            Err(_) => describe(error),
        });
        let _ = result::destroy_program(program);
        cubin
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_refuses_a_struct_that_differs_from_the_hosts() {
        let error_for = |source| {
            KernelSource {
                name: "test",
                source,
                defines: vec![],
            }
            .cubin(90, None)
            .err()
        };
        assert!(error_for("struct Logprob { u32 token; float logprob; };").is_none());
        let swapped = error_for("struct Logprob { float logprob; u32 token; };").unwrap();
        assert!(
            swapped.to_string().contains("Logprob.token is elsewhere"),
            "{swapped}"
        );
        let longer = error_for("struct Logprob { u32 token; float logprob, more; };").unwrap();
        assert!(
            longer.to_string().contains("Logprob has another size"),
            "{longer}"
        );
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_output_is_cached_and_a_damaged_cache_is_rebuilt() {
        let folder = tempfile::tempdir().unwrap();
        let unit = KernelSource {
            name: "random",
            source: include_str!("../kernels/random.cu"),
            defines: vec![],
        };
        let cubin = unit.cubin(90, Some(folder.path())).unwrap();
        let path = folder
            .path()
            .read_dir()
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .path();

        write_cached(&path, b"from the cache").unwrap();
        assert_eq!(
            unit.cubin(90, Some(folder.path())).unwrap(),
            b"from the cache"
        );
        std::fs::write(&path, &cubin[..cubin.len() / 2]).unwrap();
        assert_eq!(unit.cubin(90, Some(folder.path())).unwrap(), cubin);
        assert_eq!(read_cached(&path).unwrap(), cubin);
    }
}
