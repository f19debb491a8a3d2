//! The life of one device, on a thread of its own.

use std::{
    fmt, io,
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use libublk::{
    UblkError, UblkFlags,
    ctrl::{UblkCtrl, UblkCtrlBuilder},
    io::UblkDev,
    sys,
};

use super::{
    page_cache::{self, Activity},
    queue::{DEPTH, LARGEST_REQUEST, Mailbox, Queue},
};
use crate::{Error, ErrorKind, Paths, export::Export, owners::Requester};

/// Bounds the wait for a kernel that hangs while it adds or removes a device.
const DEADLINE: Duration = Duration::from_secs(10);

/// With `USER_COPY`, an idle device holds no buffers.
const FEATURES: u32 = sys::UBLK_F_USER_RECOVERY | sys::UBLK_F_USER_RECOVERY_REISSUE | sys::UBLK_F_USER_COPY;

/// The kernel has as many devices as it allows.
#[derive(Debug)]
pub struct NoSlot;

impl fmt::Display for NoSlot {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("no slot is free")
    }
}

pub struct Device {
    number: u32,
    mailbox: Arc<Mailbox>,
    /// Gives the number once the device works, and closes once it is gone.
    events: mpsc::Receiver<Result<u32>>,
}

enum Origin {
    New { tag: u64 },
    Left { number: u32 },
}

impl Device {
    pub fn create(tag: u64, export: Arc<Export>, paths: &Paths) -> Result<Self> {
        let (mailbox, events) = spawn(Origin::New { tag }, export, paths)?;
        let started = events.recv_timeout(DEADLINE).context("the kernel does not answer");
        let number = started.and_then(|started| started).inspect_err(|_| mailbox.close())?;
        Ok(Self { number, mailbox, events })
    }

    /// Returns at once, since the kernel may take a while to notice that the last worker is dead.
    pub fn recover(number: u32, export: Arc<Export>, paths: &Paths) -> Result<Self> {
        let (mailbox, events) = spawn(Origin::Left { number }, export, paths)?;
        Ok(Self { number, mailbox, events })
    }

    pub fn path(&self) -> PathBuf {
        page_cache::device_path(self.number)
    }

    /// Fails whatever requests remain, and waits until the device is gone.
    pub fn remove(self) {
        self.mailbox.close();
        while self.events.recv_timeout(DEADLINE).is_ok() {}
    }
}

fn spawn(origin: Origin, export: Arc<Export>, paths: &Paths) -> Result<(Arc<Mailbox>, mpsc::Receiver<Result<u32>>)> {
    let (mailbox, activity) = (Arc::new(Mailbox::new()?), page_cache::trimmer(paths));
    let (sender, events) = mpsc::channel();
    let result = (mailbox.clone(), events);
    thread::Builder::new().name("ublk".into()).spawn(move || {
        let served = controlling(|| claim(&origin)).and_then(|control| {
            let number = control.dev_info().dev_id;
            let started = || drop(sender.send(Ok(number)));
            let served = serve(&control, &origin, &export, &mailbox, Activity::new(activity, number), started);
            served.and(controlling(|| delete(&control)))
        });
        if let Err(error) = served {
            if let Origin::Left { number } = origin {
                tracing::error!("the ublk device of export {} is lost: {error:#}", export.id);
                give_up(&export, number);
            }
            let _ = sender.send(Err(error));
        }
    })?;
    Ok(result)
}

/// For a device that could not be taken over. Removing it fails its requests, so that waits until its guest is gone.
pub fn give_up(export: &Export, number: u32) {
    let cause = Error::new(ErrorKind::Other, "its ublk device could not be taken over");
    export.lose_write(&cause.clone().into());
    export.owners.fail(Requester::Hypervisor, &cause, Box::new(move || remove_unserved(number)));
}

fn claim(origin: &Origin) -> Result<UblkCtrl> {
    let builder = UblkCtrlBuilder::default().nr_queues(1).depth(DEPTH).io_buf_bytes(LARGEST_REQUEST);
    let builder = builder.ctrl_flags(FEATURES.into());
    match *origin {
        Origin::New { tag } => match builder.ctrl_target_flags(tag).dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV).build() {
            Err(UblkError::UringIOError(code)) if code == -libc::EACCES => Err(anyhow!(NoSlot)),
            // Otherwise dropping it would delete the device, on whichever thread that happens.
            control => Ok(control.map_err(explain).inspect(UblkCtrl::disown)?),
        },
        Origin::Left { number } => {
            let control = builder.id(number.try_into()?).dev_flags(UblkFlags::UBLK_DEV_F_RECOVER_DEV).build();
            let control = control.map_err(explain)?;
            // This fails if the last worker died just after doing the same. Any other failure shows in the next steps.
            let _ = control.start_user_recover();
            Ok(control)
        }
    }
}

/// Answers requests until the mailbox is closed and the device has stopped.
fn serve(
    control: &UblkCtrl,
    origin: &Origin,
    export: &Arc<Export>,
    mailbox: &Arc<Mailbox>,
    activity: Activity,
    started: impl FnOnce(),
) -> Result<()> {
    let describe = |device: &mut UblkDev| {
        device.set_default_params(export.size);
        // Room for the mailbox's entry.
        (device.tgt.sq_depth, device.tgt.cq_depth) = (2 * DEPTH, 2 * DEPTH);
        let parameters = &mut device.tgt.params;
        // No cache to flush: a running sandbox does not outlive its host.
        parameters.basic.attrs = 0;
        parameters.types |= sys::UBLK_PARAM_TYPE_DISCARD;
        parameters.discard = sys::ublk_param_discard {
            discard_granularity: 4096,
            max_discard_sectors: 1 << 21,
            max_write_zeroes_sectors: 1 << 21,
            max_discard_segments: 1,
            ..Default::default()
        };
        Ok(())
    };
    let device = UblkDev::new("aenv".into(), describe, control).map_err(explain)?;
    let mut queue = Queue::new(&device, export.clone(), mailbox.clone(), activity)?;
    let code = controlling(|| control.start_dev(&device).map_err(explain))?;
    ensure!(code >= 0, io::Error::from_raw_os_error(-code));
    if matches!(origin, Origin::New { .. }) {
        page_cache::limit(device.dev_info.dev_id);
    }
    started();
    queue.run_until_closed()?;
    // Stopping waits for the requests that are left, so the queue has to go on meanwhile.
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || controlling(|| control.kill_dev().map_err(explain)))?;
        queue.run_until_stopped()
    })
}

fn delete(control: &UblkCtrl) -> Result<()> {
    // The plain command would wait until the last user has closed the device.
    control.del_dev_async().map(drop).map_err(explain)
}

/// The tag of any process's device.
pub fn tag(number: u32) -> Option<u64> {
    Some(UblkCtrl::new_simple(number.try_into().ok()?).ok()?.dev_info().ublksrv_flags)
}

/// Removes a device that no worker serves, which fails the requests that wait for one.
pub fn remove_unserved(number: u32) {
    if let Err(error) = controlling(|| delete(&UblkCtrl::new_simple(number.try_into()?).map_err(explain)?)) {
        tracing::error!("cannot remove ublk device {number}: {error:#}");
    }
}

/// Sends control commands from a short-lived thread. Each thread that sends any keeps a ring and a kernel worker for
/// the rest of its life, and a device should cost neither.
fn controlling<T: Send>(commands: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, || {
            // Also makes the thread's ring.
            UblkCtrl::get_features().context("io_uring or /dev/ublk-control may not be used")?;
            commands()
        })?;
        thread.join().map_err(|_| anyhow!("libublk panicked"))?
    })
}

/// The library's own messages leave the cause out.
pub fn explain(error: UblkError) -> anyhow::Error {
    match error {
        UblkError::UringIOError(code) | UblkError::OtherError(code) => io::Error::from_raw_os_error(-code).into(),
        UblkError::IOError(error) => error.into(),
        error => anyhow!("{error:?}"),
    }
}
