//! One diverted connection, which is intercepted if a header rule concerns it, and otherwise passed on untouched.

use std::{net::SocketAddrV4, sync::Arc, time::Duration};

use aenv_net::HTTPS_PORT;
use anyhow::{Result, anyhow};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    hello, intercept, outbound,
    sandbox::{MOST_CONNECTIONS, Sandbox, Settings},
    stream::{Stream, reset_on_close},
};

/// After this much silence on the port of HTTPS, the destination gets the chance to speak first.
const HELLO_PATIENCE: Duration = Duration::from_secs(1);

/// Serves a listener until dropped. Its connections go on until `detached` is cancelled.
pub async fn accept(listener: TcpListener, sandbox: Arc<Sandbox>, detached: CancellationToken) {
    let mut has_reported = false;
    loop {
        let Ok((guest, _)) = listener.accept().await else {
            // Out of descriptors, most likely, and trying again at once would spin.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        // Whatever cuts a connection short, the guest must not take that for its proper end.
        let _ = reset_on_close(&guest, true);
        let Ok(destination) = rustix::net::sockopt::ip_original_dst(&guest) else { continue };
        let Ok(place) = sandbox.connections.clone().try_acquire_owned() else {
            if !std::mem::replace(&mut has_reported, true) {
                sandbox
                    .node
                    .report(destination, &anyhow!("it has {MOST_CONNECTIONS} connections open; close some"))
                    .await;
            }
            continue;
        };
        let sandbox = sandbox.clone();
        tokio::spawn(detached.clone().run_until_cancelled_owned(async move {
            let _place = place;
            serve(guest, destination, sandbox).await;
        }));
    }
}

async fn serve(mut guest: TcpStream, destination: SocketAddrV4, sandbox: Arc<Sandbox>) {
    let settings = sandbox.settings();
    let outcome = tokio::select! {
        outcome = carry(&mut guest, destination, &sandbox, &settings) => outcome,
        // It would go on by a way that the sandbox no longer has.
        () = sandbox.until_rerouted(&settings) => return,
        () = sandbox.until_denied(&settings, destination) => return,
    };
    if let Err(error) = outcome {
        sandbox.node.report(destination, &error).await;
    }
}

/// A connection that either end breaks off is no failure of the proxy's.
async fn carry(
    guest: &mut TcpStream,
    destination: SocketAddrV4,
    sandbox: &Arc<Sandbox>,
    settings: &Settings,
) -> Result<()> {
    guest.set_nodelay(true)?;
    if destination.port() != HTTPS_PORT {
        let outside = outbound::connect(sandbox, settings, destination, None).await?;
        return pass_on(guest, &[], outside).await;
    }
    let outside = match first_word(guest, sandbox, settings, destination).await? {
        FirstWord::Guest(outside) => outside,
        FirstWord::Destination(outside) => return pass_on(guest, &[], outside).await,
    };
    let Ok((seen, hello)) = hello::read(guest).await else { return Ok(()) };
    let server_name = hello.as_ref().map(|hello| hello.server_name.as_str());
    let outside = match outside {
        Some(outside) => Ok(outside),
        None => outbound::connect(sandbox, settings, destination, server_name).await,
    };
    let ruled = hello.filter(|hello| !sandbox.settings().proxying.rules.headers_for(&hello.server_name).is_empty());
    match ruled {
        Some(hello) => {
            // TLS shows a cut by itself, and a reset at the proper end would lose what is still to be sent.
            reset_on_close(&*guest, false)?;
            // hyper needs a stream of its own, to hand on after an upgrade.
            let guest = TcpStream::from_std(rustix::io::fcntl_dupfd_cloexec(&*guest, 0)?.into())?;
            intercept::serve(sandbox.clone(), Stream::new(guest).after(seen), hello, destination, outside).await
        }
        None => pass_on(guest, &seen, outside?).await,
    }
}

enum FirstWord {
    /// With the connection to the destination, if the guest was slow enough for one to be made.
    Guest(Option<Stream>),
    /// With a stream that still has that word.
    Destination(Stream),
}

/// Waits for either end to speak. Giving up on a slow guest's hello would send its request without its headers.
async fn first_word(
    guest: &TcpStream,
    sandbox: &Sandbox,
    settings: &Settings,
    destination: SocketAddrV4,
) -> Result<FirstWord> {
    let mut peeked = [0];
    if timeout(HELLO_PATIENCE, guest.peek(&mut peeked)).await.is_ok() {
        return Ok(FirstWord::Guest(None));
    }
    let mut outside = outbound::connect(sandbox, settings, destination, None).await?;
    let mut word = Vec::with_capacity(1);
    tokio::select! {
        _ = guest.peek(&mut peeked) => Ok(FirstWord::Guest(Some(outside))),
        read = outside.read_buf(&mut word) => {
            read?;
            Ok(FirstWord::Destination(outside.after(word)))
        }
    }
}

async fn pass_on(guest: &mut TcpStream, seen: &[u8], mut outside: Stream) -> Result<()> {
    let copy = async {
        outside.write_all(seen).await?;
        outside.flush().await?;
        copy_bidirectional(guest, &mut outside).await
    };
    if copy.await.is_ok() {
        reset_on_close(guest, false)?;
    }
    Ok(())
}
