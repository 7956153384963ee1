//! Printing that cannot panic. A reader that has gone is no reason to stop a run, or to change the exit code.

/// Like `println!`, for results.
macro_rules! say {
    ($($message:tt)*) => {
        drop(std::io::Write::write_all(&mut std::io::stdout(), (format!($($message)*) + "\n").as_bytes()))
    };
}

/// Like `eprintln!`, for everything else.
macro_rules! note {
    ($($message:tt)*) => {
        drop(std::io::Write::write_all(&mut std::io::stderr(), (format!($($message)*) + "\n").as_bytes()))
    };
}

pub(crate) use {note, say};
