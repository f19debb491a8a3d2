//! The last output of a hypervisor and of its guest's serial port.
//!
//! It passes through a named pipe, which the hypervisor also holds open for reading. So writes never fail while no
//! server runs, the next server finds the pipe again, and a guest that floods it fills nothing.

use std::{
    fs::File,
    os::{fd::OwnedFd, unix::fs::OpenOptionsExt},
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use rustix::fs::{CWD, FileType, Mode, mknodat};
use tokio::{io::unix::AsyncFd, sync::watch, task::JoinHandle};

use crate::{process::register, root};

const KEPT_BYTES: usize = 16 << 10;

pub struct Console {
    output: Arc<Output>,
    reader: JoinHandle<()>,
}

struct Output {
    pipe: AsyncFd<OwnedFd>,
    tail: watch::Sender<Vec<u8>>,
}

impl Console {
    /// Opens one end of the pipe in `directory`, making the pipe if need be.
    pub fn pipe(directory: &Path) -> std::io::Result<File> {
        let path = directory.join(root::CONSOLE);
        match mknodat(CWD, &path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(path)
    }

    pub fn open(directory: &Path) -> Result<Self> {
        let output =
            Arc::new(Output { pipe: register(Self::pipe(directory)?.into())?, tail: watch::Sender::default() });
        let shared = output.clone();
        let reader = tokio::spawn(async move {
            let mut unthrottled = KEPT_BYTES;
            while let Ok(mut ready) = shared.pipe.readable().await {
                let Ok(Ok(length)) = ready.try_io(|_| shared.read()) else { continue };
                // Past its first output, a guest costs the server at most one read in this time.
                unthrottled = unthrottled.saturating_sub(length);
                if unthrottled == 0 {
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
            }
        });
        Ok(Self { output, reader })
    }

    /// Changes whenever there is more output.
    pub fn watch(&self) -> watch::Receiver<Vec<u8>> {
        self.output.tail.subscribe()
    }

    pub async fn wait_for(&self, text: &str) -> Result<()> {
        self.watch().wait_for(|tail| tail.windows(text.len()).any(|window| window == text.as_bytes())).await?;
        Ok(())
    }

    /// The last output, once the hypervisor has ended.
    pub fn tail(&self) -> String {
        while self.output.read().is_ok_and(|length| length > 0) {}
        self.text()
    }

    /// The last output that has been read.
    pub fn text(&self) -> String {
        let printable = |character: char| character == '\n' || !character.is_control();
        String::from_utf8_lossy(&self.output.tail.borrow()).chars().filter(|character| printable(*character)).collect()
    }
}

impl Output {
    fn read(&self) -> std::io::Result<usize> {
        let mut buffer = [0; KEPT_BYTES];
        let length = rustix::io::read(&self.pipe, &mut buffer)?;
        self.tail.send_modify(|tail| {
            tail.extend(&buffer[..length]);
            tail.drain(..tail.len().saturating_sub(KEPT_BYTES));
        });
        Ok(length)
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.reader.abort();
    }
}
