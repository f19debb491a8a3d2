//! The sample as a qcow2 chain, which `qemu-storage-daemon` exports as a FUSE file and `qemu-img` opens itself.

use std::{
    io::{BufRead, BufReader, Write},
    os::{
        fd::OwnedFd,
        unix::{fs::FileExt, net::UnixStream},
    },
    path::PathBuf,
    process::{Child, Command},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::mount::{UnmountFlags, unmount};
use serde_json::{Value, json};

use super::sample::{Pattern, SMALL, Sample};

pub struct Peer {
    /// The chain under an empty writable image.
    pub path: PathBuf,
    pub version: String,
    process: Child,
    monitor: BufReader<UnixStream>,
}

impl Peer {
    pub fn start(sample: &Sample) -> Result<Self> {
        // Already connected: it can lose a connection that it accepts while its monitor moves to another thread.
        let (ours, theirs) = UnixStream::pair()?;
        let monitor = BufReader::new(ours);
        let process = Command::new("qemu-storage-daemon")
            .args(["--chardev", "socket,id=monitor,fd=0", "--monitor", "chardev=monitor"])
            .stdin(OwnedFd::from(theirs))
            .spawn()
            .context("cannot run qemu-storage-daemon; install qemu-utils, or on Debian 12 qemu-system-common")?;
        let mut peer = Self { path: sample.path("qcow2-export"), version: String::new(), process, monitor };
        let version = peer.wait_for(|message| message.pointer("/QMP/version/qemu").cloned())?;
        peer.version = format!("{}.{}.{}", version["major"], version["minor"], version["micro"]);
        peer.execute("qmp_capabilities", json!({}))?;
        fs_err::File::create(&peer.path)?;

        for (layer, writes) in sample.layers.iter().enumerate() {
            peer.export_new_image(sample, layer)?;
            let export = fs_err::File::options().write(true).open(&peer.path)?.into_file();
            writes.iter().try_for_each(|(offset, bytes)| export.write_all_at(bytes, *offset))?;
            export.sync_data()?;
            drop(export);
            peer.execute("block-export-del", json!({"id": "export", "mode": "hard"}))?;
            peer.poll("query-block-exports", |exports| exports[0].is_null())?;
        }
        peer.export_new_image(sample, sample.layers.len())?;
        Ok(peer)
    }

    fn export_new_image(&mut self, sample: &Sample, layer: usize) -> Result<()> {
        let (file, image, path) = (format!("file{layer}"), format!("image{layer}"), image_path(sample, layer));
        fs_err::File::create(&path)?;
        // Its faster way to do I/O, if it was built with that.
        let options = |aio| json!({"driver": "file", "node-name": file, "filename": path, "aio": aio});
        self.execute("blockdev-add", options("io_uring"))
            .or_else(|_| self.execute("blockdev-add", options("threads")))?;
        let options = json!({"driver": "qcow2", "file": file, "size": sample.size()});
        self.execute("blockdev-create", json!({"job-id": "create", "options": options}))?;
        self.poll("query-jobs", |jobs| jobs[0]["status"] == "concluded")?;
        self.execute("job-dismiss", json!({"id": "create"}))?;
        let backing = layer.checked_sub(1).map(|below| format!("image{below}"));
        self.execute("blockdev-add", json!({"driver": "qcow2", "node-name": image, "file": file, "backing": backing}))?;
        let export =
            json!({"type": "fuse", "id": "export", "node-name": image, "mountpoint": self.path, "writable": true});
        self.execute("block-export-add", export).map(drop)
    }

    fn poll(&mut self, query: &str, finished: impl Fn(Value) -> bool) -> Result<()> {
        while !finished(self.execute(query, json!({}))?) {
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        self.monitor.get_ref().write_all(json!({"execute": command, "arguments": arguments}).to_string().as_bytes())?;
        self.wait_for(|message| message.get("return").cloned()).with_context(|| format!("`{command}` failed"))
    }

    fn wait_for<T>(&mut self, wanted: impl Fn(&Value) -> Option<T>) -> Result<T> {
        loop {
            let mut line = String::new();
            ensure!(self.monitor.read_line(&mut line)? > 0, "qemu-storage-daemon has ended");
            let message: Value = serde_json::from_str(&line)?;
            if let Some(error) = message.get("error") {
                bail!("qemu-storage-daemon says {}", error["desc"]);
            }
            if let Some(value) = wanted(&message) {
                return Ok(value);
            }
        }
    }
}

/// The time of one operation by `qemu-img bench`, on the chain that a [`Peer`] has left. Its bytes are not checked.
pub fn time_in_process(sample: &Sample, pattern: &Pattern) -> Result<Duration> {
    let mut chain = Value::Null;
    for layer in 0..=sample.layers.len() {
        let file = json!({"driver": "file", "filename": image_path(sample, layer)});
        chain = json!({"driver": "qcow2", "file": file, "backing": chain});
    }
    // It reports whole milliseconds, so it needs more operations than the others.
    let count = 4 * pattern.count * pattern.jobs;
    // It has no random order, but a step of a prime number of pages scatters as well.
    let step = if pattern.length == SMALL { 1021 * SMALL } else { pattern.length };
    let mut bench = Command::new("qemu-img");
    bench.arg("bench").args(pattern.writes.then_some("-w"));
    for (flag, value) in [("-c", count), ("-d", pattern.jobs), ("-s", pattern.length), ("-S", step)] {
        bench.args([flag, &value.to_string()]);
    }
    let output = bench.arg(format!("json:{chain}")).output()?;
    ensure!(output.status.success(), "qemu-img failed: {}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8_lossy(&output.stdout);
    let seconds = text.split_once("Run completed in ").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
    Ok(Duration::try_from_secs_f64(seconds.context("qemu-img printed no time")?)? / u32::try_from(count)?)
}

fn image_path(sample: &Sample, layer: usize) -> PathBuf {
    sample.path(&format!("{layer}.qcow2"))
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait(), unmount(&self.path, UnmountFlags::DETACH));
    }
}
