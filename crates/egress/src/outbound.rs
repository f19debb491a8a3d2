//! Connecting to where a guest meant to, directly or through its SOCKS server. Neither way falls back on the other.

use std::{net::SocketAddrV4, time::Duration};

use aenv_api::egress::SocksProxy;
use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::net::sockopt;
use tokio::time::timeout;

use crate::{
    protocol::{Answer, Question, Route},
    sandbox::{OUTBOUND_PATIENCE, Sandbox, Settings},
    socks::{self, Login},
    stream::Stream,
    trust::socks_server_name,
};

const PROBE_AFTER: Duration = Duration::from_secs(30);

/// `server_name` is the guest's word. It only chooses among the allowed names that have the destination's address.
pub async fn connect(
    sandbox: &Sandbox,
    settings: &Settings,
    destination: SocketAddrV4,
    server_name: Option<&str>,
) -> Result<Stream> {
    let Some(socks) = &settings.proxying.socks else { return dial(sandbox, destination).await };
    let question = Question::Route { destination, server_name: server_name.map(str::to_owned) };
    match sandbox.node.ask(&question).await? {
        Answer::Route(Route::Direct) => dial(sandbox, destination).await,
        Answer::Route(Route::Socks { server, servers, name }) => {
            // This login is for one server only.
            ensure!(server == (socks.host.clone(), socks.port), "the sandbox's SOCKS server has just changed");
            let tunnel = async {
                let server = dial_any(sandbox, &servers).await?;
                let roots = settings.socks_roots.clone().unwrap_or_else(|| sandbox.roots());
                let mut server = match socks_server_name(socks) {
                    Some(name) => in_time(roots.connect(server, name, Vec::new())).await.context("TLS failed")?.0,
                    None => server,
                };
                in_time(socks::connect(&mut server, login(socks), destination, name.as_deref())).await?;
                anyhow::Ok(server)
            };
            let SocksProxy { host, port, .. } = socks;
            tunnel.await.with_context(|| format!("the SOCKS server {host}:{port} failed"))
        }
        _ => bail!("the aenv server gave no route"),
    }
}

fn login(socks: &SocksProxy) -> Option<Login<'_>> {
    Some(Login { username: socks.username.as_deref()?, password: socks.password.as_deref().unwrap_or_default() })
}

async fn dial_any(sandbox: &Sandbox, addresses: &[SocketAddrV4]) -> Result<Stream> {
    let mut failure = anyhow!("it has no address");
    for address in addresses {
        match dial(sandbox, *address).await {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn dial(sandbox: &Sandbox, address: SocketAddrV4) -> Result<Stream> {
    let connected = in_time(async {
        let socket = sandbox.namespace.tcp_socket()?;
        socket.set_nodelay(true)?;
        // The guest's own probes end here, and a NAT would forget a connection that waits minutes for a reply.
        socket.set_keepalive(true)?;
        sockopt::set_tcp_keepidle(&socket, PROBE_AFTER)?;
        sockopt::set_tcp_keepintvl(&socket, PROBE_AFTER)?;
        Ok(socket.connect(address.into()).await?)
    });
    Ok(Stream::new(connected.await.with_context(|| format!("cannot connect to {address}"))?))
}

pub async fn in_time<T>(step: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| anyhow!("there was no answer in {} s", OUTBOUND_PATIENCE.as_secs());
    timeout(OUTBOUND_PATIENCE, step).await.map_err(late)?
}
