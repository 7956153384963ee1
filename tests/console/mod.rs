//! Ctrl-C on Windows, where it goes to every process of a console and can be sent only from within.

use std::os::windows::process::CommandExt;
use std::process::{Child, Command};
use windows_sys::Win32::System::Console::{
    AttachConsole, CTRL_C_EVENT, FreeConsole, GenerateConsoleCtrlEvent, SetConsoleCtrlHandler,
};
use windows_sys::Win32::System::Threading::CREATE_NO_WINDOW;

/// Gives a program a console that the tests do not share.
pub fn own_console(command: &mut Command) -> &mut Command {
    // A child inherits whether Ctrl-C is ignored, and whatever started the tests may have asked for that.
    // SAFETY: without a handler, the call only clears that setting.
    unsafe { SetConsoleCtrlHandler(None, 0) };
    command.creation_flags(CREATE_NO_WINDOW)
}

/// Has another copy of this program join the child's console, and press the keys there.
pub fn press_ctrl_c(child: &Child) {
    let mut visitor = Command::new(std::env::current_exe().unwrap());
    visitor.args(["console::visit", "--exact", "--ignored"]).env("CONSOLE_OF", child.id().to_string());
    let output = visitor.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}

#[test]
#[ignore = "press_ctrl_c runs it"]
fn visit() {
    let Ok(pid) = std::env::var("CONSOLE_OF") else { return };
    // SAFETY: the calls take no pointer. Without a handler, the third makes this process ignore the keys.
    unsafe {
        FreeConsole();
        assert_ne!(AttachConsole(pid.parse().unwrap()), 0);
        assert_ne!(SetConsoleCtrlHandler(None, 1), 0);
        assert_ne!(GenerateConsoleCtrlEvent(CTRL_C_EVENT, 0), 0);
    }
}
