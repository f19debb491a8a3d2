//! `aenv port-forward`.

use std::net::{IpAddr, SocketAddr};

use aenv_client::Client;
use anyhow::{Context, Result};
use clap::Args;
use futures::future::try_join_all;
use serde::Serialize;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use super::{exec::awake, sandbox::Target};
use crate::output::{Output, note};

const BUFFER_SIZE: usize = 64 << 10;

#[derive(Args)]
pub struct PortForward {
    /// Listen on this address. Whoever can reach it can reach the sandbox's ports
    #[arg(long, default_value = "127.0.0.1")]
    address: IpAddr,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
    /// A port here and one in the sandbox, or one number for both. A LOCAL of 0 takes any free port
    #[arg(required = true, value_parser = ports, value_name = "LOCAL:REMOTE")]
    ports: Vec<(u16, u16)>,
}

#[derive(Serialize)]
struct Forwarding {
    local: SocketAddr,
    remote: u16,
}

impl PortForward {
    pub async fn run(self) -> Result<()> {
        let (client, id) = self.target.find().await?;
        let (mut listeners, mut forwardings) = (Vec::new(), Vec::new());
        for (local, remote) in self.ports {
            let local = SocketAddr::new(self.address, local);
            let listener = TcpListener::bind(local).await;
            let listener =
                listener.with_context(|| format!("cannot listen on {local} (0:{remote} takes a free port)"))?;
            forwardings.push(Forwarding { local: listener.local_addr()?, remote });
            listeners.push(serve(&client, &id, listener, remote));
        }
        awake(&client, &id).await?;
        let describe = |it: &Forwarding| format!("Forwarding {} to port {} of {id}", it.local, it.remote);
        self.output.print(&forwardings, || Vec::from_iter(forwardings.iter().map(describe)).join("\n"))?;
        try_join_all(listeners).await.map(drop)
    }
}

/// Goes on until a connection finds that the sandbox has ended, or the key is refused.
async fn serve(client: &Client, id: &str, listener: TcpListener, port: u16) -> Result<()> {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => {
                let (local, _) = accepted.context("cannot accept a connection")?;
                connections.spawn(forward(client.clone(), id.to_owned(), local, port));
            }
            Some(ended) = connections.join_next() => ended??,
        }
    }
}

async fn forward(client: Client, id: String, mut local: TcpStream, port: u16) -> Result<()> {
    // Without it, forwarding is only slower.
    let _ = local.set_nodelay(true);
    let error = match client.tunnel(&id, port).await {
        Ok(mut remote) => {
            match tokio::io::copy_bidirectional_with_sizes(&mut local, &mut remote, BUFFER_SIZE, BUFFER_SIZE).await {
                Ok(_) => return Ok(()),
                Err(_) => None,
            }
        }
        Err(error) => Some(error),
    };
    // A reset, so that the program here does not take a failure for the end of the data.
    let _ = local.set_zero_linger();
    drop(local);
    let Some(error) = error else { return Ok(()) };
    match client.get(&id).await {
        Err(error) if matches!(error.status(), Some(401 | 404)) => return Err(error.into()),
        _ => note(&format!("warning: cannot connect to port {port}: {error}")),
    }
    Ok(())
}

fn ports(text: &str) -> Result<(u16, u16), &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    let ports = local.parse().ok().zip(remote.parse().ok()).filter(|(_, remote)| *remote != 0);
    ports.ok_or("write two ports up to 65535, such as 8080:80")
}
