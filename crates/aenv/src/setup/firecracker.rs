//! Downloads and verifies the official Firecracker release.

use std::{io, os::unix::fs::PermissionsExt, path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use crate::output::note;

/// Several times the size of a release, so that a server which never stops cannot fill memory.
const MAX_ARCHIVE: usize = 128 << 20;

/// A release archive, and the binary's path inside it.
pub struct Release<'a> {
    url: &'a str,
    sha256: &'a str,
    member: &'a str,
}

pub const PINNED: Release = Release {
    url: "https://github.com/firecracker-microvm/firecracker/releases/download/v1.16.1/firecracker-v1.16.1-x86_64.tgz",
    sha256: "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6",
    member: "release-v1.16.1-x86_64/firecracker-v1.16.1-x86_64",
};

/// Puts the release's binary at `destination`, by way of `staging`.
pub async fn install(release: &Release<'_>, staging: &Path, destination: &Path) -> Result<()> {
    let Release { url, sha256, member } = *release;
    note(&format!("Downloading {url}"));
    let archive = crate::progress::during("Downloading", download(url)).await.with_context(|| {
        format!("cannot download {url} (check the network, or fetch it another way and set AENV_FIRECRACKER)")
    })?;
    let found = hex::encode(Sha256::digest(&archive));
    ensure!(
        found == sha256,
        "{url} has SHA-256 {found}, not the pinned {sha256}, and was discarded; check for a proxy that alters downloads"
    );

    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(&archive[..]));
    for entry in archive.entries()? {
        let mut entry = entry?;
        if entry.path()?.ends_with(member) {
            let mut binary = fs_err::File::create(staging.join("firecracker"))?;
            io::copy(&mut entry, &mut binary)?;
            binary.set_permissions(std::fs::Permissions::from_mode(0o755))?;
            binary.sync_all()?;
            fs_err::create_dir_all(destination.parent().unwrap_or(destination))?;
            return Ok(fs_err::rename(binary.path(), destination)?);
        }
    }
    bail!("{url} does not hold {member}")
}

async fn download(url: &str) -> Result<Vec<u8>> {
    let patience = Duration::from_secs(30);
    let client = reqwest::Client::builder().connect_timeout(patience).read_timeout(patience).build()?;
    let mut response = client.get(url).send().await?.error_for_status()?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        ensure!(body.len() <= MAX_ARCHIVE, "it is larger than {} MiB", MAX_ARCHIVE >> 20);
    }
    Ok(body)
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
        net::TcpListener,
    };

    use super::*;

    fn archive() -> Vec<u8> {
        let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
        for (path, content) in [(format!("{}.debug", PINNED.member), "symbols"), (PINNED.member.into(), "binary")] {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            archive.append_data(&mut header, path, content.as_bytes()).unwrap();
        }
        archive.into_inner().unwrap().finish().unwrap()
    }

    /// Redirects `/release` to the archive, as GitHub does, and returns the server's URL.
    async fn serve(archive: Vec<u8>) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                let mut lines = BufReader::new(&mut stream).lines();
                let request = lines.next_line().await.unwrap().unwrap();
                while lines.next_line().await.unwrap().is_some_and(|line| !line.is_empty()) {}
                let (status, body) = match request.split(' ').nth(1).unwrap() {
                    "/release" => ("302 Found\r\nLocation: /asset", &[][..]),
                    "/asset" => ("200 OK", &archive[..]),
                    "/altered" => ("200 OK", &archive[1..]),
                    _ => ("404 Not Found", &[][..]),
                };
                let head = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
                stream.write_all(&[head.as_bytes(), body].concat()).await.unwrap();
            }
        });
        url
    }

    #[tokio::test]
    async fn only_the_pinned_archive_is_installed() {
        let sha256 = hex::encode(Sha256::digest(archive()));
        let server = serve(archive()).await;
        let home = tempfile::tempdir().unwrap();
        let destination = home.path().join("bin/firecracker");
        let attempt = async |path: &str| {
            let release = Release { url: &format!("{server}{path}"), sha256: &sha256, ..PINNED };
            install(&release, home.path(), &destination).await.map_err(|error| format!("{error:#}"))
        };

        assert!(attempt("/altered").await.unwrap_err().contains("not the pinned"));
        assert!(attempt("/missing").await.unwrap_err().contains("404"));
        assert_eq!(home.path().read_dir().unwrap().count(), 0);

        attempt("/release").await.unwrap();
        assert_eq!(std::fs::read(&destination).unwrap(), b"binary");
        assert_eq!(destination.metadata().unwrap().permissions().mode() & 0o777, 0o755);
    }
}
