//! One copy of NVRTC.
//!
//! cudarc looks only for the library of the CUDA version that it was built for, and only on the loader's path, so this
//! module loads the library itself.

use super::places::children;
use crate::driver::Version;
use libloading::Library;
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};

type Handle = *mut c_void;
type Strings = *const *const c_char;

/// The loaded library.
pub struct Nvrtc {
    library: Library,
    _builtins: Vec<Library>,
    pub path: PathBuf,
    pub version: Version,
    /// The architectures that it compiles for.
    pub archs: Vec<u32>,
}

/// Calls a function of the library, which returns 0 on success.
macro_rules! call {
    ($library:expr, $name:expr, $($argument:expr => $ty:ty),*) => {{
        let function = $library.get::<unsafe extern "C" fn($($ty),*) -> c_int>($name);
        match function.map_err(|error| error.to_string())?($($argument),*) {
            0 => Ok(()),
            code => Err(format!("{} failed with code {code}", $name)),
        }
    }};
}

impl Nvrtc {
    pub(super) fn load(path: &Path) -> Result<Self, String> {
        let (mut version, mut count) = (Version(0, 0), 0);
        // SAFETY: NVRTC's libraries run no harmful code on loading, and the signatures are those of its header.
        unsafe {
            let library = Library::new(path).map_err(|error| error.to_string())?;
            call!(library, "nvrtcVersion", &mut version.0 => *mut c_int, &mut version.1 => *mut c_int)?;
            call!(library, "nvrtcGetNumSupportedArchs", &mut count => *mut c_int)?;
            let mut archs = vec![0u32; count as usize];
            call!(library, "nvrtcGetSupportedArchs", archs.as_mut_ptr() => *mut u32)?;
            // NVRTC asks the loader for its other half by name, which succeeds off the loader's path only if it is loaded.
            let prefix = if cfg!(windows) { "nvrtc-builtins64" } else { "libnvrtc-builtins.so." };
            let builtins = path.parent().map(|folder| children(folder, prefix)).unwrap_or_default();
            let builtins = builtins.iter().filter_map(|path| Library::new(path).ok()).collect();
            Ok(Self { library, _builtins: builtins, path: path.into(), version, archs })
        }
    }

    /// Compiles a source with named headers, and gives the cubin or the PTX, and the log.
    pub fn compile(
        &self,
        source: &str,
        headers: &[(&str, &str)],
        options: &[String],
        ptx: bool,
    ) -> Result<(Vec<u8>, String), String> {
        let text = |text: &str| CString::new(text).expect("sources and options have no zero");
        let pointers = |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).collect::<Vec<_>>();
        let (names, contents): (Vec<_>, Vec<_>) = headers.iter().map(|(name, body)| (text(name), text(body))).unzip();
        let options: Vec<_> = options.iter().map(|option| text(option)).collect();
        let (source, names, contents, options) =
            (text(source), pointers(&names), pointers(&contents), pointers(&options));
        let (library, mut program) = (&self.library, std::ptr::null_mut());
        // SAFETY: the signatures are those of NVRTC's header. The shadowed strings live to the end of the function, and
        // each output has the size that NVRTC asked for.
        unsafe {
            call!(library, "nvrtcCreateProgram", &mut program => *mut Handle, source.as_ptr() => *const c_char,
                c"kernel.cu".as_ptr() => *const c_char, names.len() as c_int => c_int,
                contents.as_ptr() => Strings, names.as_ptr() => Strings)?;
            let fetch = |name: &str| -> Result<Vec<u8>, String> {
                let mut size = 0;
                call!(library, format!("{name}Size").as_str(), program => Handle, &mut size => *mut usize)?;
                let mut bytes = vec![0; size];
                call!(library, name, program => Handle, bytes.as_mut_ptr() => *mut u8).map(|()| bytes)
            };
            let compiled = call!(library, "nvrtcCompileProgram", program => Handle, options.len() as c_int => c_int,
                options.as_ptr() => Strings);
            let log = fetch("nvrtcGetProgramLog").unwrap_or_default();
            let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
            let image = compiled.and_then(|()| fetch(if ptx { "nvrtcGetPTX" } else { "nvrtcGetCUBIN" }));
            call!(library, "nvrtcDestroyProgram", &mut program => *mut Handle)?;
            image.map_err(|why| format!("{why}\n{log}")).map(|image| (image, log))
        }
    }
}
