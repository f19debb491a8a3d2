//! Stock Firecracker, through its HTTP API.

use std::{
    io,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use aenv_api::link;
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
};

use crate::{
    Boot, Hypervisor, Launch, Shape,
    console::Console,
    guest::kernel_arguments,
    root::{self, SocketPath},
};

const LONGEST_REPLY: u64 = 64 << 10;
/// The program that lowers a limit and then becomes Firecracker. Limits belong to a whole process, so the thread that
/// launches cannot set one, and setting one between fork and exec would fork the whole server.
pub const PRLIMIT: &str = "/usr/bin/prlimit";
/// Firecracker grows its descriptor table to its limit as it starts. Under the server's limit, that would be 8 MiB of
/// the kernel's memory for each machine.
const DESCRIPTORS: u32 = 2048;
/// A path that cannot be made, since the first part is a file.
const NO_FILE: &str = "devices/no-memory-wanted";
const CANNOT_OPEN_MEMORY: &str = "open on the memory backing file";

pub struct Firecracker {
    socket: BufReader<UnixStream>,
    /// The disks, with the rate that each gets once a snapshot is loaded, in place of the one that it was saved with.
    rates: Vec<(String, Value)>,
}

impl Firecracker {
    pub fn command(launch: &Launch) -> Result<Command> {
        let program = Path::new(".").join(root::FIRECRACKER);
        let mut command = Command::new(&program);
        if launch.bounds.is_some() {
            ensure!(Path::new(PRLIMIT).exists(), "{PRLIMIT} is missing; install the package util-linux");
            command = Command::new(PRLIMIT);
            command.arg(format!("--nofile={DESCRIPTORS}")).arg(program);
        }
        command.args(["--api-sock", root::SOCKET, "--level", "Warning"]).stdin(Stdio::null());
        Ok(command)
    }

    pub async fn connect(directory: &Path, console: &Console) -> Result<Self> {
        let socket = SocketPath::new(directory, root::SOCKET)?;
        let mut output = console.watch();
        loop {
            match UnixStream::connect(&socket.path).await {
                Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {}
                result => return Ok(Self { socket: BufReader::new(result?), rates: Vec::new() }),
            }
            // It prints a line once it listens. The timer is for a release that does not.
            let _ = tokio::time::timeout(Duration::from_millis(20), output.changed()).await;
        }
    }

    pub async fn configure(&mut self, launch: &Launch, hypervisor: &Hypervisor) -> Result<()> {
        let limiter = launch.disk_rate.map(|rate| json!({"bandwidth": {"size": rate, "refill_time": 1000}}));
        match &launch.boot {
            Some(boot) => return self.boot(launch, boot, hypervisor, limiter).await,
            None => self.rates.extend(launch.disks().filter_map(|(name, _)| Some((name, limiter.clone()?)))),
        }
        Ok(())
    }

    async fn boot(
        &mut self,
        launch: &Launch,
        boot: &Boot,
        hypervisor: &Hypervisor,
        limiter: Option<Value>,
    ) -> Result<()> {
        let (cpus, memory) = (launch.shape.cpus, launch.shape.memory_mib);
        let machine = json!({"vcpu_count": cpus, "mem_size_mib": memory, "track_dirty_pages": true});
        self.request("PUT", "/machine-config", machine).await?;
        let cpu = hypervisor.cpu_template();
        if !cpu.changes_nothing() {
            self.request("PUT", "/cpu-config", json!(cpu)).await.context("cpu_template does not suit this host")?;
        }
        let arguments = format!("{} reboot=k {}", kernel_arguments(launch.shape), boot.arguments);
        let source = json!({"kernel_image_path": root::KERNEL, "initrd_path": root::INITRAMFS, "boot_args": arguments});
        self.request("PUT", "/boot-source", source).await?;
        for (name, read_only) in launch.disks() {
            let mut disk = json!({"drive_id": name, "path_on_host": name, "is_root_device": false});
            (disk["is_read_only"], disk["rate_limiter"]) = (json!(read_only), json!(limiter));
            if hypervisor.has_async_disks() {
                disk["io_engine"] = json!("Async");
            }
            self.request("PUT", &format!("/drives/{name}"), disk).await?;
        }
        let mac = link::GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
        let network = json!({"iface_id": "net", "host_dev_name": link::TAP_NAME, "guest_mac": mac});
        self.request("PUT", "/network-interfaces/net", network).await?;
        let balloon = json!({"amount_mib": 0, "deflate_on_oom": true, "stats_polling_interval_s": 30, "free_page_reporting": true});
        self.request("PUT", "/balloon", balloon).await?;
        self.request("PUT", "/actions", json!({"action_type": "InstanceStart"})).await
    }

    pub async fn load(&mut self, directory: &Path, devices: &[u8]) -> Result<()> {
        fs_err::write(directory.join(root::DEVICES), devices)?;
        let memory = json!({"backend_type": "File", "backend_path": root::MEMORY});
        let body = json!({"snapshot_path": root::DEVICES, "mem_backend": memory, "track_dirty_pages": true});
        self.request("PUT", "/snapshot/load", body).await?;
        for (name, limiter) in std::mem::take(&mut self.rates) {
            self.request("PATCH", &format!("/drives/{name}"), json!({"drive_id": name, "rate_limiter": limiter}))
                .await?;
        }
        Ok(())
    }

    pub async fn resume(&mut self) -> Result<()> {
        self.request("PATCH", "/vm", json!({"state": "Resumed"})).await
    }

    pub async fn pause(&mut self) -> Result<()> {
        self.request("PATCH", "/vm", json!({"state": "Paused"})).await
    }

    pub async fn set_balloon(&mut self, _: Shape, mib: u32) -> Result<()> {
        self.request("PATCH", "/balloon", json!({"amount_mib": mib})).await
    }

    pub async fn save(&mut self, changes: &str) -> Result<()> {
        let body = json!({"snapshot_type": "Diff", "snapshot_path": root::DEVICES, "mem_file_path": changes});
        self.request("PUT", "/snapshot/create", body).await
    }

    /// Firecracker has no request for this. But it writes the devices' state before it opens the file for the memory, and
    /// if it cannot open that, it leaves its log of dirty pages as it is. Any other refusal may have left the state torn.
    pub async fn save_devices(&mut self) -> Result<()> {
        match self.save(NO_FILE).await {
            Err(error) if error.to_string().contains(CANNOT_OPEN_MEMORY) => Ok(()),
            Err(error) => Err(error),
            Ok(()) => bail!("Firecracker wrote the guest's memory to {NO_FILE}"),
        }
    }

    async fn request(&mut self, method: &str, path: &str, body: Value) -> Result<()> {
        let body = body.to_string();
        let request = format!("{method} {path} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        self.socket.write_all(request.as_bytes()).await?;

        let mut reply = (&mut self.socket).take(LONGEST_REPLY);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if reply.read_line(&mut head).await? == 0 {
                bail!(io::Error::from(io::ErrorKind::UnexpectedEof));
            }
        }
        let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
        let mut body = String::new();
        reply.take(length.unwrap_or(0)).read_to_string(&mut body).await?;
        let fault = body.parse::<Value>().ok().and_then(|body| Some(body["fault_message"].as_str()?.to_owned()));
        ensure!(head.starts_with("HTTP/1.1 2"), "Firecracker refused {path}: {}", fault.unwrap_or(body));
        Ok(())
    }
}
