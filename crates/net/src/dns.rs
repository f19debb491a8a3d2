//! The resolver that guests see. It listens in a sandbox's namespace and asks the host's resolvers from the host's, so
//! those may be on loopback or at addresses closed to guests.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_api::link::GATEWAY_ADDRESS;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::dns_cache::Cache;
use crate::dns_message::{self, HEADER_LENGTH, NO_SUCH_NAME, Question, REFUSED, SERVER_FAILURE};
use crate::egress::Egress;
use crate::namespace::Namespace;

pub const PORT: u16 = 53;
/// The names of a Kubernetes cluster's Services and pods end in this.
const CLUSTER_SUFFIX: &str = ".cluster.local";
/// The same, as a message spells it.
const CLUSTER_LABELS: &[u8] = b"\x07cluster\x05local\0";
const LARGEST_QUERY: usize = 1232;
const LARGEST_DATAGRAM: usize = 4096;
/// More than this wait in the sockets' own queues.
const QUERIES_PER_SANDBOX: usize = 32;
const CONNECTIONS_PER_SANDBOX: usize = 8;
const QUERIES_PER_NODE: usize = 512;
/// How long to wait for one resolver before trying the next, and for the last one.
const PATIENCE: Duration = Duration::from_secs(2);
const LAST_PATIENCE: Duration = Duration::from_secs(5);
const IDLE_LIMIT: Duration = Duration::from_secs(10);

/// The host's resolvers, chosen as the C library does. Reading them for each query follows DHCP and VPNs.
pub fn resolvers() -> Vec<IpAddr> {
    parse_resolvers(&std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default())
}

fn parse_resolvers(text: &str) -> Vec<IpAddr> {
    let parse = |line: &str| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    let listed: Vec<IpAddr> = text.lines().filter_map(parse).take(3).collect();
    if listed.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { listed }
}

#[derive(Clone, Copy)]
enum Transport {
    Udp,
    Tcp,
}

/// What the resolvers of one node's sandboxes share.
#[derive(Clone, Debug)]
pub struct Forwarder {
    capacity: Arc<Semaphore>,
    /// Holds only replies that fit a datagram.
    cache: Arc<Cache>,
}

impl Forwarder {
    pub fn new() -> Self {
        Self { capacity: Arc::new(Semaphore::new(QUERIES_PER_NODE)), cache: Arc::default() }
    }

    /// The addresses of a valid name, or none if it cannot be resolved.
    pub async fn look_up(&self, name: &str) -> Vec<Ipv4Addr> {
        let query = dns_message::query(name);
        let Some(question) = Question::parse(&query) else { return Vec::new() };
        dns_message::addresses(&self.forward(&question, &query, Transport::Udp).await.unwrap_or_default())
    }

    async fn forward(&self, question: &Question<'_>, query: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
        let _permit = self.capacity.acquire().await;
        let resolvers = tokio::task::spawn_blocking(resolvers).await?;
        let cache = matches!(transport, Transport::Udp).then_some(&self.cache);
        if let Some(reply) = cache.and_then(|cache| cache.get(&resolvers, query, Instant::now())) {
            return Ok(reply);
        }
        let mut best = question.failure(SERVER_FAILURE);
        for (position, &resolver) in resolvers.iter().enumerate() {
            let patience = if position + 1 == resolvers.len() { LAST_PATIENCE } else { PATIENCE };
            let Ok(Ok(reply)) = timeout(patience, ask(resolver, query, transport)).await else { continue };
            if reply.len() >= HEADER_LENGTH && reply[..2] == query[..2] {
                best = reply;
                if !matches!(best[3] & 0x0f, SERVER_FAILURE | REFUSED) {
                    break;
                }
            }
        }
        cache.inspect(|cache| cache.put(&resolvers, query, &best, Instant::now()));
        Ok(best)
    }
}

/// One sandbox's resolver, which answers what its policy allows.
#[derive(Clone)]
pub struct Resolver {
    pub forwarder: Forwarder,
    pub egress: Arc<Egress>,
}

impl Resolver {
    /// Serves a namespace's gateway address until the handle is dropped.
    pub fn start(self, namespace: &Namespace) -> io::Result<AbortOnDropHandle<()>> {
        let (udp, tcp) = namespace.enter(|| Ok((bind(SocketType::DGRAM)?, bind(SocketType::STREAM)?)))?;
        rustix::net::listen(&tcp, 32)?;
        let (udp, tcp) = (UdpSocket::from_std(udp.into())?, TcpListener::from_std(tcp.into())?);
        Ok(AbortOnDropHandle::new(tokio::spawn(self.serve(Arc::new(udp), tcp))))
    }

    async fn serve(self, udp: Arc<UdpSocket>, tcp: TcpListener) {
        let (mut queries, mut connections) = (JoinSet::new(), JoinSet::new());
        loop {
            tokio::select! {
                Some(_) = queries.join_next() => {}
                Some(_) = connections.join_next() => {}
                // Waiting for readiness means that an idle sandbox holds no buffer.
                Ok(()) = udp.readable(), if queries.len() < QUERIES_PER_SANDBOX => {
                    let mut query = Vec::with_capacity(LARGEST_QUERY);
                    if let Ok((_, guest)) = udp.try_recv_buf_from(&mut query) {
                        queries.spawn(self.clone().serve_datagram(udp.clone(), guest, query));
                    }
                }
                accepted = tcp.accept(), if connections.len() < CONNECTIONS_PER_SANDBOX => match accepted {
                    Ok((stream, _)) => drop(connections.spawn(self.clone().serve_connection(stream))),
                    // Out of descriptors, most likely, and trying again at once would spin.
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                },
            }
        }
    }

    async fn serve_datagram(self, socket: Arc<UdpSocket>, guest: SocketAddr, query: Vec<u8>) -> io::Result<usize> {
        socket.send_to(&self.answer(&query, Transport::Udp).await?, guest).await
    }

    async fn serve_connection(self, mut stream: TcpStream) -> io::Result<()> {
        loop {
            let query = timeout(IDLE_LIMIT, read_framed(&mut stream)).await??;
            let reply = self.answer(&query, Transport::Tcp).await?;
            timeout(IDLE_LIMIT, write_framed(&mut stream, &reply)).await??;
        }
    }

    /// Fails if `query` is not a DNS query at all, or if the guest should ask again.
    async fn answer(&self, query: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
        let question = Question::parse(query).ok_or(io::ErrorKind::InvalidData)?;
        if !question.is_lookup() {
            return Ok(question.failure(REFUSED));
        }
        let name = question.name().unwrap_or_default();
        let policy = self.egress.policy().ok_or(io::ErrorKind::WouldBlock)?;
        if self.egress.endpoints().has_name(&name, &policy) {
            if !question.wants_addresses() {
                return Ok(question.answer(&[]));
            }
            let _permit = self.forwarder.capacity.acquire().await;
            let addresses = self.egress.open_endpoint(name.clone()).await;
            let Ok(addresses) = addresses else { return Ok(question.failure(SERVER_FAILURE)) };
            self.egress.note_answer(&name, &addresses);
            let sorted = self.egress.sort_name(name, addresses.clone()).await;
            return Ok(sorted.map_or_else(|_| question.failure(SERVER_FAILURE), |()| question.answer(&addresses)));
        }
        if !policy.resolves(&name) {
            self.egress.note_refused_lookup(&name);
            return Ok(question.failure(REFUSED));
        }
        let reply = self.forwarder.forward(&question, query, transport).await?;
        let addresses = dns_message::addresses(&reply);
        self.egress.note_answer(&name, &addresses);
        let is_opened = |address: &Ipv4Addr| {
            self.egress.endpoints().openings(&policy).iter().any(|opening| opening.range.contains(*address))
        };
        // A guest learns nothing of the cluster that its node is in, beyond what the operator has opened to it.
        if name.ends_with(CLUSTER_SUFFIX) && !addresses.iter().any(is_opened) {
            // "No such name" would also deny the IPv4 addresses of an endpoint, to a guest that asks for both kinds.
            return Ok(if question.wants_addresses() { question.failure(NO_SUCH_NAME) } else { question.answer(&[]) });
        }
        if name.ends_with(".in-addr.arpa") && reply.windows(CLUSTER_LABELS.len()).any(|part| part == CLUSTER_LABELS) {
            return Ok(question.failure(NO_SUCH_NAME));
        }
        // The way is open before the guest hears of it.
        let sorted = self.egress.sort_name(name.clone(), addresses.clone()).await;
        let opened = self.egress.open_name(name, addresses).await;
        Ok(sorted.and(opened).map_or_else(|_| question.failure(SERVER_FAILURE), |()| reply))
    }
}

async fn ask(resolver: IpAddr, query: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
    match transport {
        Transport::Udp => {
            let any: IpAddr =
                if resolver.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
            let socket = UdpSocket::bind((any, 0)).await?;
            socket.connect((resolver, PORT)).await?;
            socket.send(query).await?;
            let mut reply = vec![0; LARGEST_DATAGRAM];
            let length = socket.recv(&mut reply).await?;
            reply.truncate(length);
            Ok(reply)
        }
        Transport::Tcp => {
            let mut stream = TcpStream::connect((resolver, PORT)).await?;
            write_framed(&mut stream, query).await?;
            read_framed(&mut stream).await
        }
    }
}

async fn read_framed(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

async fn write_framed(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}

fn bind(kind: SocketType) -> io::Result<OwnedFd> {
    let socket =
        rustix::net::socket_with(AddressFamily::INET, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    // When a slot is adopted, the previous resolver's sockets may not have closed yet.
    rustix::net::sockopt::set_socket_reuseport(&socket, true)?;
    rustix::net::bind(&socket, &SocketAddrV4::new(GATEWAY_ADDRESS, PORT))?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolvers_are_read_as_the_c_library_reads_them() {
        let text = "# nameserver 192.0.2.9\nsearch test\nnameserver\t192.0.2.1 # first\nnameserver x\nnameserver ::1\n";
        assert_eq!(parse_resolvers(text), ["192.0.2.1", "::1"].map(|text| text.parse::<IpAddr>().unwrap()));
        assert_eq!(parse_resolvers(""), [Ipv4Addr::LOCALHOST]);
    }
}
