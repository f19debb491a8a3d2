//! An anonymous network namespace that holds a guest's tap.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use aenv_api::link::{GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS, GUEST_MAC, PREFIX_LENGTH, TAP_NAME};
use anyhow::{Context, Result};
use rustix::net::netdevice::name_to_index;
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use tokio::net::{TcpSocket, TcpStream};

use crate::netlink::Netlink;
use crate::{blocking, explain_privileges, route};

pub(crate) const CURRENT: &str = "/proc/thread-self/ns/net";
pub(crate) const TUN_DEVICE: &str = "/dev/net/tun";
pub(crate) const ETHERNET_MTU: u32 = 1500;

/// A network namespace, which lasts as long as a descriptor, socket or process refers to it.
#[derive(Clone, Debug)]
pub struct Namespace(Arc<OwnedFd>);

impl Namespace {
    /// A namespace with only the tap: no way out, no resolver and no rules.
    pub async fn with_tap() -> Result<Self> {
        blocking(|| Self::create(ETHERNET_MTU).map_err(explain_privileges)).await
    }

    /// The one user besides root who may open the tap. No other namespace on the host has the same.
    pub fn user(&self) -> io::Result<u32> {
        Ok(user_of(rustix::fs::fstat(&*self.0)?.st_ino))
    }

    /// A socket of the namespace, whose connection to the outside meets the host's rules as a guest's does.
    pub fn tcp_socket(&self) -> io::Result<TcpSocket> {
        self.enter(TcpSocket::new_v4)
    }

    /// Connects to a port of the guest, with `TCP_NODELAY` set.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let socket = self.tcp_socket()?;
        if !tap_is_running(socket.as_fd())? {
            // The hypervisor may have just opened the tap. Losing the SYN to that would cost a second.
            let mut netlink = self.enter(Netlink::route)?;
            tokio::task::spawn_blocking(move || route::link(&mut netlink, TAP_NAME)).await??;
        }
        socket.set_nodelay(true)?;
        socket.connect((GUEST_ADDRESS, port).into()).await
    }

    /// Takes on a namespace that another process has made.
    pub fn adopt(descriptor: OwnedFd) -> Self {
        Self(Arc::new(descriptor))
    }

    pub(crate) fn create(mtu: u32) -> Result<Self> {
        let _return = Return::here()?;
        // SAFETY: only the network namespace is unshared; the descriptor table stays shared with other threads.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }
            .map_err(io::Error::from)
            .context("cannot create a network namespace; check the sysctl user.max_net_namespaces and free memory")?;
        let namespace = Self::adopt(File::open(CURRENT)?.into());
        route::disable_ipv6("default")?;

        // The tap comes up while it is open, and so has a carrier: a hypervisor that opens it soon finds it ready.
        let _open = create_tap().context("cannot create a tap device; load the driver with `modprobe tun`")?;
        let mut netlink = Netlink::route()?;
        let tap = name_to_index(&netlink, TAP_NAME)?;
        let prepare = [route::set_hardware(tap, GATEWAY_MAC, mtu), route::set_no_queue(tap)];
        let up = route::bring_up(tap, GATEWAY_ADDRESS, PREFIX_LENGTH, GUEST_ADDRESS, GUEST_MAC);
        netlink.request(prepare.into_iter().chain(up)).context("cannot configure the tap device")?;
        Ok(namespace)
    }

    /// Runs `work` on this thread inside the namespace. Sockets that it makes stay there.
    pub(crate) fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _return = Return::here()?;
        move_into_link_name_space(self.as_fd(), Some(LinkNameSpaceType::Network))?;
        work()
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Puts the thread back in the namespace it was in.
struct Return(File);

impl Return {
    fn here() -> io::Result<Self> {
        let origin = File::open(CURRENT)?;
        // Proves that there is a way back before the thread leaves.
        move_into_link_name_space(origin.as_fd(), Some(LinkNameSpaceType::Network))?;
        Ok(Self(origin))
    }
}

impl Drop for Return {
    fn drop(&mut self) {
        if let Err(error) = move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)) {
            // The thread is shared, and would go on to open the server's sockets inside a sandbox.
            tracing::error!(%error, "cannot leave a sandbox's network namespace");
            std::process::abort();
        }
    }
}

/// No two live namespaces have the same inode, whichever servers made them.
fn user_of(inode: u64) -> u32 {
    // Above the ranges that distributions and container engines hand out.
    const FIRST_USER: u32 = 0x7800_0000;
    FIRST_USER + (inode as u32 & 0xff_ffff)
}

fn create_tap() -> io::Result<fs_err::File> {
    let owner = libc::c_ulong::from(user_of(rustix::fs::stat(CURRENT)?.st_ino));
    let device = fs_err::File::options().read(true).write(true).open(TUN_DEVICE)?;
    let mut request = tap_request();
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as i16;
    // SAFETY: the first call reads and writes one `ifreq`, which outlives it; the others take plain integers.
    let failed = unsafe {
        libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request) < 0
            || libc::ioctl(device.as_raw_fd(), libc::TUNSETOWNER, owner) < 0
            || libc::ioctl(device.as_raw_fd(), libc::TUNSETPERSIST, 1 as libc::c_ulong) < 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(device) }
}

/// Asks through a socket of the namespace, without taking the kernel's network lock.
fn tap_is_running(socket: BorrowedFd) -> io::Result<bool> {
    let mut request = tap_request();
    // SAFETY: the call reads and writes one `ifreq`, which outlives it.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFFLAGS as _, &raw mut request) } < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the call has filled in this member of the union.
    Ok(i32::from(unsafe { request.ifr_ifru.ifru_flags }) & libc::IFF_RUNNING != 0)
}

fn tap_request() -> libc::ifreq {
    // SAFETY: `ifreq` is plain data, for which all zeros is a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (target, byte) in request.ifr_name.iter_mut().zip(TAP_NAME.bytes()) {
        *target = byte as libc::c_char;
    }
    request
}
