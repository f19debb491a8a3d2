//! The user's terminal and standard input.

use std::{
    io::{self, Read, Write},
    thread,
    time::Duration,
};

use aenv_api::agent::process::PtySize;
use anyhow::{Context, Result, bail};
use crossterm::terminal;
use rustix::{process::getpgrp, termios::tcgetpgrp};
use tokio::sync::mpsc;

pub const CONTROL_C: u8 = 3;
pub const CONTROL_D: u8 = 4;

/// Passes every key through unchanged and unechoed, until dropped.
pub struct RawMode(());

impl RawMode {
    pub fn enter() -> Result<Self> {
        terminal::enable_raw_mode().context("cannot put the terminal in raw mode")?;
        Ok(Self(()))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // This fails only when the terminal has gone.
        let _ = terminal::disable_raw_mode();
    }
}

/// The terminal's size, or the customary one if there is none.
pub fn size() -> PtySize {
    let size = terminal::window_size().ok().filter(|size| size.columns > 0 && size.rows > 0);
    size.map_or(PtySize { cols: 80, rows: 24 }, |size| PtySize { cols: size.columns, rows: size.rows })
}

/// Standard input as it arrives. A thread of its own reads it, because such a read cannot be cancelled.
pub fn input() -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (sender, receiver) = mpsc::channel(1);
    thread::spawn(move || {
        let mut buffer = vec![0; 256 * 1024];
        loop {
            // Reading its terminal would stop a background job.
            while tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != getpgrp()) {
                thread::sleep(Duration::from_millis(200));
            }
            let chunk = match io::stdin().read(&mut buffer) {
                Ok(0) => return,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result.map(|length| buffer[..length].to_vec()),
            };
            if sender.blocking_send(chunk).is_err() {
                return;
            }
        }
    });
    receiver
}

/// Reads a line of standard input, without surrounding space.
pub fn read_line() -> Result<String> {
    let mut line = String::new();
    io::stdin().read_line(&mut line).context("cannot read standard input")?;
    Ok(line.trim().into())
}

pub fn ask(question: &str) -> Result<String> {
    write!(io::stderr(), "{question}")?;
    read_line()
}

/// Asks without showing the answer.
pub fn ask_secret(question: &str) -> Result<String> {
    const BACKSPACE: u8 = 8;
    const DELETE: u8 = 127;

    let _raw = RawMode::enter()?;
    write!(io::stderr(), "{question}")?;
    let mut answer = Vec::new();
    for byte in io::stdin().lock().bytes() {
        match byte? {
            b'\r' | b'\n' | CONTROL_D => break,
            CONTROL_C => bail!("cancelled"),
            BACKSPACE | DELETE => drop(answer.pop()),
            byte => answer.push(byte),
        }
    }
    write!(io::stderr(), "\r\n")?;
    Ok(String::from_utf8_lossy(&answer).trim().into())
}
