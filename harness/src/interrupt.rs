//! Ends a run at Ctrl-C or SIGTERM: with a message, and never in the middle of a write.

use crate::console::note;
use signal_hook::consts::{SIGINT, SIGTERM};
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Each signal, and whether it has come.
static SIGNALS: LazyLock<[(c_int, Arc<AtomicBool>); 2]> =
    LazyLock::new(|| [SIGINT, SIGTERM].map(|signal| (signal, Arc::default())));

/// What to say at the end. The process does not end while this is locked.
static FAREWELL: Mutex<String> = Mutex::new(String::new());

/// From now on a signal prints `farewell`, and then ends the process as it would have. Children end with the process.
pub fn watch(farewell: String) -> std::io::Result<()> {
    *postpone() = farewell;
    listen()?;
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(Duration::from_millis(100));
            drop(postpone());
        }
    });
    Ok(())
}

#[cfg(not(windows))]
fn listen() -> std::io::Result<()> {
    SIGNALS
        .iter()
        .try_for_each(|(signal, has_come)| signal_hook::flag::register(*signal, Arc::clone(has_come)).map(drop))
}

/// Takes Ctrl-C from the console itself. `signal_hook` would go through the C library, where it crashes under Wine.
#[cfg(windows)]
fn listen() -> std::io::Result<()> {
    use windows_sys::Win32::System::Console::{CTRL_C_EVENT, SetConsoleCtrlHandler};
    extern "system" fn handle(event: u32) -> i32 {
        let ([(_, interrupted), _], is_ours) = (&*SIGNALS, event == CTRL_C_EVENT);
        interrupted.fetch_or(is_ours, Ordering::SeqCst);
        is_ours.into()
    }
    // SAFETY: the handler runs on a thread of its own, and only sets a flag.
    match unsafe { SetConsoleCtrlHandler(Some(handle), 1) } {
        0 => Err(std::io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Ends the process if a signal has come, and otherwise keeps it alive for as long as the guard. A terminal sends
/// Ctrl-C to the child too, so this comes before the child's death is put down as a failure.
pub fn postpone() -> MutexGuard<'static, String> {
    let farewell = FAREWELL.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((signal, _)) = SIGNALS.iter().find(|(_, has_come)| has_come.load(Ordering::SeqCst)) {
        note!("\n{farewell}");
        // On Windows this would exit with 3, as an abort does.
        #[cfg(unix)]
        signal_hook::low_level::emulate_default_handler(*signal).ok();
        std::process::exit(128 + signal);
    }
    farewell
}
