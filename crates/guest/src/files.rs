//! The `filesystem.Filesystem` calls, and file transfer.
//!
//! As in E2B, these act with root's rights. The request's user decides where paths start and who owns what is made.

mod archive;
mod attempts;
mod download;
mod entry;
mod metadata;
mod multipart;
mod upload;
mod volume;
mod watch;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use aenv_api::agent::Empty;
use aenv_api::agent::filesystem::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::archive::{get_archive, put_archive};
pub use self::attempts::Uploads;
pub use self::download::download;
use self::entry::describe;
pub use self::upload::upload;
pub use self::volume::serve_volume;
pub use self::watch::Watchers;
use crate::agent::Caller;
use crate::error::{Code, Context, Error, Result, invalid};
use crate::paths::make_directories;
use crate::server::Call;
use crate::server::reply::{self, Reply};

/// Bounds the memory that one listing takes.
const MAX_LISTING: usize = 100_000;

/// Answers the call at `path`.
pub async fn serve(path: &str, mut call: Call) -> Result<Reply> {
    let agent = call.agent.clone();
    match path {
        STAT => unary(call, |caller, request: PathRequest| entry(caller, &caller.path(&request.path))).await,
        MAKE_DIR => unary(call, make_dir).await,
        MOVE => unary(call, rename).await,
        REMOVE => unary(call, remove).await,
        LIST_DIR => unary(call, list).await,
        WATCH_DIR => watch::stream(call).await,
        CREATE_WATCHER => Ok(reply::json(&agent.watchers.create(call).await?)),
        GET_WATCHER_EVENTS => Ok(reply::json(&agent.watchers.events(&call.unary().await?)?)),
        REMOVE_WATCHER => Ok(reply::json(&agent.watchers.remove(&call.unary().await?)?)),
        _ => Err(Error::new(Code::Unimplemented, format!("the agent has no method {path}"))),
    }
}

async fn unary<Request, Response>(mut call: Call, work: fn(&Caller, Request) -> Result<Response>) -> Result<Reply>
where
    Request: DeserializeOwned + Send + 'static,
    Response: Serialize + Send + 'static,
{
    let request = call.unary().await?;
    Ok(reply::json(&call.as_caller(move |caller| work(&caller, request)).await?))
}

fn entry(caller: &Caller, path: &Path) -> Result<EntryResponse> {
    match describe(path, &caller.accounts) {
        // Nothing exists below a file.
        Err(error) if error.kind() == ErrorKind::NotADirectory => Err(ErrorKind::NotFound.into()),
        result => result.map(|entry| EntryResponse { entry }),
    }
    .or_reply(format_args!("look at {}", path.display()))
}

fn make_dir(caller: &Caller, request: PathRequest) -> Result<EntryResponse> {
    let path = caller.path(&request.path);
    if path.is_dir() {
        return Err(Error::new(Code::AlreadyExists, format!("directory {} already exists", path.display())));
    }
    make_directories(&path, Some(&caller.user)).or_reply(format_args!("make the directory {}", path.display()))?;
    entry(caller, &path)
}

fn rename(caller: &Caller, request: MoveRequest) -> Result<EntryResponse> {
    let (source, destination) = (named(caller, &request.source)?, named(caller, &request.destination)?);
    entry(caller, &source)?;
    make_parent(caller, &destination)?;
    fs::rename(&source, &destination).or_reply(format_args!(
        "move {} to {}",
        source.display(),
        destination.display()
    ))?;
    entry(caller, &destination)
}

fn remove(caller: &Caller, request: PathRequest) -> Result<Empty> {
    let path = named(caller, &request.path)?;
    let removed = fs::symlink_metadata(&path)
        .and_then(|metadata| if metadata.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) });
    match removed {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(Empty {}),
        result => result.map(|()| Empty {}).or_reply(format_args!("remove {}", path.display())),
    }
}

fn list(caller: &Caller, request: ListDirRequest) -> Result<ListDirResponse> {
    let root = caller.path(&request.path);
    let children = |directory: &Path, depth: u32| {
        let mut children = Vec::new();
        for child in fs::read_dir(directory)?.take(MAX_LISTING + 1) {
            let child = child?;
            children.push((child.path(), child.file_type().is_ok_and(|kind| kind.is_dir()), depth));
        }
        children.sort_unstable_by(|left, right| right.cmp(left));
        std::io::Result::Ok(children)
    };
    let mut pending = children(&root, 1).or_reply(format_args!("list {}", root.display()))?;
    let mut entries = Vec::new();
    // What vanishes while the listing is made is left out of it.
    while let Some((path, is_directory, depth)) = pending.pop() {
        if entries.len() + pending.len() >= MAX_LISTING {
            let root = root.display();
            return Err(invalid(format!("{root} has over {MAX_LISTING} entries; lower the depth, or run find")));
        }
        entries.extend(describe(&path, &caller.accounts));
        if is_directory && depth < request.depth {
            pending.extend(children(&path, depth + 1).unwrap_or_default());
        }
    }
    Ok(ListDirResponse { entries })
}

/// A path that the request must spell out, since a forgotten one would mean the working directory.
fn named(caller: &Caller, path: &str) -> Result<PathBuf> {
    if path.is_empty() { Err(invalid("the request names no path")) } else { Ok(caller.path(path)) }
}

fn make_parent(caller: &Caller, path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    make_directories(parent, Some(&caller.user)).or_reply(format_args!("make the directory {}", parent.display()))
}

/// Opens a regular file. Anything else could block for ever or never end.
fn open_regular(options: &mut fs::OpenOptions, path: &Path) -> Result<(fs::File, fs::Metadata)> {
    use std::os::unix::fs::OpenOptionsExt;
    match fs::metadata(path) {
        Ok(metadata) if metadata.is_dir() => Err(invalid(format!("{} is a directory", path.display()))),
        Ok(metadata) if !metadata.is_file() => Err(invalid(format!("{} is not a regular file", path.display()))),
        _ => (options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path))
            .and_then(|file| file.metadata().map(|metadata| (file, metadata)))
            .or_reply(format_args!("open {}", path.display())),
    }
}
