//! The guest's end of its link. Everything is static, so an idle guest sends nothing.

use std::io;
use std::mem::{transmute, zeroed};
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

use aenv_api::link::{GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS, PREFIX_LENGTH};
use libc::{__c_anonymous_ifr_ifru as Value, c_char};
use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};

use crate::error::checked;

/// What the kernel calls the network device, and what the guest's interface is called.
pub const NAME: &str = "eth0";

/// A network interface, which stays known through a change of its name.
pub struct Interface {
    /// In the interface's network namespace.
    socket: OwnedFd,
    pub index: u32,
}

impl Interface {
    /// Finds an interface in the thread's network namespace.
    pub fn named(name: &str) -> io::Result<Self> {
        let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        let index = netdevice::name_to_index(&socket, name)?;
        Ok(Self { socket, index })
    }

    fn name(&self) -> io::Result<String> {
        Ok(netdevice::index_to_name(&self.socket, self.index)?)
    }

    /// Brings it up without IPv6, which would send unasked. The thread must be in the interface's namespace.
    pub fn bring_up(&self) -> io::Result<()> {
        // A kernel without IPv6 has no such file, and is just as silent.
        let _ = std::fs::write(format!("/proc/sys/net/ipv6/conf/{}/disable_ipv6", self.name()?), "1");
        self.set(libc::SIOCSIFFLAGS, Value { ifru_flags: (libc::IFF_UP | libc::IFF_MULTICAST) as i16 })
    }

    /// Brings it up with the guest's address, and a default route through the gateway.
    pub fn configure(&self) -> io::Result<()> {
        let mask = Ipv4Addr::from_bits(u32::MAX << (32 - PREFIX_LENGTH));
        self.set(libc::SIOCSIFADDR, Value { ifru_addr: address(GUEST_ADDRESS) })?;
        self.set(libc::SIOCSIFNETMASK, Value { ifru_netmask: address(mask) })?;
        self.bring_up()?;

        let neighbour = libc::arpreq {
            arp_pa: address(GATEWAY_ADDRESS),
            arp_ha: libc::sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: padded(&GATEWAY_MAC) },
            arp_flags: libc::ATF_PERM | libc::ATF_COM,
            arp_netmask: address(Ipv4Addr::UNSPECIFIED),
            arp_dev: padded(self.name()?.as_bytes()),
        };
        // SAFETY: zero is valid for every field of a route, and each request gets the structure that it reads.
        unsafe {
            let mut route: libc::rtentry = zeroed();
            route.rt_dst = address(Ipv4Addr::UNSPECIFIED);
            route.rt_genmask = address(Ipv4Addr::UNSPECIFIED);
            route.rt_gateway = address(GATEWAY_ADDRESS);
            route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
            checked(libc::ioctl(self.socket.as_raw_fd(), libc::SIOCADDRT, &raw const route))?;
            checked(libc::ioctl(self.socket.as_raw_fd(), libc::SIOCSARP, &raw const neighbour))
        }
    }

    /// Sets the largest packet size.
    pub fn set_mtu(&self, mtu: u32) -> io::Result<()> {
        self.set(libc::SIOCSIFMTU, Value { ifru_mtu: mtu as i32 })
    }

    fn set(&self, request: libc::Ioctl, value: Value) -> io::Result<()> {
        let argument = libc::ifreq { ifr_name: padded(self.name()?.as_bytes()), ifr_ifru: value };
        // SAFETY: every request passed here only reads one `ifreq`.
        checked(unsafe { libc::ioctl(self.socket.as_raw_fd(), request, &raw const argument) })
    }
}

pub fn bring_up_loopback() -> io::Result<()> {
    Interface::named("lo")?.set(libc::SIOCSIFFLAGS, Value { ifru_flags: libc::IFF_UP as i16 })
}

fn address(address: Ipv4Addr) -> libc::sockaddr {
    let sin_addr = libc::in_addr { s_addr: address.to_bits().to_be() };
    let address = libc::sockaddr_in { sin_family: libc::AF_INET as u16, sin_port: 0, sin_addr, sin_zero: [0; 8] };
    // SAFETY: both are 16 bytes of plain integers.
    unsafe { transmute(address) }
}

fn padded<const SIZE: usize>(bytes: &[u8]) -> [c_char; SIZE] {
    std::array::from_fn(|index| bytes.get(index).map_or(0, |&byte| byte as c_char))
}
