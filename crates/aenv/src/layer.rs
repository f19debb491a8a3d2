//! `aenv layer`: looking into overlaybd layer files.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use aenv_overlaybd::{Layer, LayerInfo, Stack};
use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use indicatif::HumanBytes;
use serde_json::json;

use crate::output::Output;

#[derive(Subcommand)]
pub enum Command {
    /// Describe a layer
    Info {
        /// A layer, which may be compressed or wrapped in tar
        file: PathBuf,
        #[command(flatten)]
        output: Output,
    },
    /// Write the disk that layers make to standard output
    Cat {
        /// The layers, bottom first
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
}

pub fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Info { file, output } => print_info(open(&file)?.info(), output)?,
        Command::Cat { files } => cat(&files)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn open(path: &Path) -> Result<Layer> {
    Layer::open_file(path).with_context(|| format!("cannot read {}", path.display()))
}

fn print_info(info: &LayerInfo, output: Output) -> Result<()> {
    let value = json!({
        "id": info.id,
        "parent": info.parent,
        "virtualSize": info.virtual_size,
        "fileSize": info.file_size,
        "dataBytes": info.data_bytes,
        "zeroedBytes": info.zeroed_bytes,
        "entries": info.entries,
        "compression": info.compression.map(|options| json!({
            "codec": options.codec.to_string(),
            "blockSize": options.block_size,
            "checksums": options.checksums,
        })),
        "tar": info.tar,
    });
    output.print(&value, || describe(info))
}

fn describe(info: &LayerInfo) -> String {
    let bytes = |count| Some(HumanBytes(count).to_string());
    let compression = info.compression.map(|options| {
        let checksums = if options.checksums { "with" } else { "without" };
        format!("{}, {} KiB blocks, {checksums} checksums", options.codec, options.block_size / 1024)
    });
    let rows = [
        ("ID", info.id.map(String::from)),
        ("Parent", info.parent.map(String::from)),
        (
            "Disk size",
            if info.virtual_size == 0 { Some("that of the layer below".into()) } else { bytes(info.virtual_size) },
        ),
        ("File size", bytes(info.file_size)),
        ("Data", bytes(info.data_bytes)),
        ("Zeroed", bytes(info.zeroed_bytes)),
        ("Entries", Some(info.entries.to_string())),
        ("Compression", compression),
        ("Wrapper", info.tar.then(|| "tar".into())),
    ];
    rows.map(|(name, value)| format!("{name:<14}{}", value.as_deref().unwrap_or("none"))).join("\n")
}

fn cat(files: &[PathBuf]) -> Result<()> {
    const PIECE: u64 = 1 << 20;
    ensure!(!io::stdout().is_terminal(), "a disk is binary data; redirect it to a file or pipe, as in `> disk.img`");
    let stack = Stack::new(files.iter().map(|path| open(path).map(Arc::new)).collect::<Result<_>>()?)?;
    ensure!(stack.size() != 0, "none of these layers records the disk's size; list the layers below them first");
    // Standard output proper would search every piece for line ends.
    let mut out = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut buffer = vec![0; PIECE as usize];
    for offset in (0..stack.size()).step_by(PIECE as usize) {
        let piece = &mut buffer[..(stack.size() - offset).min(PIECE) as usize];
        stack.read_at(piece, offset).with_context(|| format!("cannot read the disk from byte {offset} on"))?;
        match out.write_all(piece) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            result => result.context("cannot write to standard output")?,
        }
    }
    Ok(())
}
