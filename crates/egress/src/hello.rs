//! Reading the start of a connection, to learn whom a guest means to speak TLS to.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_rustls::rustls::server::Acceptor;

const HANDSHAKE_RECORD: u8 = 22;
/// Real ones have under 2 KiB.
pub const LONGEST_HELLO: usize = 32 << 10;

#[derive(Debug, PartialEq)]
pub struct Hello {
    /// In lower case, without a final dot.
    pub server_name: String,
    /// What it offers to speak, by ALPN.
    pub protocols: Vec<Vec<u8>>,
}

/// Returns all that it read, and the hello if that is one with a server name.
pub async fn read(guest: &mut (impl AsyncRead + Unpin)) -> io::Result<(Vec<u8>, Option<Hello>)> {
    let mut seen = Vec::new();
    let mut acceptor = Acceptor::default();
    let mut chunk = [0; 2048];
    while seen.len() < LONGEST_HELLO {
        let length = guest.read(&mut chunk).await?;
        let mut fresh = &chunk[..length];
        seen.extend_from_slice(fresh);
        if length == 0 || seen[0] != HANDSHAKE_RECORD {
            break;
        }
        while !fresh.is_empty() {
            let Ok(1..) = acceptor.read_tls(&mut fresh) else { return Ok((seen, None)) };
            let accepted = match acceptor.accept() {
                Ok(Some(accepted)) => accepted,
                Ok(None) => continue,
                Err(_) => return Ok((seen, None)),
            };
            let hello = accepted.client_hello();
            let protocols = hello.alpn().into_iter().flatten().map(<[u8]>::to_vec).collect();
            let server_name = hello.server_name().map(|name| name.trim_end_matches('.').to_ascii_lowercase());
            return Ok((seen, server_name.map(|server_name| Hello { server_name, protocols })));
        }
    }
    Ok((seen, None))
}
