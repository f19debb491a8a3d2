//! A pretend host with a pretend internet, in namespaces that have no route to any real network.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::Command;
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::{Duration, Instant};

use aenv_api::link::{GATEWAY_ADDRESS, GUEST_ADDRESS, GUEST_MAC, PREFIX_LENGTH, TAP_NAME};
use aenv_net::Namespace;
use rustix::thread::UnshareFlags;

/// The host's address on its uplink, and a server beyond it.
pub const HOST: &str = "198.51.100.2";
pub const PUBLIC: &str = "203.0.113.10";
/// How long to wait for what must come, and for what must not.
pub const PATIENCE: Duration = Duration::from_secs(10);
pub const SILENCE: Duration = Duration::from_millis(300);

/// Runs the calling test again in new network and mount namespaces, where the resolver is on loopback.
pub fn isolated(test: impl AsyncFnOnce()) {
    const INSIDE: &str = "AENV_NET_TEST_INSIDE";
    if std::env::var_os(INSIDE).is_some() {
        assert_eq!(shell("ip route show table all"), "", "this is not a new namespace");
        let resolvers = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&resolvers, "nameserver 127.0.0.53\n").unwrap();
        shell(&format!("mount --bind {} /etc/resolv.conf", resolvers.path().display()));
        // A new namespace inherits these from the machine.
        shell("ip link set lo up; cd /proc/sys/net/ipv4; echo 0 | tee ip_forward conf/*/rp_filter");
        return tokio::runtime::Runtime::new().unwrap().block_on(test());
    }
    let probe = Command::new("unshare")
        .args(["--net", "sh", "-c", "ip -V && nft list tables && test -w /dev/net/tun"])
        .output();
    if !probe.is_ok_and(|output| output.status.success()) {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "needs root, iproute2, nftables and /dev/net/tun");
        return eprintln!("skipped: needs root, iproute2, nftables and /dev/net/tun");
    }
    // Some releases of legacy iptables fail at once while a test in another namespace has the host's lock.
    let iptables_lock = tempfile::NamedTempFile::new().unwrap();
    let output = Command::new("unshare")
        .args(["--net", "--mount"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .env(INSIDE, "1")
        .env("XTABLES_LOCKFILE", iptables_lock.path())
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && text.contains(" 1 passed"), "{text}");
}

pub fn shell(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub async fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "waited for {what}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// A network namespace that plays one machine.
pub struct Machine {
    pub namespace: OwnedFd,
    /// Whether threads carry its frames, so that they may still be on their way after a send has returned.
    is_guest: bool,
}

impl Machine {
    fn new() -> Self {
        let create = || {
            // SAFETY: only the network namespace is unshared, by a thread that then ends.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
            shell("ip link set lo up; echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter");
            Self::host()
        };
        thread::spawn(create).join().unwrap()
    }

    pub fn host() -> Self {
        Self { namespace: File::open("/proc/thread-self/ns/net").unwrap().into(), is_guest: false }
    }

    pub fn of(namespace: &Namespace) -> Self {
        Self { namespace: namespace.as_fd().try_clone_to_owned().unwrap(), is_guest: false }
    }

    /// A machine at `{subnet}.1`, joined to the host's `link` at `{subnet}.2`, that routes everything to the host.
    pub fn neighbour(link: &str, subnet: &str) -> Self {
        let machine = Self::new();
        let path = format!("/proc/{}/fd/{}", std::process::id(), machine.namespace.as_raw_fd());
        shell(&format!("ip link add {link} type veth peer name eth0 netns {path}"));
        shell(&format!("ip address add {subnet}.2/24 dev {link}; ip link set {link} up"));
        machine.shell(&format!("ip address add {subnet}.1/24 dev eth0; ip link set eth0 up"));
        machine.shell(&format!("ip route add default via {subnet}.2"));
        shell(&format!("ip link show {link}"));
        machine
    }

    /// The far side of the host's default route.
    pub fn internet() -> Self {
        let machine = Self::neighbour("uplink", "198.51.100");
        machine.add_address(PUBLIC);
        shell("ip route add default via 198.51.100.1");
        machine
    }

    /// A guest, with threads that copy frames between its tap and the slot's as a hypervisor would.
    pub fn guest(namespace: &Namespace) -> Self {
        let machine = Self { is_guest: true, ..Self::new() };
        let inner = machine.run(|| open_tap("eth0"));
        let mac = GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
        machine.shell(&format!(
            "ip link set eth0 address {mac} up; ip address add {GUEST_ADDRESS}/{PREFIX_LENGTH} dev eth0
             ip route add default via {GATEWAY_ADDRESS}"
        ));
        let outer = Self::of(namespace).run(|| open_tap(TAP_NAME));
        for (mut from, mut to) in [(inner.try_clone().unwrap(), outer.try_clone().unwrap()), (outer, inner)] {
            thread::spawn(move || {
                let mut frame = vec![0; 1 << 16];
                while let Ok(length) = from.read(&mut frame) {
                    let _lost = to.write(&frame[..length]);
                }
            });
        }
        machine
    }

    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            rustix::thread::move_into_link_name_space(self.namespace.as_fd(), None).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    pub fn shell(&self, script: &str) -> String {
        self.run(|| shell(script))
    }

    pub fn add_address(&self, address: &str) {
        self.shell(&format!("ip address add {address}/32 dev lo"));
    }

    pub fn udp(&self, address: &str, port: u16) -> UdpSocket {
        let socket = self.run(|| UdpSocket::bind((address, port))).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    }

    pub fn connect(&self, address: SocketAddr, patience: Duration) -> io::Result<TcpStream> {
        let stream = self.run(|| TcpStream::connect_timeout(&address, patience))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(stream)
    }

    /// Starts an echo server on TCP and UDP.
    pub fn serve(&self, address: &str) -> Server {
        let (udp, tcp) =
            self.run(|| (UdpSocket::bind((address, 7)).unwrap(), TcpListener::bind((address, 7)).unwrap()));
        let (address, (datagrams, callers)) = (tcp.local_addr().unwrap(), channel());
        let connections = datagrams.clone();
        thread::spawn(move || {
            let mut buffer = [0; 64];
            while let Ok((length, peer)) = udp.recv_from(&mut buffer) {
                let _ = datagrams.send(peer.ip());
                let _ = udp.send_to(&buffer[..length], peer);
            }
        });
        thread::spawn(move || {
            while let Ok((stream, peer)) = tcp.accept() {
                let _ = connections.send(peer.ip());
                thread::spawn(move || io::copy(&mut &stream, &mut &stream));
            }
        });
        Server { address, callers }
    }

    /// Exchanges data over TCP and UDP, and returns the address that the server saw.
    #[track_caller]
    pub fn assert_reaches(&self, server: &Server) -> String {
        assert_echoes(&self.connect(server.address, PATIENCE).unwrap(), 5);
        let socket = self.udp("0.0.0.0", 0);
        socket.send_to(b"hello", server.address).unwrap();
        assert_eq!(socket.recv(&mut [0; 64]).unwrap(), 5);
        let callers: Vec<_> = server.callers.try_iter().collect();
        assert_eq!(callers, [callers[0]; 2]);
        callers[0].to_string()
    }

    #[track_caller]
    pub fn assert_denied(&self, server: &Server) {
        self.udp("0.0.0.0", 0).send_to(b"hello", server.address).unwrap();
        assert!(self.connect(server.address, SILENCE).is_err(), "connected to {}", server.address);
        if self.is_guest {
            // Frames keep their order, so once the gateway has answered, the rules have judged all that came before.
            let answer = self.connect((GATEWAY_ADDRESS, 53).into(), PATIENCE).map_err(|error| error.kind());
            assert!(matches!(answer, Ok(_) | Err(io::ErrorKind::ConnectionRefused)), "{answer:?}");
        }
        server.assert_undisturbed();
    }
}

pub struct Server {
    pub address: SocketAddr,
    pub callers: Receiver<IpAddr>,
}

impl Server {
    #[track_caller]
    pub fn assert_undisturbed(&self) {
        assert_eq!(self.callers.recv_timeout(SILENCE).ok(), None, "a packet reached {}", self.address);
    }
}

#[track_caller]
pub fn assert_echoes(mut stream: &TcpStream, length: usize) {
    let sent: Vec<u8> = (0..length).map(|offset| (offset % 251) as u8).collect();
    let (mut writer, copy) = (stream.try_clone().unwrap(), sent.clone());
    thread::spawn(move || writer.write_all(&copy));
    let mut received = vec![0; length];
    stream.read_exact(&mut received).unwrap();
    assert!(received == sent);
}

fn open_tap(name: &str) -> File {
    let device = File::options().read(true).write(true).open("/dev/net/tun").unwrap();
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as u16;
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the call reads and writes one `ifreq`, and the buffer is that large.
    assert_eq!(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) }, 0);
    device
}
