//! Finds NVRTC, and compiles with it.
//!
//! cudarc looks only for the library of the CUDA version that it was built for, and only on the loader's path, so this
//! module loads the library itself.

use libloading::Library;
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

const NAMES: [&str; 2] =
    if cfg!(windows) { ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"] } else { ["libnvrtc.so.13", "libnvrtc.so.12"] };

type Handle = *mut c_void;
type Strings = *const *const c_char;

/// The loaded library.
pub struct Nvrtc {
    library: Library,
    _builtins: Vec<Library>,
    pub path: PathBuf,
    pub version: (i32, i32),
}

/// The library that `STRATA_NVRTC` names, or else the first in the usual places.
pub fn nvrtc() -> Result<&'static Nvrtc, String> {
    static FOUND: OnceLock<Result<Nvrtc, String>> = OnceLock::new();
    let found = FOUND.get_or_init(|| match std::env::var_os("STRATA_NVRTC") {
        Some(path) => Nvrtc::load(path.as_ref()).map_err(|why| format!("STRATA_NVRTC={}: {why}", path.display())),
        None => {
            let folders = std::iter::once(PathBuf::new()).chain(folders());
            let mut paths = folders.flat_map(|folder| NAMES.map(|name| folder.join(name)));
            paths.find_map(|path| Nvrtc::load(&path).ok()).ok_or_else(|| format!("{} was not found", NAMES[0]))
        }
    });
    found.as_ref().map_err(String::clone)
}

/// Where the toolkit, conda and pip put it.
fn folders() -> Vec<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    let user = std::env::home_dir().map(|home| home.join(".local"));
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "VIRTUAL_ENV"].into_iter().filter_map(variable);
    let mut folders = Vec::new();
    for root in named.chain(user).chain(["/usr/local/cuda", "/opt/cuda", "/usr/local", "/usr"].map(PathBuf::from)) {
        folders.extend(["lib64", "lib", "bin", "bin/x64", "Library/bin"].map(|folder| root.join(folder)));
        let pythons = children(&root.join("lib"), "python3").into_iter().chain([root.join("Lib")]);
        for packages in pythons.flat_map(|python| [python.join("site-packages"), python.join("dist-packages")]) {
            let within = ["cu13/lib", "cuda_nvrtc/lib", "cu13/bin/x86_64", "cuda_nvrtc/bin"];
            folders.extend(within.map(|folder| packages.join("nvidia").join(folder)));
        }
    }
    folders.retain(|folder| folder.is_dir());
    folders
}

fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix)).map(|entry| entry.path()).collect()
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
    fn load(path: &Path) -> Result<Self, String> {
        let mut version = (0, 0);
        // SAFETY: NVRTC's libraries run no harmful code on loading, and the signature is that of its header.
        unsafe {
            let library = Library::new(path).map_err(|error| error.to_string())?;
            call!(library, "nvrtcVersion", &mut version.0 => *mut c_int, &mut version.1 => *mut c_int)?;
            // NVRTC asks the loader for its other half by name, which succeeds off the loader's path only if it is loaded.
            let prefix = if cfg!(windows) { "nvrtc-builtins64" } else { "libnvrtc-builtins.so." };
            let builtins = path.parent().map(|folder| children(folder, prefix)).unwrap_or_default();
            let builtins = builtins.iter().filter_map(|path| Library::new(path).ok()).collect();
            Ok(Self { library, _builtins: builtins, path: path.into(), version })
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
