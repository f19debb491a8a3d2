//! The client's side of SOCKS5's CONNECT (RFC 1928), with a user name and a password (RFC 1929).

use std::net::SocketAddrV4;

use anyhow::{Context, Result, bail, ensure};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const VERSION: u8 = 5;
const NO_LOGIN: u8 = 0;
const PASSWORD_LOGIN: u8 = 2;
const LOGIN_VERSION: u8 = 1;
const CONNECT: u8 = 1;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

pub struct Login<'a> {
    pub username: &'a str,
    pub password: &'a str,
}

/// Asks for `name` at the destination's port, or else for its address. It reads nothing beyond the server's reply.
pub async fn connect(
    server: &mut (impl AsyncRead + AsyncWrite + Unpin),
    login: Option<Login<'_>>,
    destination: SocketAddrV4,
    name: Option<&str>,
) -> Result<()> {
    log_in(server, login).await?;
    let target = match name {
        Some(name) => [&[NAME], &counted(name)?[..]].concat(),
        None => [&[IPV4], &destination.ip().octets()[..]].concat(),
    };
    let request = [&[VERSION, CONNECT, 0], &target[..], &destination.port().to_be_bytes()].concat();
    let [version, outcome] = exchange(server, &request).await?;
    ensure!(version == VERSION, "it does not speak SOCKS5");
    ensure!(outcome == 0, "it answered \"{}\"", failure(outcome));
    let _reserved = server.read_u8().await?;
    let address_length = match server.read_u8().await? {
        IPV4 => 4,
        IPV6 => 16,
        NAME => server.read_u8().await?.into(),
        other => bail!("its reply has an address of the unknown type {other}"),
    };
    server.read_exact(&mut vec![0; address_length + size_of::<u16>()]).await?;
    Ok(())
}

async fn log_in(server: &mut (impl AsyncRead + AsyncWrite + Unpin), login: Option<Login<'_>>) -> Result<()> {
    let offer: &[u8] = if login.is_some() { &[VERSION, 2, NO_LOGIN, PASSWORD_LOGIN] } else { &[VERSION, 1, NO_LOGIN] };
    let [version, method] = exchange(server, offer).await?;
    ensure!(version == VERSION, "it does not speak SOCKS5");
    match (method, login) {
        (NO_LOGIN, _) => Ok(()),
        (PASSWORD_LOGIN, Some(Login { username, password })) => {
            let request = [vec![LOGIN_VERSION], counted(username)?, counted(password)?].concat();
            let [_, outcome] = exchange(server, &request).await?;
            ensure!(outcome == 0, "it refused the username and password");
            Ok(())
        }
        (_, None) => bail!("it wants a login; give egressProxy a username and a password"),
        (_, Some(_)) => bail!("it takes no login by username and password"),
    }
}

/// Returns the first two bytes of the reply.
async fn exchange(server: &mut (impl AsyncRead + AsyncWrite + Unpin), request: &[u8]) -> Result<[u8; 2]> {
    server.write_all(request).await?;
    server.flush().await?;
    Ok(server.read_u16().await.context("it hung up")?.to_be_bytes())
}

fn counted(text: &str) -> Result<Vec<u8>> {
    let length = u8::try_from(text.len()).context("SOCKS5 takes no more than 255 bytes in a field")?;
    Ok([&[length], text.as_bytes()].concat())
}

fn failure(code: u8) -> &'static str {
    match code {
        2 => "not allowed",
        3 => "network unreachable",
        4 => "host unreachable",
        5 => "connection refused",
        6 => "time to live expired",
        7 => "command not supported",
        8 => "address type not supported",
        _ => "general failure",
    }
}
