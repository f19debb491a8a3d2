//! A device's requests. The kernel takes answers only from the thread that asked for work.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, ThreadId},
};

use anyhow::{Result, ensure};
use io_uring::{opcode, types};
use libublk::{
    UblkError, UblkIORes,
    io::{BufDesc, BufDescList, UblkDev, UblkIOCtx, UblkQueue, with_task_io_ring},
    sys,
};
use parking_lot::{Mutex, RwLock};
use rustix::{
    event::{EventfdFlags, eventfd},
    thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities},
};

use super::{device::explain, page_cache::Activity};
use crate::{counters::count_ublk_request, export::Export, owners::Requester};

pub const DEPTH: u16 = 64;
pub const LARGEST_REQUEST: u32 = 512 << 10;

/// Takes the results of requests from any thread to the queue's.
pub struct Mailbox {
    /// A tag, and a count of bytes or a negative error code.
    results: Mutex<Vec<(u16, i32)>>,
    bell: OwnedFd,
    /// The queue's own thread, which looks without being rung.
    reader: OnceLock<ThreadId>,
    closed: AtomicBool,
    /// The character device, through which requests' bytes are copied. It goes when the queue gives up on them.
    bytes: RwLock<Option<OwnedFd>>,
}

impl Mailbox {
    pub fn new() -> io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (results, reader, closed, bytes) = Default::default();
        Ok(Self { results, bell, reader, closed, bytes })
    }

    /// Asks the queue to stop.
    pub fn close(&self) {
        self.closed.store(true, Ordering::SeqCst);
        self.ring();
    }

    fn post(&self, tag: u16, code: i32) {
        self.results.lock().push((tag, code));
        if self.reader.get() != Some(&thread::current().id()) {
            self.ring();
        }
    }

    fn ring(&self) {
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// Moves all `length` bytes of a request.
    fn copy(
        &self,
        tag: u16,
        length: usize,
        call: impl FnOnce(&OwnedFd, u64) -> rustix::io::Result<usize>,
    ) -> io::Result<usize> {
        let device = self.bytes.read();
        match call(device.as_ref().ok_or(io::ErrorKind::BrokenPipe)?, UblkIOCtx::ublk_user_copy_pos(0, tag, 0))? {
            copied if copied == length => Ok(length),
            _ => Err(io::Error::other("the kernel copied only a part of a request")),
        }
    }
}

pub struct Queue<'a> {
    queue: UblkQueue<'a>,
    export: Arc<Export>,
    mailbox: Arc<Mailbox>,
    activity: Activity,
    unanswered: [bool; DEPTH as usize],
    buffer: Vec<u8>,
}

impl<'a> Queue<'a> {
    pub fn new(device: &'a UblkDev, export: Arc<Export>, mailbox: Arc<Mailbox>, activity: Activity) -> Result<Self> {
        mailbox.reader.get_or_init(|| thread::current().id());
        let queue = UblkQueue::new(0, device).map_err(explain)?;
        let queue = queue.submit_fetch_commands_unified(BufDescList::Slices(None)).map_err(explain)?;
        let this = Self { queue, export, mailbox, activity, unanswered: [false; _], buffer: Vec::new() };
        // SAFETY: this is the character device, which `device` keeps open.
        let bytes = unsafe { BorrowedFd::borrow_raw(device.tgt.fds[0]) };
        *this.mailbox.bytes.write() = Some(bytes.try_clone_to_owned()?);
        this.listen()?;

        // The kernel looks for partitions only on a device whose server asks for work as an administrator. It must not
        // parse what a guest wrote, nor wait for a read of it while it adds the device.
        let all = capabilities(None)?;
        set_capabilities(None, CapabilitySets { effective: all.effective - CapabilitySet::SYS_ADMIN, ..all })?;
        let submitted = with_task_io_ring(|ring| ring.submit());
        set_capabilities(None, all)?;
        submitted?;
        Ok(this)
    }

    pub fn run_until_closed(&mut self) -> Result<()> {
        while !self.mailbox.closed.load(Ordering::SeqCst) {
            ensure!(self.turn(false)?, "another process has stopped the device");
        }
        Ok(())
    }

    /// Fails every request from now on, including those that wait for the network.
    pub fn run_until_stopped(&mut self) -> Result<()> {
        *self.mailbox.bytes.write() = None;
        (0..DEPTH).for_each(|tag| self.answer(tag, -libc::EIO));
        while self.turn(true)? {}
        Ok(())
    }

    /// Sends the answers so far, waits for news and acts on it. Returns false once the device has stopped.
    fn turn(&mut self, refuse: bool) -> Result<bool> {
        let (mut requests, mut rung) = (Vec::new(), false);
        let waited = self.queue.flush_and_wake_io_tasks(
            |data, completion, _| match data == bell_data() {
                true => rung = true,
                false if completion.result() == 0 => requests.push(UblkIOCtx::user_data_to_tag(data) as u16),
                false => {}
            },
            1,
        );
        match waited {
            Err(UblkError::QueueIsDown) => return Ok(false),
            Err(UblkError::IOError(error)) if error.kind() == io::ErrorKind::Interrupted => {}
            // Nothing came for a long while.
            Ok(0) => self.buffer = Vec::new(),
            waited => drop(waited.map_err(explain)?),
        }
        if rung {
            let _ = rustix::io::read(&self.mailbox.bell, &mut [0; 8]);
            self.listen()?;
        }
        for tag in requests {
            self.unanswered[usize::from(tag)] = true;
            if refuse { self.answer(tag, -libc::EIO) } else { self.start(tag) }
        }
        let results = std::mem::take(&mut *self.mailbox.results.lock());
        if !results.is_empty() {
            self.activity.report();
        }
        results.into_iter().for_each(|(tag, code)| self.answer(tag, code));
        Ok(true)
    }

    fn start(&mut self, tag: u16) {
        count_ublk_request();
        let request = self.queue.get_iod(tag);
        let (offset, length) = (request.start_sector << 9, (request.nr_sectors as usize) << 9);
        let mailbox = self.mailbox.clone();
        let export = self.export.clone();
        match request.op_flags & 0xff {
            sys::UBLK_IO_OP_READ => self.export.read(length, offset, move |bytes| {
                let copy = |bytes| mailbox.copy(tag, length, |device, at| rustix::io::pwrite(device, bytes, at));
                match bytes.and_then(copy) {
                    Ok(_) => mailbox.post(tag, length as i32),
                    Err(error) => export.fail_read(Requester::Hypervisor, &error, failure(mailbox, tag, &error)),
                }
            }),
            sys::UBLK_IO_OP_WRITE => {
                self.buffer.resize(self.buffer.len().max(length), 0);
                let buffer = &mut self.buffer[..length];
                let copied = mailbox.copy(tag, length, |device, at| rustix::io::pread(device, &mut *buffer, at));
                let done = move |result: io::Result<()>| match result {
                    Ok(()) => mailbox.post(tag, length as i32),
                    Err(error) => {
                        export.lose_write(&error);
                        export.fail_write(Requester::Hypervisor, &error, failure(mailbox, tag, &error));
                    }
                };
                match copied {
                    Ok(_) => self.export.write(buffer, offset, done),
                    Err(error) => done(Err(error)),
                }
            }
            sys::UBLK_IO_OP_DISCARD | sys::UBLK_IO_OP_WRITE_ZEROES => {
                self.export.discard(offset..offset + length as u64, move |result| match result {
                    Ok(()) => mailbox.post(tag, 0),
                    Err(error) => export.fail_write(Requester::Hypervisor, &error, failure(mailbox, tag, &error)),
                });
            }
            _ => self.answer(tag, -libc::EOPNOTSUPP),
        }
    }

    fn answer(&mut self, tag: u16, code: i32) {
        if std::mem::take(&mut self.unanswered[usize::from(tag)]) {
            // This fails only for a kind of buffer that the device does not use.
            let _ = self.queue.complete_io_cmd_unified(tag, BufDesc::Slice(&[]), Ok(UblkIORes::Result(code)));
        }
    }

    fn listen(&self) -> Result<()> {
        let poll = opcode::PollAdd::new(types::Fd(self.mailbox.bell.as_raw_fd()), libc::POLLIN as u32);
        self.queue.ublk_submit_sqe_sync(poll.build().user_data(bell_data())).map_err(explain)
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        *self.mailbox.bytes.write() = None;
    }
}

/// What answers a request with `error`.
fn failure(mailbox: Arc<Mailbox>, tag: u16, error: &io::Error) -> impl FnOnce() + Send + use<> {
    let code = if error.kind() == io::ErrorKind::StorageFull { libc::ENOSPC } else { libc::EIO };
    move || mailbox.post(tag, -code)
}

/// Marks the completion that says that the mailbox has been rung.
fn bell_data() -> u64 {
    UblkIOCtx::build_user_data(0, 0, 0, true)
}
