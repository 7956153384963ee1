//! A process that cannot outlive its handle or the harness.

use crate::error::Stop;
use crate::host::monitor::{self, Monitor};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

pub struct Child {
    process: std::process::Child,
    pub monitor: Monitor,
    /// The file that takes its messages, and where in it they begin.
    log: (PathBuf, u64),
}

impl Child {
    /// Starts it. With `pipes` its input and output are the caller's; everything else goes to the end of `log`.
    pub fn spawn(command: &mut Command, log: &Path, pipes: bool) -> Result<Self, Stop> {
        let mut spawn = || -> std::io::Result<Self> {
            let file = File::options().append(true).create(true).open(log)?;
            let log = (log.to_owned(), file.metadata()?.len());
            let (input, output) =
                if pipes { (Stdio::piped(), Stdio::piped()) } else { (Stdio::null(), file.try_clone()?.into()) };
            strata_system::tie_to_parent(command);
            let vram_before = monitor::vram_in_use();
            let process = command.stdin(input).stdout(output).stderr(file).spawn()?;
            Ok(Self { monitor: Monitor::start(process.id(), vram_before), process, log })
        };
        spawn().map_err(|error| Stop::failed(format!("cannot start {}: {error}", command.get_program().display())))
    }

    pub fn pipes(&mut self) -> Option<(ChildStdin, ChildStdout)> {
        self.process.stdin.take().zip(self.process.stdout.take())
    }

    /// How it ended and what it last said, if it ends within `patience`.
    pub fn death(&mut self, patience: Duration) -> Option<Stop> {
        let start = Instant::now();
        let status = loop {
            match self.process.try_wait().ok()? {
                Some(status) => break status,
                None if start.elapsed() >= patience => return None,
                None => std::thread::sleep(Duration::from_millis(2)),
            }
        };
        let hint = if status.to_string().contains("SIGKILL") { ", as when memory runs out" } else { "" };
        let words = self.last_words().unwrap_or_default();
        Some(Stop::Failed(format!("the process ended with {status}{hint}. {words}").trim().to_owned()))
    }

    /// Whether it has ended, and well.
    pub fn succeeded(&mut self) -> bool {
        self.process.try_wait().is_ok_and(|status| status.is_some_and(|status| status.success()))
    }

    fn last_words(&self) -> std::io::Result<String> {
        let mut file = File::open(&self.log.0)?;
        file.seek(SeekFrom::Start(self.log.1.max(file.metadata()?.len().saturating_sub(600))))?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        Ok(lines[lines.len().saturating_sub(4)..].join(" "))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}
