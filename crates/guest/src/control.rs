//! The host's calls: identity, clock, and holding the disk still.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use aenv_api::agent::connect::parse;
use aenv_api::control::{CLOCK_PATH, Clock, FREEZE_PATH, INIT_PATH, Init, SYNC_PATH, THAW_PATH};
use rustix::time::{ClockId, Timespec, clock_settime};
use tokio::sync::Mutex;

use crate::agent::{Agent, Identity};
use crate::boot::network::Interface;
use crate::error::{Code, Context, Error, Result, blocking, checked};
use crate::paths::make_directories;
use crate::server::Connection;

const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
const FIFREEZE: libc::Ioctl = 0xc004_5877;
const FITHAW: libc::Ioctl = 0xc004_5878;

/// Performs the control call at `path`.
pub async fn call(agent: &Agent, connection: &Connection, path: &str, body: &[u8]) -> Result<()> {
    match (path, &agent.machine) {
        (INIT_PATH, _) => init(agent, connection, parse(body)?).await,
        (CLOCK_PATH, Some(_)) => set_clock(parse(body)?),
        (SYNC_PATH, Some(machine)) => machine.with_root(|root| Ok(rustix::fs::syncfs(&root.directory)?), "sync").await,
        (FREEZE_PATH, Some(machine)) => machine.with_root(|root| root.set_frozen(true), "freeze").await,
        (THAW_PATH, Some(machine)) => machine.thaw().await,
        (CLOCK_PATH | SYNC_PATH | FREEZE_PATH | THAW_PATH, None) => Ok(()),
        _ => Err(Error::new(Code::Unimplemented, format!("this agent has no {path}; rebuild the template"))),
    }
}

async fn init(agent: &Agent, connection: &Connection, init: Init) -> Result<()> {
    let Init { clock, entropy, sandbox_id, template_id, access_token, defaults, mtu } = init;
    if let Some(machine) = &agent.machine {
        set_clock(clock)?;
        machine.reseed(entropy).or_reply("reseed the random number generator")?;
    }
    let identity = Arc::new(Identity { sandbox_id, template_id, access_token, defaults });
    let previous = agent.identity.replace(identity.clone());
    agent.connections.drop_others_from_host(connection);
    if let Some(machine) = &agent.machine {
        machine.thaw().await?;
        if machine.mtu.get() != Some(mtu) {
            machine.interface.set_mtu(mtu).or_reply(format_args!("set the MTU to {mtu}"))?;
            machine.mtu.set(Some(mtu));
        }
    }
    if identity.defaults.workdir != previous.defaults.workdir
        && let Ok(caller) = identity.caller(None).or_else(|_| identity.caller(Some("0")))
        && let Some(workdir) = &caller.workdir
    {
        // A sandbox is still of use without it, and the first command that needs it names the problem.
        let _ = make_directories(workdir, Some(&caller.user));
    }
    Ok(())
}

fn set_clock(clock: Clock) -> Result<()> {
    let (seconds, nanos) = (clock.unix_nanos / 1_000_000_000, clock.unix_nanos % 1_000_000_000);
    clock_settime(ClockId::Realtime, Timespec { tv_sec: seconds as i64, tv_nsec: nanos as i64 })
        .or_reply("set the clock")
}

/// The guest's kernel, through handles opened at boot so that a restore looks up no path.
pub struct Machine {
    random: File,
    /// Locked for as long as a freeze takes, so that a thaw cannot overtake it.
    root: Arc<Mutex<Root>>,
    interface: Interface,
    mtu: Cell<Option<u32>>,
}

struct Root {
    directory: File,
    frozen: bool,
}

impl Root {
    fn set_frozen(&mut self, frozen: bool) -> io::Result<()> {
        if self.frozen != frozen {
            let (request, already) = if frozen { (FIFREEZE, libc::EBUSY) } else { (FITHAW, libc::EINVAL) };
            // SAFETY: neither request reads its argument.
            match checked(unsafe { libc::ioctl(self.directory.as_raw_fd(), request, 0) }) {
                Err(error) if error.raw_os_error() != Some(already) => return Err(error),
                _ => self.frozen = frozen,
            }
        }
        Ok(())
    }
}

impl Machine {
    /// Takes hold of the booted guest.
    pub fn open(interface: Interface) -> io::Result<Self> {
        let root = Arc::new(Mutex::new(Root { directory: File::open("/")?, frozen: false }));
        Ok(Self { random: File::open("/dev/urandom")?, root, interface, mtu: Cell::new(None) })
    }

    fn reseed(&self, bytes: [u8; 32]) -> io::Result<()> {
        #[repr(C)]
        struct Entropy {
            bits: i32,
            size: i32,
            bytes: [u8; 32],
        }
        let entropy = Entropy { bits: 256, size: 32, bytes };
        // SAFETY: `Entropy` is the kernel's `rand_pool_info` with `size` bytes. The second request has no argument.
        unsafe {
            checked(libc::ioctl(self.random.as_raw_fd(), RNDADDENTROPY, &raw const entropy))?;
            checked(libc::ioctl(self.random.as_raw_fd(), RNDRESEEDCRNG, 0))
        }
    }

    async fn with_root(&self, work: fn(&mut Root) -> io::Result<()>, verb: &'static str) -> Result<()> {
        let mut root = self.root.clone().lock_owned().await;
        blocking(move || work(&mut root).or_reply(format_args!("{verb} the root filesystem"))).await
    }

    /// Needs no other thread, since they may all be waiting for it.
    async fn thaw(&self) -> Result<()> {
        self.root.lock().await.set_frozen(false).or_reply("thaw the root filesystem")
    }
}
