//! The host's calls on the files of a volume. Each runs with the volume's top as its root.
//!
//! The host has checked the query, and has put the path in its shortest form.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_api::volume::{ARCHIVE, Attributes, DIRECTORY, Entry, EntryKind, FILE, MOST_ENTRIES, PATH};
use hyper::{Method, StatusCode};
use jiff::Timestamp;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat};
use rustix::io::Errno;

use super::upload::{BodyReader, WRITE_SIZE};
use crate::agent::Identity;
use crate::chroot::within;
use crate::error::{Code, Context, Error, Result, blocking, invalid};
use crate::server::Call;
use crate::server::reply::{self, Reply};

const PERMISSION_BITS: u32 = 0o7777;
const FILE_MODE: u32 = 0o644;
const DIRECTORY_MODE: u32 = 0o755;

/// What a call's query asks for.
struct Request {
    path: PathBuf,
    attributes: Attributes,
    force: Option<bool>,
    depth: u32,
}

impl Request {
    fn of(call: &Call) -> Self {
        let number = |name| call.query(name)?.parse().ok();
        let mut attributes = Attributes::default();
        attributes.uid = number("uid");
        attributes.gid = number("gid");
        attributes.mode = number("mode");
        Self {
            path: call.query("path").unwrap_or_default().into(),
            attributes,
            force: call.query("force").map(|force| force == "true"),
            depth: number("depth").unwrap_or(1),
        }
    }
}

/// Answers the call whose path ends in `route`, which is a volume's ID, a slash and what to act on.
pub async fn serve_volume(route: &str, mut call: Call) -> Result<Reply> {
    let (id, resource) = route.split_once('/').unwrap_or_default();
    let root = match &call.agent.machine {
        Some(machine) => machine.volume(id).await,
        None => None,
    };
    let root = root.ok_or_else(|| Error::new(Code::Unavailable, "the guest has not mounted the volume; try again"))?;
    call.identity = Arc::new(Identity { root: Some(root.clone()), ..Identity::default() });
    let request = Request::of(&call);
    let method = call.head.method.clone();
    let created = |entry| reply::with_status(201, reply::json(&entry));
    Ok(match (method, resource) {
        (Method::GET, FILE) => super::download(call).await?,
        (Method::PUT, ARCHIVE) => super::put_archive(call).await?,
        (Method::PUT, FILE) => {
            let write = move || {
                let mut body = BodyReader::new(call.body);
                let entry = within(Some(&root), || write_file(&request, &mut body));
                body.drain();
                entry
            };
            created(blocking(write).await?)
        }
        (Method::POST, DIRECTORY) => created(blocking(move || within(Some(&root), || make_directory(&request))).await?),
        (Method::GET, DIRECTORY) => reply::json(&blocking(move || within(Some(&root), || list(&request))).await?),
        (Method::GET, PATH) => reply::json(&blocking(move || within(Some(&root), || look_at(&request.path))).await?),
        (Method::PATCH, PATH) => {
            let attributes = call.unary().await?;
            reply::json(&blocking(move || within(Some(&root), || change(&request.path, attributes))).await?)
        }
        (Method::DELETE, PATH) => {
            blocking(move || within(Some(&root), || remove(&request.path))).await?;
            reply::empty(StatusCode::NO_CONTENT)
        }
        (method, _) => return Err(Error::new(Code::Unimplemented, format!("this agent has no {method} {resource}"))),
    })
}

/// The file gets its name only once it is whole, so neither a save nor a broken upload leaves a part of it.
fn write_file(request: &Request, contents: &mut dyn Read) -> Result<Entry> {
    let Request { path, attributes, force, .. } = request;
    let present = fs::symlink_metadata(path).ok();
    match &present {
        Some(present) if present.is_dir() => return Err(exists(path, "as a directory; remove it first")),
        Some(_) if *force == Some(false) => return Err(exists(path, "already; pass `force` to replace it")),
        _ => {}
    }
    let parent = find_parent(request)?;
    let replaced = present.filter(Metadata::is_file);
    let uid = attributes.uid.or(replaced.as_ref().map(Metadata::uid));
    let gid = attributes.gid.or(replaced.as_ref().map(Metadata::gid));
    let mode = attributes.mode.or(replaced.as_ref().map(Metadata::mode)).unwrap_or(FILE_MODE);
    let mut write = || {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let mut file = File::from(rustix::fs::open(parent, flags, Mode::RUSR)?);
        io::copy(&mut BufReader::with_capacity(WRITE_SIZE, &mut *contents), &mut file)?;
        // A change of owner clears the set-ID bits, so it comes first.
        fchown(&file, uid, gid)?;
        file.set_permissions(Permissions::from_mode(mode & PERMISSION_BITS))?;
        let link = |name: &Path| linkat(&file, "", CWD, name, AtFlags::EMPTY_PATH);
        match link(path) {
            Err(Errno::EXIST) if *force != Some(false) => {}
            linked => return Ok(linked?),
        }
        let aside = parent.join(format!(".aenv-upload-{}", file.metadata()?.ino()));
        link(&aside)?;
        fs::rename(&aside, path).inspect_err(|_| drop(fs::remove_file(&aside)))
    };
    write().or_reply(format_args!("write {}", path.display()))?;
    look_at(path)
}

fn make_directory(request: &Request) -> Result<Entry> {
    let Request { path, attributes, force, .. } = request;
    match fs::metadata(path) {
        Ok(present) if present.is_dir() && *force == Some(true) => return change(path, *attributes),
        Ok(_) => return Err(exists(path, "already")),
        Err(_) => {}
    }
    find_parent(request)?;
    create_directory(path, *attributes).or_reply(format_args!("make the directory {}", path.display()))?;
    look_at(path)
}

/// The directory that is to hold the request's path. With `force` it is made, for the request's owner.
fn find_parent(request: &Request) -> Result<&Path> {
    let parent = request.path.parent().unwrap_or(&request.path);
    let missing: Vec<_> = parent.ancestors().take_while(|directory| !directory.exists()).collect();
    if !missing.is_empty() && request.force != Some(true) {
        let message = format!("the directory {} does not exist; make it, or pass `force`", parent.display());
        return Err(Error::new(Code::NotFound, message));
    }
    let mut owner = request.attributes;
    owner.mode = None;
    for directory in missing.into_iter().rev() {
        match create_directory(directory, owner) {
            // Another call has just made it.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => made.or_reply(format_args!("make the directory {}", directory.display()))?,
        }
    }
    Ok(parent)
}

fn create_directory(path: &Path, mut attributes: Attributes) -> io::Result<()> {
    fs::create_dir(path)?;
    attributes.mode.get_or_insert(DIRECTORY_MODE);
    apply(path, attributes)
}

fn change(path: &Path, attributes: Attributes) -> Result<Entry> {
    look_at(path)?;
    apply(path, attributes).or_reply(format_args!("change {}", path.display()))?;
    look_at(path)
}

fn apply(path: &Path, Attributes { uid, gid, mode, .. }: Attributes) -> io::Result<()> {
    if uid.is_some() || gid.is_some() {
        chown(path, uid, gid)?;
    }
    mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode & PERMISSION_BITS)))
}

fn remove(path: &Path) -> Result<()> {
    if path.parent().is_none() {
        return Err(invalid("the top of a volume cannot be removed; remove what is in it, or delete the volume"));
    }
    let is_directory = look_at(path)?.kind == EntryKind::Directory;
    let removed = if is_directory { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    removed.or_reply(format_args!("remove {}", path.display()))
}

fn list(Request { path: top, depth, .. }: &Request) -> Result<Vec<Entry>> {
    look_at(top)?;
    let mut entries = Vec::new();
    let mut pending = vec![(top.clone(), 1)];
    while let Some((directory, level)) = pending.pop() {
        let children = match fs::read_dir(&directory) {
            // What vanishes while the listing is made is left out of it.
            Err(error) if level > 1 && error.kind() == ErrorKind::NotFound => continue,
            children => children.or_reply(format_args!("list {}", directory.display()))?,
        };
        for child in children {
            let path = child.or_reply(format_args!("list {}", directory.display()))?.path();
            let entry = match look_at(&path) {
                Err(error) if error.code == Code::NotFound => continue,
                entry => entry?,
            };
            if entries.len() == MOST_ENTRIES {
                let advice = "lower the depth, or run find in a sandbox";
                return Err(invalid(format!("{} has over {MOST_ENTRIES} entries; {advice}", top.display())));
            }
            if entry.kind == EntryKind::Directory && level < *depth {
                pending.push((path, level + 1));
            }
            entries.push(entry);
        }
    }
    entries.sort_unstable_by(|one, other| one.path.cmp(&other.path));
    Ok(entries)
}

fn look_at(path: &Path) -> Result<Entry> {
    let metadata = match fs::symlink_metadata(path) {
        // Nothing exists below a file.
        Err(error) if error.kind() == ErrorKind::NotADirectory => Err(ErrorKind::NotFound.into()),
        metadata => metadata,
    };
    let metadata = metadata.or_reply(format_args!("look at {}", path.display()))?;
    let time = |seconds, nanos: i64| Timestamp::new(seconds, nanos as i32).unwrap_or_default();
    let mut entry = Entry::default();
    entry.name = super::entry::name(path);
    entry.kind = match metadata.mode() & libc::S_IFMT {
        libc::S_IFREG => EntryKind::File,
        libc::S_IFDIR => EntryKind::Directory,
        libc::S_IFLNK => EntryKind::Symlink,
        _ => EntryKind::Unknown,
    };
    entry.path = path.to_string_lossy().into_owned();
    entry.size = metadata.len();
    entry.mode = metadata.mode() & PERMISSION_BITS;
    entry.uid = metadata.uid();
    entry.gid = metadata.gid();
    entry.atime = time(metadata.atime(), metadata.atime_nsec());
    entry.mtime = time(metadata.mtime(), metadata.mtime_nsec());
    entry.ctime = time(metadata.ctime(), metadata.ctime_nsec());
    if metadata.is_symlink() {
        entry.target = fs::read_link(path).ok().map(|target| target.to_string_lossy().into_owned());
    }
    Ok(entry)
}

fn exists(path: &Path, how: &str) -> Error {
    Error::new(Code::AlreadyExists, format!("{} exists {how}", path.display()))
}
