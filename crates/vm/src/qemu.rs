//! QEMU's `microvm` machine, through QMP.

use std::{
    io,
    os::{fd::OwnedFd, unix::net::UnixListener},
    path::Path,
    process::Command,
};

use aenv_api::link;
use anyhow::{Result, bail};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
};

use crate::{
    Launch, Shape,
    guest::kernel_arguments,
    host,
    root::{self, SocketPath},
};

const INCOMING: &str = "incoming";
const LONGEST_REPLY: u64 = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Accelerator {
    Kvm,
    Emulation,
}

pub struct Qemu {
    socket: BufReader<UnixStream>,
}

impl Qemu {
    pub async fn command(binary: &Path, accelerator: Accelerator, launch: &Launch) -> Result<Command> {
        let (cpus, memory) = (launch.shape.cpus, launch.shape.memory_mib);
        let (acceleration, cpu) = match accelerator {
            // The emulator copies strings a byte at a time, and walks every level of the page tables in software.
            Accelerator::Emulation => ("tcg,tb-size=64", "max,erms=off,fsrm=off,la57=off"),
            Accelerator::Kvm => ("kvm", "host"),
        };
        let mac = link::GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
        let rate = launch.disk_rate.map(|rate| format!(",throttling.bps-total={rate}")).unwrap_or_default();
        let disks = launch.disks().flat_map(|(name, read_only)| {
            let options = if read_only { "readonly=on" } else { "cache=unsafe,discard=unmap,werror=report" };
            let drive = format!("if=none,id={name},file={name},format=raw,file.locking=off,{options}{rate}");
            ["-drive".to_owned(), drive, "-device".to_owned(), format!("virtio-blk-device,drive={name}")]
        });
        let mut command = Command::new(binary);
        command
            .args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"])
            .args(["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"])
            .args([
                "-machine",
                "microvm,acpi=on,memory-backend=ram,suppress-vmdesc=on",
                "-accel",
                acceleration,
                "-cpu",
                cpu,
            ])
            .args(["-smp", &cpus.to_string(), "-m", &memory.to_string()])
            .args([
                "-object",
                &format!("memory-backend-file,id=ram,size={memory}M,mem-path={},share=off", root::MEMORY),
            ])
            .args(["-global", "virtio-mmio.force-legacy=false", "-global", "migration.send-configuration=off"])
            .args(disks)
            .args(["-netdev", &format!("tap,id=net,ifname={},script=no,downscript=no", link::TAP_NAME)])
            .args(["-device", &format!("virtio-net-device,netdev=net,mac={mac},guest_announce=off")])
            .args(["-device", "virtio-balloon-device,id=balloon,deflate-on-oom=on,free-page-reporting=on"])
            .args(["-chardev", &format!("file,id=console,path={}", root::CONSOLE), "-serial", "chardev:console"])
            // The socket listens before the process starts, which leaves nothing to poll for.
            .stdin(OwnedFd::from(UnixListener::bind(&SocketPath::new(&launch.directory, root::SOCKET)?.path)?))
            .args(["-chardev", "socket,id=qmp,fd=0,server=on,wait=off", "-mon", "chardev=qmp,mode=control"]);
        let Some(boot) = &launch.boot else {
            command.args(["-S", "-global", "migration.x-events=on", "-incoming", &format!("unix:{INCOMING}")]);
            return Ok(command);
        };
        let mut arguments = format!("{} reboot=t", kernel_arguments(launch.shape));
        if accelerator == Accelerator::Emulation {
            let khz = host::timestamp_counter_khz().await;
            arguments += &format!(" tsc_early_khz={khz} tsc=reliable no_timer_check mitigations=off");
            // QEMU 7.2's CMPXCHG16B can leave stray bits in the flags, and the next interrupt then crashes the kernel,
            // whose allocator uses it all the time. Programs still see the feature: x86-64-v2 images demand it.
            arguments += " clearcpuid=141";
        }
        // A page that the guest has given back returns with its snapshot's contents, so it must not count as zeroed.
        command.args([
            "-kernel",
            root::KERNEL,
            "-initrd",
            root::INITRAMFS,
            "-append",
            &format!("{arguments} {} init_on_free=0", boot.arguments),
        ]);
        Ok(command)
    }

    pub async fn connect(directory: &Path) -> Result<Self> {
        let socket = UnixStream::connect(&SocketPath::new(directory, root::SOCKET)?.path).await?;
        let mut qemu = Self { socket: BufReader::new(socket) };
        qemu.execute("qmp_capabilities", json!({})).await?;
        Ok(qemu)
    }

    pub async fn load(&mut self, directory: &Path, devices: &[u8]) -> Result<()> {
        let mut incoming = UnixStream::connect(&SocketPath::new(directory, INCOMING)?.path).await?;
        incoming.write_all(devices).await?;
        drop(incoming);
        // A load that fails ends the process, which then says why.
        while self.receive().await?["data"]["status"] != "completed" {}
        Ok(())
    }

    pub async fn resume(&mut self) -> Result<()> {
        self.execute("cont", json!({})).await
    }

    pub async fn pause(&mut self) -> Result<()> {
        self.execute("stop", json!({})).await
    }

    pub async fn set_balloon(&mut self, shape: Shape, mib: u32) -> Result<()> {
        self.execute("balloon", json!({"value": u64::from(shape.memory_mib - mib) << 20})).await
    }

    /// The one command that saves devices without memory. It needs no Xen.
    pub async fn save_devices(&mut self) -> Result<()> {
        self.execute("xen-save-devices-state", json!({"filename": root::DEVICES, "live": false})).await
    }

    async fn execute(&mut self, command: &str, arguments: Value) -> Result<()> {
        let request = json!({"execute": command, "arguments": arguments, "id": command});
        self.socket.write_all(request.to_string().as_bytes()).await?;
        loop {
            let message = self.receive().await?;
            match message["error"]["desc"].as_str() {
                _ if message["id"] != command => {}
                Some(error) => bail!("QEMU refused {command}: {error}"),
                None => return Ok(()),
            }
        }
    }

    async fn receive(&mut self) -> io::Result<Value> {
        let mut line = String::new();
        (&mut self.socket).take(LONGEST_REPLY).read_line(&mut line).await?;
        Ok(line.parse()?)
    }
}
