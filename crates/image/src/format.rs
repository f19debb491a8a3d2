//! The empty filesystem under every image.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{MemfdFlags, SeekFrom};
use rustix::io::Errno;
use tokio::process::Command;

use crate::{BLOCK_SIZE, DISK_SIZE, Error, INODE_COUNT};

/// Spelled out, because distributions' defaults differ. `sparse_super2` would save a few blocks, but the kernel
/// cannot grow a mounted filesystem that has it.
const FEATURES: &str = "none,64bit,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,flex_bg,has_journal,\
    huge_file,large_file,metadata_csum,sparse_super";
/// With a fixed identity and time, formatting twice gives the same bytes.
const UUID: &str = "6ae1d15c-7f0b-4c3e-9a52-0e4f1c8b2d73";
const TIME: &str = "1700000000";

/// Writes an empty ext4 filesystem to `disk`, which must be [`DISK_SIZE`] bytes of zeros.
pub async fn format_disk(disk: &Path) -> Result<(), Error> {
    format(disk, &[]).await
}

/// Like [`format_disk`], but any user may write to the top directory, since a volume does not know its sandboxes' users.
pub async fn format_volume(disk: &Path) -> Result<(), Error> {
    format(disk, &["set_inode_field / mode 040777"]).await
}

/// Each of the `changes` is a command of debugfs.
async fn format(disk: &Path, changes: &[&str]) -> Result<(), Error> {
    let failed = |error: io::Error| {
        Error::internal(format!("cannot format {}: {error}; check the server's disk and memory", disk.display()))
    };
    // Formatting a sparse file in memory, then copying, keeps every zero and discard away from the real disk. Having
    // discarded a file, mke2fs marks its inode tables as zeroed, so that no guest will write them out.
    let scratch = File::from(rustix::fs::memfd_create("ext4", MemfdFlags::CLOEXEC).map_err(|it| failed(it.into()))?);
    scratch.set_len(DISK_SIZE).map_err(failed)?;
    let options = format!(
        "-q -F -t ext4 -O {FEATURES} -b {BLOCK_SIZE} -I 256 -N {INODE_COUNT} -m 0 -G 512 -J size=64 -U {UUID} \
         -E discard,lazy_itable_init=1,lazy_journal_init=1,root_owner=0:0,hash_seed={UUID}"
    );
    run("mke2fs", &Vec::from_iter(options.split(' ')), scratch.try_clone().map_err(failed)?).await?;
    for change in ["rmdir lost+found"].iter().chain(changes) {
        run("debugfs", &["-w", "-R", change], scratch.try_clone().map_err(failed)?).await?;
    }
    let target = disk.to_owned();
    let copied = tokio::task::spawn_blocking(move || copy_data(&scratch, &target)).await;
    copied.map_err(|error| failed(error.into()))?.map_err(failed)
}

async fn run(program: &str, arguments: &[&str], scratch: File) -> Result<(), Error> {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_else(|_| "/usr/bin".to_owned()));
    let mut command = Command::new(program);
    command.args(arguments).arg("/proc/self/fd/0").stdin(scratch).kill_on_drop(true);
    let cause = match command.env("PATH", path).env("E2FSPROGS_FAKE_TIME", TIME).output().await {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => error.to_string(),
    };
    Err(Error::internal(format!("cannot run {program}: {cause}; install e2fsprogs 1.46 or later")))
}

fn copy_data(source: &File, target: &Path) -> io::Result<()> {
    let target = File::options().write(true).open(target)?;
    if target.metadata()?.len() < DISK_SIZE {
        return Err(io::Error::other(format!("it is smaller than {} GiB", DISK_SIZE >> 30)));
    }
    let (mut offset, mut block) = (0, [0; BLOCK_SIZE]);
    loop {
        offset = match rustix::fs::seek(source, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return target.sync_all(),
            found => found?,
        };
        source.read_exact_at(&mut block, offset)?;
        if block != [0; BLOCK_SIZE] {
            target.write_all_at(&block, offset)?;
        }
        offset += BLOCK_SIZE as u64;
    }
}
